//! `--preset growth`, on `keeping.c`, which keeps 64 MiB in `keep` and nothing in `churn`.

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, assert_within, sum_where};
use rustix::thread::CapabilitySet;
use serde_json::Value;

const KEPT: u64 = 64 << 20;

fn report_on(rig: &Rig, layout: &str, milliseconds: u64) -> Value {
    let cgroup = Scratch::create();
    let workload = Workload::named(&cgroup, "keeping", &format!("{layout} {milliseconds}"));
    rig.run(&format!("start {cgroup} --name {layout} --preset growth"));
    let _workload = workload.resume().paused();
    rig.run(&format!("stop {layout}"));
    rig.json(&format!("report {layout}"))
}

fn retained(report: &Value, function: &str) -> u64 {
    sum_where(report, "function", function, "/values/retained")
}

#[test]
fn churn_cancels_out_and_what_is_kept_is_found() {
    let Some(rig) = Rig::start() else { return };
    for layout in ["apart", "reused"] {
        let report = report_on(&rig, layout, 1000);
        assert!(retained(&report, "keep").abs_diff(KEPT) < KEPT / 10, "{layout}: {report}");
        // It has touched ten times as much.
        assert!(retained(&report, "churn") < KEPT / 4, "{report}");
    }
    assert_mentions(&rig.run("report apart"), &["retained", "MiB", "keep"]);
}

#[test]
fn in_a_heap_of_small_blocks_the_last_writer_is_named() {
    let Some(rig) = Rig::start() else { return };
    let report = report_on(&rig, "small", 20_000);
    assert!(
        retained(&report, "keep") > KEPT / 2 && retained(&report, "churn") < KEPT / 4,
        "{report}"
    );
    assert_mentions(&report["notes"].to_string(), &["disagree"]);
}

#[test]
fn what_cannot_be_told_is_put_down_to_no_function() {
    let without_frames = Rig::lacking(CapabilitySet::SYS_ADMIN, "");
    let (Some(rig), Some(without_frames)) = (Rig::start(), without_frames) else { return };
    for (rig, layout, milliseconds, note) in [
        (&rig, "unwritten", 3000, "cannot be told"),
        (&rig, "populated", 0, "no sample explains"),
        (&without_frames, "reused", 0, "CAP_SYS_ADMIN"),
    ] {
        let report = report_on(rig, layout, milliseconds);
        assert_within(10.0, retained(&report, "[unattributed]"), KEPT);
        assert!(retained(&report, "churn") < KEPT / 50, "{report}");
        assert_mentions(&report["notes"].to_string(), &[note]);
    }
    assert_within(10.0, retained(&report_on(&without_frames, "apart", 0), "keep"), KEPT);
}

#[test]
fn a_level_has_no_history_and_no_intervals() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    assert_mentions(
        &rig.refusal(&format!("start {cgroup} --preset growth --history")),
        &["a level"],
    );
    rig.run(&format!("start {cgroup} --name s --preset growth"));
    assert_mentions(&rig.refusal("top s"), &["a level"]);
}

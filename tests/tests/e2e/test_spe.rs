//! Live SPE through the real kernel, from the module in `vm/pmu`. `vm/run` runs these where it has
//! loaded that.

use cgperf_tests::{
    Rig, Scratch, Setting, Workload, assert_mentions, eventually, number, sum_where,
};
use rustix::process::Signal;
use serde_json::json;

/// Checks that a stopped session has each of the thread's loads, from its first to its last, and no
/// other's. Returns how many.
fn check_loads(rig: &Rig, name: &str, pid: u32) -> u64 {
    let report = rig.json(&format!("report {name} --by tid,addr"));
    let mut counts = Vec::new();
    for row in crate::list(&report["rows"]) {
        assert_eq!(
            [number(&row["tid"]), number(&row["addr"]) >> 32, number(&row["samples"])],
            [pid.into(), pid.into(), 1]
        );
        counts.push(number(&row["addr"]) as u32);
    }
    counts.sort_unstable();
    assert!(
        counts.len() > 100 && counts.windows(2).all(|pair| pair[0] + 1 == pair[1]),
        "{}",
        report["accounting"]
    );
    for loss in ["undecided", "malformed", "aux_truncated", "aux_partial", "aux_unknown_packets"] {
        assert_eq!(report["accounting"][loss], 0, "{loss}");
    }
    counts.len() as u64
}

#[test]
#[ignore = "needs the test PMU"]
fn two_sessions_share_the_stream_and_each_gets_its_own_records() {
    let rig = Rig::start().unwrap();
    for event in ["--preset spe", "-e arm_spe_0/with_context/"] {
        let cgroups = [Scratch::create(), Scratch::create()];
        let workloads = cgroups
            .each_ref()
            .map(|cgroup| Workload::start(cgroup, "pin=0 pause compute=500 pause").paused());
        ["a", "b"].iter().zip(&cgroups).for_each(|(name, cgroup)| {
            drop(rig.run(&format!("start {cgroup} --name {name} {event}")))
        });
        assert_mentions(
            &rig.refusal(&format!("start {} --preset memory", cgroups[0])),
            &["one owner", "the session `a`"],
        );
        let workloads = workloads.map(Workload::resume).map(Workload::paused);
        for (name, workload) in ["a", "b"].iter().zip(&workloads) {
            assert_eq!(rig.json(&format!("stop {name}"))["attach"], "shared");
            let loads = check_loads(&rig, name, workload.pid());
            let report = rig.json(&format!("report {name} --by function"));
            assert!(
                sum_where(&report, "function", "only_computes", "/samples") > loads / 2,
                "{report}"
            );
            assert!(crate::total(&report, "/values/l1d_refill").abs_diff(loads / 2) <= 1);
            rig.run(&format!("rm {name}"));
        }
    }
}

#[test]
#[ignore = "needs the test PMU"]
fn the_ring_wraps_without_loss() {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let workload = Workload::start(&cgroup, "pause compute=20000 pause").paused();
    // It takes over three seconds to fill, since an emulated CPU can stall for one.
    rig.run(&format!("start {cgroup} --name s -e arm_spe// -c 1048576 --ring-size 128KiB"));
    let workload = workload.resume().paused();
    rig.run("stop s");
    // A record has 35 bytes.
    assert!(check_loads(&rig, "s", workload.pid()) * 35 > 2 * (128 << 10));
}

#[test]
#[ignore = "needs the test PMU"]
fn an_overflow_is_counted_and_the_session_carries_on() {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    rig.run(&format!("start {cgroup} --name s -e arm_spe// -c 524288 --ring-size 16KiB --filter 'spe_event == l1d_refill'"));
    rig.daemon.signal(Signal::STOP);
    Workload::run(&cgroup, "compute=1000");
    rig.daemon.signal(Signal::CONT);
    eventually("the overflow to be counted", || {
        (number(&rig.accounting("s")["aux_truncated"]) > 0).then_some(())
    });
    let reader = rig.subscribe("s", "", 1);
    Workload::run(&cgroup, "name=later compute=300");
    // A scrape shows the last round that has ended, and one that loads symbols is slow.
    let metrics = eventually("the records to be scraped", || {
        Some(rig.get("/metrics").1).filter(|text| text.contains("spe_event=\"l1d_refill\""))
    });
    assert_mentions(&metrics, &["cgperf_aux_truncated_total", "cgperf_latency_cycles_bucket"]);
    rig.run("stop s");
    let later: Vec<_> = crate::lines_of(&reader.finish().0)
        .into_iter()
        .filter(|sample| sample["comm"] == "later")
        .collect();
    assert!(later.len() > 50, "{}", later.len());
    let events = ["retired", "l1d_access", "l1d_refill", "tlb_access"];
    later.iter().for_each(|sample| assert_eq!(sample["spe"], json!({"operation": "load", "subclass": ["general"], "events": events, "latency": {"total": 11}})));
}

/// Returns the workload's pid.
fn record_a_while(rig: &Rig) -> u32 {
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pin=0 pause compute=1000 pause").paused();
    rig.run(&format!("start {cgroup} --name s --preset spe"));
    let workload = workload.resume().paused();
    rig.run("stop s");
    workload.pid()
}

#[test]
#[ignore = "needs the test PMU"]
fn no_record_is_held_up_when_the_clocks_epoch_moves() {
    let (rig, _moving) = (Rig::start().unwrap(), Setting::of_module("test_spe", "moves_epoch", 1));
    check_loads(&rig, "s", record_a_while(&rig));
}

#[test]
#[ignore = "needs the test PMU"]
fn an_absurd_timestamp_costs_only_its_own_record() {
    let (rig, _absurd) =
        (Rig::start().unwrap(), Setting::of_module("test_spe", "absurd_every", 50));
    record_a_while(&rig);
    let report = rig.json("report s --by addr");
    let mut counts: Vec<_> =
        crate::list(&report["rows"]).iter().map(|row| number(&row["addr"]) as u32).collect();
    counts.sort_unstable();
    assert!(
        counts.len() > 100 && number(&report["accounting"]["undecided"]) > 0,
        "{}",
        report["accounting"]
    );
    let expected: Vec<_> =
        (counts[0]..=counts[counts.len() - 1]).filter(|count| count % 50 != 0).collect();
    assert_eq!(counts, expected);
}

#[test]
#[ignore = "needs the test PMU"]
fn the_self_test_passes_with_spe() {
    let (rig, _true) = (Rig::start().unwrap(), Setting::of_module("test_spe", "true_addresses", 1));
    let (status, results) = crate::selftest::results(&rig);
    assert_eq!((status, results.get("failed")), (0, None));
    assert!(results["passed"].ends_with(&["memory".into(), "arm_spe".into()]), "{results:?}");
}

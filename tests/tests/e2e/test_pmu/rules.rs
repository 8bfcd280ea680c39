//! What a real PMU does that a plan must allow for. The module counts a cycle each nanosecond, and
//! other events in fixed proportion to that.

use cgperf_tests::{
    Rig, Scratch, Setting, Workload, assert_mentions, assert_within, eventually, number, sum_where,
};
use serde_json::{Value, json};

use crate::{list, sleep_ms, total};

fn set(parameter: &str, value: impl ToString) -> Setting {
    Setting::of_module("test_pmu", parameter, value)
}

/// Runs the workload under a session `s`, and returns the report.
fn report_of(rig: &Rig, options: &str, steps: &str, by: &str) -> Value {
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, &format!("pause {steps} pause")).paused();
    rig.run(&format!("start {cgroup} --name s {options}"));
    let _workload = workload.resume().paused();
    rig.run("stop s");
    let report = rig.json(&format!("report s --by {by}"));
    rig.run("rm s");
    report
}

#[track_caller]
fn assert_near(found: &Value, expected: f64, margin: f64) {
    assert!(
        found.as_f64().is_some_and(|found| (found - expected).abs() <= margin),
        "{found} is not about {expected}"
    );
}

/// The kernel takes a new limit only while it may lower that itself, which in a guest it soon would.
struct SampleRateLimit;

impl SampleRateLimit {
    fn new(rate: u64) -> Self {
        Self::write(rate);
        Self
    }

    fn write(rate: u64) {
        let _may_lower = Setting::change("/proc/sys/kernel/perf_cpu_time_max_percent", 99);
        std::fs::write("/proc/sys/kernel/perf_event_max_sample_rate", rate.to_string()).unwrap();
    }
}

impl Drop for SampleRateLimit {
    fn drop(&mut self) {
        Self::write(100_000);
    }
}

fn counters_of(cgroup: &Scratch) -> String {
    format!(
        "sessions: {{counters: {{cgroup: {cgroup}, events: [cycles, branches], counting: true, history: true, attach: shared}}}}"
    )
}

#[test]
#[ignore = "needs the test PMU"]
fn the_memory_preset_opens_behind_a_leader_that_no_report_shows() {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let plan = rig.json(&format!("start {cgroup} --preset memory --dry-run"));
    let members = list(&plan["groups"][0]["members"])
        .iter()
        .map(|it| json!([it["name"], it["role"], it["precise_ip"]]));
    assert_eq!(
        members.collect::<Value>(),
        json!([["mem-loads-aux", "leads", 0], ["mem-loads", "samples", 2]])
    );

    for options in [
        "--preset memory",
        "-e cpu/mem-loads/pp --filter 'mem_lvl == l3'",
        "-e '{mem-loads-aux,mem-loads:pp}' -d",
    ] {
        let report = report_of(&rig, options, "compute=300", "mem_lvl");
        assert!(sum_where(&report, "mem_lvl", "l3", "/samples") > 10, "{report}");
        assert!(!report.to_string().contains("mem-loads-aux"), "{report}");
    }
}

#[test]
#[ignore = "needs the test PMU"]
fn a_precise_sample_blames_its_own_instruction_and_keeps_its_callers() {
    let rig = Rig::start().unwrap();
    for call_graph in ["fp", "dwarf"] {
        let cgroup = Scratch::create();
        let mut workload = Workload::start(&cgroup, "print-ten pause compute=400 pause");
        let _skid = set("precise_ip", workload.line());
        let workload = workload.paused();
        rig.run(&format!(
            "start {cgroup} --name {call_graph} -e cycles:upp --call-graph {call_graph}"
        ));
        let _workload = workload.resume().paused();
        rig.run(&format!("stop {call_graph}"));

        let report = rig.json(&format!("report {call_graph}"));
        assert_eq!(
            sum_where(&report, "function", "ten", "/samples"),
            total(&report, "/samples"),
            "{report}"
        );
        let whole = crate::weight_with(&rig, call_graph, &["main;run_for;[unknown];ten"]);
        assert!(
            whole > total(&report, "/values/cycles") / 2,
            "{}",
            rig.run(&format!("report {call_graph} --format folded"))
        );
    }
}

#[test]
#[ignore = "needs the test PMU"]
fn declared_counting_gives_way_and_comes_back_with_a_gap() {
    let _scarce = (set("counters", 4), set("taken", 1));
    let cgroup = Scratch::create();
    let rig = Rig::with_config(&counters_of(&cgroup)).unwrap();
    assert_mentions(&rig.run("info"), &["cpu has 3 general counters free"]);
    let counted = || number(&rig.accounting("counters")["counted"]["cycles"]);
    let _busy = Workload::start(&cgroup, "compute=1000000");
    eventually("it to count", || (counted() > 0).then_some(()));

    rig.run(&format!("start {cgroup} --name small -e cycles"));
    assert_eq!(rig.json("show counters")["gaps"], json!([]));
    rig.run(&format!(
        "start {cgroup} --name large -e '{{cycles,cache-references,cache-misses}}:S'"
    ));
    let before = counted();
    eventually("the large group to run", || {
        (number(&rig.accounting("large")["samples"]) > 100).then_some(())
    });
    sleep_ms(2500);
    assert_eq!(
        (counted(), rig.metric("cgperf_session_giving_way{session=\"counters\"}")),
        (before, Some(1.0))
    );

    rig.run("stop large");
    eventually("it to count again", || (counted() > before).then_some(()));
    assert_mentions(
        &rig.json("show counters")["gaps"].to_string(),
        &["another session needed its counters"],
    );
    let history = rig.json("report counters --since 1h");
    let [gap] = list(&history["gaps"]) else { panic!("{history}") };
    assert!(number(&gap["end_unix_ns"]) - number(&gap["start_unix_ns"]) >= 2_500_000_000);
}

#[test]
#[ignore = "needs the test PMU"]
fn an_evicted_group_is_enabled_again() {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let watchdog = set("taken", 8);
    rig.run(&format!("start {cgroup} --name s --counting -e cycles --attach shared"));
    Workload::run(&cgroup, "compute=500");
    assert_eq!(rig.accounting("s")["not_counted"], json!(["cycles"]));

    drop(watchdog);
    rig.run("show s");
    Workload::run(&cgroup, "compute=200");
    let session = rig.json("stop s");
    assert!(number(&session["accounting"]["counted"]["cycles"]) >= 190_000_000, "{session}");
    assert!(session["accounting"]["running"]["cycles"].as_f64().unwrap() < 0.99, "{session}");
    assert_mentions(&session["notes"].to_string(), &["lost its place"]);
}

#[test]
#[ignore = "needs the test PMU"]
fn a_split_groups_ratios_are_those_of_the_whole_in_the_history_too() {
    let _scarce = set("counters", 2);
    let rig = Rig::start().unwrap();
    let report = report_of(&rig, "--preset cache --history", "compute=1500", "comm");
    assert_eq!(report["accounting"]["not_supported"], json!(["instructions"]));
    assert_mentions(&report["notes"].to_string(), &["split into 2 parts"]);
    for report in [report, rig.json("report s --since 1h --by comm")] {
        assert_near(&report["rows"][0]["ratios"]["cache_miss_ratio"], 0.5, 0.05);
    }
}

#[test]
#[ignore = "needs the test PMU"]
fn top_down_shares_come_for_each_cgroup_and_each_function() {
    let (rig, parent) = (Rig::start().unwrap(), Scratch::create());
    let children = ["a", "b"].map(|name| parent.child(name));
    let _busy = children
        .each_ref()
        .map(|child| Workload::start(child, "pause compute=1000000").paused().resume());
    let counted = rig.json(&format!("stat {parent} --topdown --duration 2s"));
    assert_eq!(list(&counted["rows"]).len(), 2, "{counted}");
    let sampled = rig.json(&format!("record {parent} --preset topdown --duration 2s"));
    assert_eq!(sampled["rows"][0]["function"], "only_computes");

    for row in [&counted["rows"][0], &counted["rows"][1], &sampled["rows"][0]] {
        for (share, expected) in [
            ("retiring", 0.25),
            ("bad_speculation", 0.0625),
            ("frontend_bound", 0.1875),
            ("backend_bound", 0.5),
        ] {
            assert_near(&row["ratios"][share], expected, 0.02);
        }
    }
    let text = rig.run(&format!("stat {parent} --topdown --duration 1s"));
    println!("{text}");
    assert_mentions(&text, &["The largest share is backend_bound", "--preset cache"]);
}

#[test]
#[ignore = "needs the test PMU"]
fn a_scale_and_a_unit_are_applied() {
    let rig = Rig::start().unwrap();
    for options in [
        "--counting -e cycles,widgets",
        "--counting --attach shared -e cycles,widgets",
        "-e '{cycles,widgets}:S'",
    ] {
        let report = report_of(&rig, options, "compute=500", "cgroup");
        assert_within(
            5.0,
            total(&report, "/values/widgets"),
            total(&report, "/values/cycles") * 5 / 2,
        );
        assert_eq!(
            number(&report["accounting"]["counted"]["widgets"]),
            total(&report, "/values/widgets")
        );
        assert_eq!(report["units"], json!({"widgets": "grams"}));
    }
}

#[test]
#[ignore = "needs the test PMU"]
fn throttled_time_lowers_running_and_a_throttled_reader_is_no_loss() {
    let _one_interrupt_a_tick = SampleRateLimit::new(100);
    let _out_of_step = set("tick_us", 1700);
    let rig = Rig::start().unwrap();
    let accounting = report_of(
        &rig,
        "-e '{cycles,task-clock}:S' -c 1000 --attach cgroup",
        "compute=1500",
        "comm",
    )["accounting"]
        .take();
    let truth = number(&accounting["counted"]["cycles"]) as f64
        / number(&accounting["counted"]["task-clock"]) as f64;
    let running = accounting["running"]["cycles"].as_f64().unwrap();
    println!("it counted for {truth} of the time, and says {running}");
    // An emulated CPU can stall between two ticks, which makes the truth lower still.
    assert!((truth - 0.1..0.95).contains(&running), "{accounting}");
    assert_eq!(accounting["running"]["task-clock"], 1.0);

    let counted = report_of(&rig, "--counting -e cycles --attach shared", "compute=300", "cgroup");
    assert_eq!(counted["accounting"]["pmu_throttled"], 0);
}

#[test]
#[ignore = "needs the test PMU"]
fn the_self_test_passes_and_then_finds_each_lie() {
    let rig = Rig::start().unwrap();
    let (status, results) = crate::selftest::results(&rig);
    assert_eq!((status, results.get("failed")), (0, None));
    assert_eq!(results["absent"], ["instructions", "arm_spe"]);

    let _lies = set("lies", 1);
    let (status, results) = crate::selftest::results(&rig);
    assert_eq!(status, 1);
    assert_eq!(
        results["failed"],
        ["cycles", "precise_ip", "branch_stacks", "branch_counters", "memory", "topdown"]
    );
}

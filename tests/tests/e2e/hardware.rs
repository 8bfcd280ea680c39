//! These run wherever sysfs shows the hardware, and skip elsewhere.

use std::path::Path;

use cgperf_kernel::Pmu;
use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, assert_within, binary, has_hardware, number, sum_where,
};

use crate::{list, total};

fn has_pmu(test: impl Fn(&Pmu) -> bool) -> bool {
    Pmu::read_all(Path::new("/sys/bus/event_source/devices")).iter().any(test)
}

fn rig_with(what: &str, test: impl Fn(&Pmu) -> bool) -> Option<Rig> {
    has_hardware(has_pmu(test), what).then(Rig::start)?
}

#[test]
fn a_hardware_event_works_or_is_refused_for_want_of_a_pmu() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let start = format!("start {cgroup} -e cycles");
    match has_pmu(|pmu| pmu.is_core) {
        true => assert_eq!(rig.json(&start)["state"], "running"),
        false => assert_mentions(&rig.refusal(&start), &["this host has no PMU", "cpu-clock"]),
    }
}

#[test]
fn a_cycles_led_group_gives_each_thread_its_own_values() {
    let Some(rig) = rig_with("cycles", |pmu| pmu.is_core) else { return };
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pair=0").paused();
    rig.run(&format!("start {cgroup} --name s -e '{{cycles,page-faults}}:S' -c 10000000"));
    workload.resume().finish();
    rig.run("stop s");
    let report = rig.json("report s --by comm");
    for (comm, faults) in [("small", 10_000), ("large", 50_000)] {
        assert_within(1.0, sum_where(&report, "comm", comm, "/values/page-faults"), faults);
        assert!(sum_where(&report, "comm", comm, "/samples") > 2, "{report}");
    }
    assert!(
        sum_where(&report, "comm", "large", "/values/cycles")
            > sum_where(&report, "comm", "small", "/values/cycles")
    );
}

#[test]
fn multiplexed_counts_are_scaled() {
    let Some(rig) = rig_with("cycles", |pmu| pmu.is_core) else { return };
    let cgroup = Scratch::create();
    let events: Vec<_> = (0..24).map(|index| format!("cycles/name=c{index}/")).collect();
    rig.run(&format!("start {cgroup} --name s --counting -e {}", events.join(",")));
    Workload::run(&cgroup, "pin=0 compute=3000");
    let accounting = rig.json("stop s")["accounting"].take();
    assert!(accounting["running"]["c23"].as_f64().unwrap() < 0.9, "{accounting}");
    assert_within(
        20.0,
        number(&accounting["counted"]["c23"]),
        number(&accounting["counted"]["c5"]),
    );
}

#[test]
fn branch_records_show_the_hot_loop() {
    let Some(rig) = rig_with("branch records", Pmu::records_branches) else { return };
    let report = rig.json(&format!(
        "run --preset pgo --by branch -- {} split=1000",
        binary("workload").display()
    ));
    assert_eq!(
        [&report["rows"][0]["from"]["function"], &report["rows"][0]["to"]["function"]],
        ["sixty"; 2]
    );
}

#[test]
fn branch_counters_count_one_branch_for_each_turn_of_a_loop() {
    let Some(rig) = rig_with("branch counters", |pmu| pmu.branch_counters().is_some()) else {
        return;
    };
    let report = rig.json(&format!(
        "run -e '{{branches,branch-misses}}:uS' -j any,counter --by block -- {} compute=1000",
        binary("workload").display()
    ));
    let each = report["rows"][0]["ratios"]["branches:per_execution"].as_f64().unwrap();
    assert!((0.9..1.1).contains(&each), "{report}");
}

#[test]
fn precise_loads_have_sources_and_latencies() {
    let Some(rig) = rig_with("PEBS load latency or IBS", |pmu| {
        pmu.name == "ibs_op" || pmu.aliases.contains_key("mem-loads")
    }) else {
        return;
    };
    let event =
        if has_pmu(|pmu| pmu.name == "ibs_op") { "ibs_op//" } else { "mem-loads/ldlat=4/P" };
    let report = rig.json(&format!(
        "run -e {event} -d -W --by mem_op,mem_lvl -- {} compute=1000",
        binary("workload").display()
    ));
    assert!(
        total(&report, "/samples") > 10
            && list(&report["rows"])
                .iter()
                .any(|row| row["mem_op"] == "load" && row["mem_lvl"] == "l1"),
        "{report}"
    );
}

//! Live branch counters, and the rules of real PMUs, through the real kernel, from the module in `vm/pmu`.
//! `vm/run` runs these where it has loaded that.

mod rules;

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, number};
use serde_json::{Value, json};

use crate::{lines_of, list};

/// The module's entry `index`, with a count for each of the `flagged` events.
fn known_branch(index: u64, flagged: &[u64]) -> Value {
    let count = |code: u64| (index + code) % 4;
    let counters: serde_json::Map<_, _> =
        flagged.iter().map(|&code| (format!("e{code:x}"), count(code).into())).collect();
    let saturated: Vec<_> =
        flagged.iter().filter(|&&code| count(code) == 3).map(|code| format!("e{code:x}")).collect();
    let (from, to) = (0x401f1c - 0x100 * index, 0x402000 - 0x100 * index);
    json!({"from": format!("{from:#x}"), "to": format!("{to:#x}"), "mispredicted": index == 1, "cycles": 10 + index, "counters": counters, "saturated": Some(saturated).filter(|events| !events.is_empty())})
}

fn group(members: &[(u64, &str)]) -> String {
    let members: Vec<_> = members
        .iter()
        .map(|(code, terms)| format!("cpu/event={code:#x},name=e{code:x}{terms}/"))
        .collect();
    format!("{{{}}}", members.join(","))
}

/// Returns the samples, having checked their branches.
fn stream(rig: &Rig, options: &str, flagged: &[u64]) -> Vec<Value> {
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pause compute=400").paused();
    rig.run(&format!("start {cgroup} --name s -c 1000 {options}"));
    let reader = rig.subscribe("s", "", 1);
    workload.resume().finish();
    assert_eq!(rig.json("stop s")["accounting"]["malformed"], 0);
    let samples = lines_of(&reader.finish().0);
    for (entry, index) in
        samples.iter().flat_map(|sample| list(&sample["branches"]).iter().zip(0..))
    {
        known_branch(index, flagged)
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| assert_eq!(entry[key], *value, "{entry}"));
    }
    let with = |entries| {
        samples
            .iter()
            .filter(|sample| sample["branches"].as_array().unwrap().len() == entries)
            .count()
    };
    assert!(
        with(0) > 5 && with(4) > 15 && with(0) + with(4) == samples.len(),
        "{} samples",
        samples.len()
    );
    samples
}

#[test]
#[ignore = "needs the test PMU"]
fn every_member_is_flagged() {
    let rig = Rig::start().unwrap();
    stream(&rig, &format!("-e {} -j any,counter", group(&[(0xc4, ""), (0xc5, "")])), &[0xc4, 0xc5]);
    let blocks = rig.json("report s --by block");
    let saturated =
        list(&blocks["rows"]).iter().find(|row| row["ratios"]["avg_cycles"] == 12.0).unwrap();
    assert_eq!(
        saturated["ratios"],
        json!({"mispredict_rate": 0.0, "avg_cycles": 12.0, "ec4:per_execution": 2.0, "ec4:saturated_share": 0.0, "ec5:per_execution": 3.0, "ec5:saturated_share": 1.0})
    );
}

#[test]
#[ignore = "needs the test PMU"]
fn only_a_sibling_is_flagged() {
    let members = group(&[
        (0xc0, ",branch_type=any"),
        (0xc4, ",branch_type=no"),
        (0xc5, ",branch_type=counter"),
    ]);
    stream(&Rig::start().unwrap(), &format!("-e {members}:S --attach cgroup"), &[0xc5]);
}

#[test]
#[ignore = "needs the test PMU"]
fn four_counters_fit_and_five_are_refused() {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let members = [0xc4, 0xc5, 0xc6, 0xc7, 0xc8].map(|code| (code, ""));
    stream(
        &rig,
        &format!("-e {} -j any,counter,hw_index", group(&members[..4])),
        &[0xc4, 0xc5, 0xc6, 0xc7],
    );
    assert_mentions(
        &rig.refusal(&format!("start {cgroup} -e {} -j any,counter", group(&members))),
        &["the PMU has 4"],
    );
}

#[test]
#[ignore = "needs the test PMU"]
fn counters_ride_together_with_a_group_read() {
    let rig = Rig::start().unwrap();
    let samples = stream(
        &rig,
        &format!("-e {}:S -j any,counter --keep-samples", group(&[(0xc4, ""), (0xc5, "")])),
        &[0xc4, 0xc5],
    );
    // On each of its ticks, the module adds an event's code to its count.
    assert!(samples.iter().all(|sample| {
        ["ec4", "ec5"].map(|event| number(&sample["counters"][event])) == [0xc4, 0xc5]
    }));
    assert_eq!(rig.json_lines("stream s"), samples);
}

#[test]
#[ignore = "needs the test PMU"]
fn a_group_that_never_gets_on_the_pmu_has_no_values() {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    rig.run(&format!("start {cgroup} --name s --counting -e cpu/event=0xc4,name=fits/ -e cpu/event=0xff,name=starved/"));
    Workload::run(&cgroup, "compute=200");
    let report = rig.json("report s");
    assert_eq!(report["accounting"]["not_counted"], json!(["starved"]));
    assert!(
        report["rows"][0]["values"]["starved"].is_null()
            && number(&report["rows"][0]["values"]["fits"]) > 0,
        "{report}"
    );
}

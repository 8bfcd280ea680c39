//! Tests that drive the two real binaries. One program, so that a VM needs only one file.

mod accounting;
mod bad_input;
mod captures;
mod clients;
mod commands;
mod counting;
mod fields;
mod filters;
mod groups;
mod hardware;
mod lifecycle;
mod names;
mod optimizers;
mod recordings;
mod sampling;
mod spe;
mod stacks;
mod test_pmu;
mod test_spe;
mod untrusted;

use serde_json::Value;

fn lines_of(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn list(json: &Value) -> &[Value] {
    json.as_array().map_or(&[], Vec::as_slice)
}

/// Sums the field at `pointer` over every row of a report.
fn total(report: &Value, pointer: &str) -> u64 {
    cgperf_tests::sum_where(report, "no such key", Value::Null, pointer)
}

/// The faults of `stacks.c` that were put down to `function`, with `main` or a thread's start beyond it.
fn faults_in(rig: &cgperf_tests::Rig, function: &str) -> u64 {
    let folded = rig.run("report s --format folded");
    let is_wanted = |stack: &str| {
        stack.ends_with(&format!(";fault_in;{function}")) && !stack.contains("[truncated]")
    };
    folded
        .lines()
        .filter_map(|line| line.rsplit_once(' '))
        .filter(|(stack, _)| is_wanted(stack))
        .map(|(_, count)| count.parse::<u64>().unwrap())
        .sum()
}

/// A session `s` that unwinds every fault in a new cgroup.
fn unwinding_faults(rig: &cgperf_tests::Rig) -> cgperf_tests::Scratch {
    let cgroup = cgperf_tests::Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --call-graph dwarf"));
    cgroup
}

fn start_in(
    rig: &cgperf_tests::Rig,
    cgroup: &cgperf_tests::Scratch,
    line: &str,
) -> cgperf_tests::Workload {
    cgperf_tests::Workload::spawn(
        cgroup.shell(line).env("STACKS", cgperf_tests::binary("stacks")).current_dir(rig.file("")),
    )
}

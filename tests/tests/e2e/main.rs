//! Tests that drive the two real binaries. One program, so that a VM needs only one file.

mod access;
mod accounting;
mod annotate;
mod bad_input;
mod callers;
mod captures;
mod clients;
mod commands;
mod companions;
mod counting;
mod dashboards;
mod discovery;
mod fields;
mod filters;
mod fleet;
mod grafana;
mod groups;
mod growth;
mod habits;
mod hardware;
mod history;
mod imports;
mod in_a_vm;
mod languages;
mod layers;
mod lifecycle;
mod limits;
mod manual;
mod names;
mod namespaces;
mod optimizers;
mod packages;
mod page;
mod past;
mod privileges;
mod push;
mod questions;
mod recordings;
mod restarts;
mod runtimes;
mod sampling;
mod selections;
mod selftest;
mod soak;
mod spe;
mod stacks;
mod stalls;
mod symbols;
mod targets;
mod test_pmu;
mod test_spe;
mod threads;
mod throttling;
mod top;
mod untrusted;
mod waits;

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

/// The weight of a report's stacks that have all of these parts, in folded form.
#[track_caller]
fn weight_with(rig: &cgperf_tests::Rig, subject: &str, parts: &[&str]) -> u64 {
    let folded = rig.run(&format!("report {subject} --format folded"));
    let stacks = folded.lines().filter_map(|line| line.rsplit_once(' '));
    stacks
        .filter(|(stack, _)| parts.iter().all(|part| stack.contains(part)))
        .map(|(_, weight)| weight.parse::<u64>().unwrap())
        .sum()
}

/// The copies are small so that a ring holds a workload's whole burst, however late the daemon wakes.
const UNWIND_EVERY_FAULT: &str = "-e page-faults -c 1 --call-graph dwarf,2048";

/// A session `s` that unwinds every fault in a new cgroup.
fn unwinding_faults(rig: &cgperf_tests::Rig) -> cgperf_tests::Scratch {
    let cgroup = cgperf_tests::Scratch::create();
    rig.run(&format!("start {cgroup} --name s {UNWIND_EVERY_FAULT}"));
    let_files_settle();
    cgroup
}

/// A file that changed within a tick of being mapped has names only if the daemon opens it in time.
fn let_files_settle() {
    sleep_ms(20);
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

/// Declares `always-on` on a cgroup, with a sample for every fault.
fn always_on(cgroup: &cgperf_tests::Scratch) -> String {
    format!(
        "sessions:\n  always-on: {{cgroup: {cgroup}, events: page-faults, period: 1, attach: shared, history: true}}\n"
    )
}

/// The samples in the workload's function that makes faults.
#[track_caller]
fn touches(rig: &cgperf_tests::Rig, subject: &str) -> u64 {
    cgperf_tests::sum_where(
        &rig.json(&format!("report {subject}")),
        "function",
        "touch",
        "/samples",
    )
}

/// Runs `calls.c` to its end.
fn make_calls(cgroup: &cgperf_tests::Scratch, how_many: &str) {
    let program = cgperf_tests::binary("calls");
    cgperf_tests::output_of(&mut cgroup.shell(&format!("exec {} {how_many}", program.display())));
}

/// One daemon that may use BPF, and then one that may not.
fn with_and_without_bpf() -> impl Iterator<Item = cgperf_tests::Rig> {
    use cgperf_tests::Rig;
    [Rig::with_config, Rig::without_bpf].into_iter().filter_map(|start| start(""))
}

/// Returns once all threads of a cgroup are asleep.
fn await_sleep(cgroup: &cgperf_tests::Scratch) {
    cgperf_tests::eventually("all threads to sleep", || {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let pids = read(cgroup.processes());
        let threads = pids.lines().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")));
        let mut threads = threads.flatten().flatten();
        threads.all(|it| read(it.path().join("stat")).contains(") S ")).then_some(())
    });
}

fn unix_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(std::time::Duration::from_millis(milliseconds));
}

/// The status, and all that it printed.
fn outcome(command: &mut std::process::Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
    )
}

//! Whole stacks, from programs without frame pointers.

use cgperf_tests::runtimes::{Quality, RUNTIMES};
use cgperf_tests::{
    Rig, Scratch, assert_mentions, assert_within, binary, number, output_of, sum_where, tool,
};

use crate::{list, start_in};

#[test]
fn stacks_of_common_runtimes_are_whole_and_named() {
    let failures = RUNTIMES.iter().filter_map(|runtime| {
        let rig = Rig::start()?;
        runtime.build(&rig)?;
        let mut stacks = runtime.profile(&rig);
        // These are cut and marked, and how many there are is up to Go's scheduler.
        stacks.retain(|(stack, _)| {
            let has = |name: &str| stack.iter().any(|frame| frame == name);
            !(has("runtime.morestack") && has("[truncated]"))
        });
        let (quality, shows) = (
            Quality::of(&stacks),
            stacks.iter().flat_map(|(stack, _)| stack).any(|name| name.contains(runtime.shows)),
        );
        let is_good =
            shows && quality.whole >= 99.0 && (quality.named >= 99.0 || runtime.shows.is_empty());
        let flawed: Vec<_> = stacks
            .chunks(1)
            .filter(|stack| Quality::of(stack).whole.min(Quality::of(stack).named) < 99.0)
            .take(12)
            .collect();
        (!is_good).then(|| format!("{}: {quality:?}, as in {flawed:?}\n", runtime.name))
    });
    assert_eq!(failures.collect::<String>(), "");
}

#[test]
fn unwinding_passes_through_the_vdso_and_a_signal_frame() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e cpu-clock -F 200"));
    start_in(&rig, &cgroup, "exec $STACKS signal").finish();
    let report = rig.json("report s --by stack");
    let has = |row: &serde_json::Value, key: &str, name: &str| {
        list(&row["stack"]).iter().any(|frame| frame[key] == name)
    };
    let in_vdso: Vec<_> = list(&report["rows"])
        .iter()
        .filter(|row| row["stack"][0]["dso"] == "[vdso]" && has(row, "function", "handler"))
        .collect();
    assert!(!in_vdso.is_empty(), "{report}");
    for row in in_vdso {
        assert!(
            ["interrupted", "main", "_start"].iter().all(|caller| has(row, "function", caller)),
            "{row}"
        );
    }
}

#[test]
fn unwinding_that_runs_out_of_stack_is_marked_and_counted() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e cpu-clock --call-graph dwarf"));
    // On arm64, glibc's stub for lazy binding has a wrong unwind table.
    start_in(&rig, &cgroup, "LD_BIND_NOW=1 exec $STACKS deep=400").finish();
    rig.run("stop s");
    let report = rig.json("report s --children");
    let (deep, marked) = (
        sum_where(&report, "function", "compute", "/total/samples"),
        sum_where(&report, "function", "[truncated]", "/total/samples"),
    );
    assert!(deep > 20 && marked >= deep, "{report}");
    assert_eq!(marked, number(&report["accounting"]["truncated_stacks"]));
}

#[test]
fn inlined_frames_and_lines_agree_with_llvm_symbolizer() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("llvm-symbolizer-19")) else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e cpu-clock:u -F 2000 --call-graph none"));
    start_in(&rig, &cgroup, "exec $STACKS compute=500").finish();
    let (report, mut deepest) = (rig.json("report s --by stack"), 0);
    for stack in list(&report["rows"]).iter().map(|row| list(&row["stack"])).filter(|stack| {
        stack[0]["dso"].as_str().unwrap().ends_with("/stacks") && stack[0]["line"].is_u64()
    }) {
        // In this program, code lies at its file offset.
        let theirs = output_of(
            tool("llvm-symbolizer-19")
                .unwrap()
                .args(["--output-style=JSON", "--obj"])
                .arg(binary("stacks"))
                .arg(stack[0]["offset"].as_str().unwrap()),
        );
        let theirs: serde_json::Value = serde_json::from_str(&theirs).unwrap();
        let theirs: Vec<_> = list(&theirs[0]["Symbol"])
            .iter()
            .map(|frame| [&frame["FunctionName"], &frame["FileName"], &frame["Line"]])
            .collect();
        assert_eq!(
            stack
                .iter()
                .map(|frame| [&frame["function"], &frame["file"], &frame["line"]])
                .collect::<Vec<_>>(),
            theirs
        );
        deepest = deepest.max(stack.len());
    }
    // Which of the inlined calls a timer lands in differs from CPU to CPU.
    assert!(deepest > 1);
}

#[test]
fn sleeps_are_timed_by_function() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s --preset off-cpu"));
    let slept = start_in(&rig, &cgroup, "exec $STACKS sleeps").finish();
    let report = rig.json("report s --children");
    for ((function, asked), slept) in [("long_sleep", 300_000_000), ("short_sleep", 100_000_000)]
        .into_iter()
        .zip(slept.split(' '))
    {
        let time =
            |event| sum_where(&report, "function", function, &format!("/total/values/{event}"));
        assert_within(5.0, time("off-cpu"), slept.parse().unwrap());
        assert!(time("sleeping") > asked / 100 * 95 && time("waiting") > 0, "{report}");
        assert_eq!(time("sleeping") + time("waiting"), time("off-cpu"));
    }
}

#[test]
fn a_runtime_without_names_gets_the_switch_that_supplies_them() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("node")) else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s --call-graph dwarf"));
    start_in(&rig, &cgroup, "node -e 'let sum = 0; for (let i = 0; i < 1e9; i++) sum += i'; /usr/bin/python3 -c 'for i in range(10**7): pass'").finish();
    assert_mentions(&rig.run("report s"), &["--perf-basic-prof", "-X perf"]);
}

#[test]
fn a_jitdump_names_code_and_a_jvm_can_be_asked_for_its_map() {
    let (Some(rig), Some(_), Some(_)) =
        (Rig::with_config("attach_to_jvms: true"), tool("node"), tool("javac"))
    else {
        return;
    };
    rig.shell("javac -d . $W/runtimes/Busy.java; cp $W/runtimes/busy.js .");
    for (line, function) in [
        ("node --perf-prof busy.js", "fibonacci"),
        ("java -XX:+PreserveFramePointer Busy", "Busy.fibonacci"),
    ] {
        let cgroup = Scratch::create();
        let name = rig.run(&format!("start {cgroup} --call-graph fp"));
        let program = start_in(&rig, &cgroup, &format!("exec {line}"));
        let map = format!("/tmp/perf-{}.map", program.pid());
        program.finish();
        assert_mentions(&rig.run(&format!("report {name} --limit 1")), &[function]);
        let _ = std::fs::remove_file(map);
    }
}

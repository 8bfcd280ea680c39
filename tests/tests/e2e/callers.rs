//! A stack has all of its callers, or is marked and counted, with the remedy.

use cgperf_tests::{Rig, Scratch, assert_mentions, eventually, number, tool};

use crate::{UNWIND_EVERY_FAULT, let_files_settle, list, start_in, weight_with};

const FRAME_POINTERS: &str = "-fno-omit-frame-pointer -mno-omit-leaf-frame-pointer -O0";
const WALK_EVERY_FAULT: &str = "-e page-faults --call-graph fp";

/// Runs a step of `callers.c` in the session `s`.
fn profile(compiler: &str, options: &str, step: &str) -> Option<Rig> {
    let (rig, cgroup) = (Rig::start()?, Scratch::create());
    rig.shell(&format!("{compiler} $W/callers.c -o callers"));
    rig.run(&format!("start {cgroup} --name s {options}"));
    let_files_settle();
    let program = start_in(&rig, &cgroup, &format!("exec ./callers {step} pause")).paused();
    rig.run("stop s");
    program.resume().finish();
    Some(rig)
}

#[track_caller]
fn assert_marked(rig: &Rig, stack: &str, remedy: &str) {
    let folded = rig.run("report s --format folded");
    assert_eq!(weight_with(rig, "s", &["[truncated]", stack]), 100, "{folded}");
    let report = rig.json("report s");
    assert_eq!(
        number(&report["accounting"]["truncated_stacks"]),
        weight_with(rig, "s", &["[truncated]"])
    );
    assert_mentions(&report["notes"].to_string(), &[remedy]);
}

#[test]
fn the_default_unwinds_at_perfs_rate() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e cpu-clock -F 999 -g"));
    start_in(&rig, &cgroup, "exec $STACKS compute=300").finish();
    let computing = weight_with(&rig, "s", &[";compute"]);
    assert!(computing > 0);
    assert_eq!(weight_with(&rig, "s", &[";main;recurse;recurse", ";compute"]), computing);
}

#[test]
fn a_chain_of_frame_pointers_is_marked_only_if_it_lacks_callers() {
    let Some(rig) = profile(&format!("cc {FRAME_POINTERS}"), WALK_EVERY_FAULT, "shallow") else {
        return;
    };
    assert_eq!(weight_with(&rig, "s", &[";main;descend;descend", "fault_in;store"]), 100);
    assert_eq!(weight_with(&rig, "s", &["[truncated]", "store"]), 0);

    let rig = profile("cc -O2 -fomit-frame-pointer", WALK_EVERY_FAULT, "shallow").unwrap();
    assert_marked(&rig, "store", "-fno-omit-frame-pointer");

    let rig = profile(&format!("cc {FRAME_POINTERS}"), WALK_EVERY_FAULT, "deep").unwrap();
    assert_marked(&rig, "descend;fault_in;store", "perf_event_max_stack");
}

#[test]
fn kept_chains_are_marked_alike_when_they_are_imported() {
    let options = format!("{WALK_EVERY_FAULT} --keep-samples");
    let Some(rig) = profile("cc -O2 -fomit-frame-pointer", &options, "shallow") else { return };
    rig.run("report s -o kept.data");
    rig.run("import kept.data --name again");
    assert_eq!(weight_with(&rig, "again", &["[truncated]", "store"]), 100);
}

#[test]
fn a_fibers_stack_is_marked() {
    let Some(rig) = profile("cc -O2", UNWIND_EVERY_FAULT, "fiber") else { return };
    assert_marked(&rig, "in_fiber;descend;fault_in;store", "fiber");
}

#[test]
fn a_wrong_unwind_table_gives_no_wrong_caller() {
    let Some(rig) = profile("cc -O2", UNWIND_EVERY_FAULT, "misdescribed") else { return };
    assert_marked(&rig, "[truncated];misdescribed", "wrong unwind table");
}

#[test]
fn time_in_musl_has_its_callers() {
    for flags in ["-static", "-static -s -rdynamic", ""] {
        let Some(rig) = tool("musl-gcc").and_then(|_| {
            profile(
                &format!("musl-gcc -O2 {flags}"),
                "-e page-faults --call-graph dwarf,4096",
                "format",
            )
        }) else {
            return;
        };
        let report = rig.json("report s --by stack");
        let stack = list(&report["rows"][0]["stack"]);
        assert_eq!(report["rows"][0]["samples"], 100, "{report}");
        assert!(
            stack.len() > 5 && stack.iter().all(|frame| frame["function"] != "[truncated]"),
            "{flags}: {stack:?}"
        );
        if !flags.contains("-s ") {
            let names: Vec<_> =
                stack.iter().map(|frame| frame["function"].as_str().unwrap()).collect();
            assert_mentions(&names.join(" < "), &[" < snprintf < format < fault_in < main"]);
        }
    }
}

#[test]
fn an_unused_page_of_the_stack_cuts_only_the_first_copies_short() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.shell("cc -O2 -static -fno-stack-clash-protection $W/callers.c -o callers");
    rig.run(&format!("start {cgroup} --name s -e page-faults --call-graph dwarf,32768"));
    let_files_settle();
    let mut program = Some(
        start_in(&rig, &cgroup, &format!("exec ./callers {}", "buffer pause ".repeat(1000)))
            .paused(),
    );
    assert!(weight_with(&rig, "s", &["[truncated];under_buffer;fault_in;store"]) > 0);
    assert_mentions(&rig.run("report s"), &["had never been used"]);
    eventually("a whole stack", || {
        program = program.take().map(|program| program.resume().paused());
        (weight_with(&rig, "s", &[";main;under_buffer;fault_in;store"]) > 0).then_some(())
    });
}

#[test]
fn code_that_was_copied_out_of_its_file_keeps_its_names() {
    let Some(rig) = profile("cc -O2", UNWIND_EVERY_FAULT, "moved") else { return };
    assert_eq!(
        weight_with(&rig, "s", &[";main;fault_in;moved"]),
        100,
        "{}",
        rig.run("report s --format folded")
    );
}

#[test]
fn a_jvm_without_frame_pointers_is_marked() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("javac")) else { return };
    let cgroup = Scratch::create();
    rig.shell("javac -d . $W/runtimes/Busy.java");
    rig.run(&format!("start {cgroup} --name s -e cpu-clock --call-graph fp"));
    start_in(&rig, &cgroup, "exec java Busy").finish();
    let compiled = weight_with(&rig, "s", &["[jit:"]);
    assert!(compiled > 0);
    assert_eq!(weight_with(&rig, "s", &["[truncated]", "[jit:"]), compiled);
    assert_mentions(&rig.run("report s"), &["or start it with -XX:+PreserveFramePointer"]);
}

#[test]
fn growing_a_goroutines_stack_is_charged_to_the_function_that_grows() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("go")) else { return };
    let cgroup = Scratch::create();
    rig.shell(
        "CGO_ENABLED=1 CC=gcc go build -buildmode=pie -ldflags '-s -w' -o growing $W/growing.go",
    );
    rig.run(&format!("start {cgroup} --name s -e cpu-clock -F 500"));
    start_in(&rig, &cgroup, "exec ./growing").finish();
    let copying = weight_with(&rig, "s", &["runtime.newstack;runtime.copystack"]);
    let charged = weight_with(
        &rig,
        "s",
        &["[truncated];", "main.grow;runtime.morestack", "runtime.newstack;runtime.copystack"],
    );
    assert!(copying > 0 && charged * 10 > copying * 9, "{}", rig.run("report s --format folded"));
}

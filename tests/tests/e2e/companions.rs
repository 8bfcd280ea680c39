//! Stacks that a BPF program copies, and the samples that programs can cost.

use std::os::fd::AsFd;

use cgperf_kernel::bpf::Map;
use cgperf_kernel::cgroup::Hierarchy;
use cgperf_tests::{Rig, Scratch, Workload, eventually, number, tool};
use rustix::process::Signal;

use crate::{let_files_settle, start_in, touches, weight_with};

#[test]
fn a_stack_of_a_thousand_frames_and_250_kib_is_whole() {
    let Some(rig) = Rig::start() else { return };
    for step in ["tower", "tower-in-thread"] {
        let cgroup = Scratch::create();
        let program = start_in(&rig, &cgroup, &format!("exec $STACKS {step}")).paused();
        rig.run(&format!("start {cgroup} --name s -e page-faults"));
        let program = program.resume().paused();
        rig.run("stop s");
        let storeys = "storey;".repeat(1000);
        assert_eq!(weight_with(&rig, "s", &[&storeys, "on_roof"]), 10, "{}", rig.run("report s"));
        assert_eq!(weight_with(&rig, "s", &["[truncated]", "on_roof"]), 0);
        rig.run("rm s");
        program.resume().finish();
    }
}

#[test]
fn the_default_unwinds_every_fault_past_an_unused_page_and_in_musl() {
    let programs = [
        (
            "cc -O2 -static -fno-stack-clash-protection",
            "buffer",
            ";main;under_buffer;fault_in;store",
        ),
        ("musl-gcc -O2", "format", ";main;fault_in;format;snprintf"),
    ];
    for (compiler, step, stack) in programs {
        let (Some(rig), Some(_), cgroup) = (Rig::start(), tool("musl-gcc"), Scratch::create())
        else {
            return;
        };
        rig.shell(&format!("{compiler} $W/callers.c -o callers"));
        rig.run(&format!("start {cgroup} --name s -e page-faults"));
        let_files_settle();
        let program = start_in(&rig, &cgroup, &format!("exec ./callers {step} pause")).paused();
        assert!(weight_with(&rig, "s", &[stack]) >= 100, "{}", rig.run("report s --format folded"));
        assert_eq!(weight_with(&rig, "s", &["[truncated]", "fault_in"]), 0);
        program.resume().finish();
    }
}

#[test]
fn copies_leave_room_for_their_samples_and_losses_count_no_copy() {
    let Some(rig) = Rig::start() else { return };
    // Inherited events have their losses from the rings' notices, which count copies too.
    for (attach, faults) in [("cgroup", 1500), ("cgroup", 20_000), ("tasks", 20_000)] {
        let cgroup = Scratch::create();
        let workload = Workload::start(&cgroup, &format!("pause faults={faults} pause")).paused();
        rig.run(&format!(
            "start {cgroup} --name s -e page-faults --attach {attach} --ring-size 512KiB"
        ));
        rig.daemon.signal(Signal::STOP);
        let workload = workload.resume().paused();
        rig.daemon.signal(Signal::CONT);
        let accounting = rig.json("stop s")["accounting"].take();
        let [samples, lost, uncopied] =
            ["samples", "lost", "uncopied"].map(|it| number(&accounting[it]));
        assert_eq!(samples + lost, number(&accounting["counted"]["page-faults"]), "{accounting}");
        assert_eq!(number(&accounting["skipped"]) + number(&accounting["skipped_at_most"]), 0);
        if faults == 1500 {
            assert_eq!((touches(&rig, "s"), lost), (1500, 0));
        } else {
            assert!(lost > 0 && uncopied > 0, "{accounting}");
        }
        rig.run("rm s");
        workload.resume().finish();
    }
}

#[test]
fn samples_that_meet_other_bpf_work_are_accounted_for() {
    let Some(rig) = Rig::start() else { return };
    let hierarchy = Hierarchy::find().unwrap();
    let root = hierarchy.open(&hierarchy.parse_path("/").unwrap()).unwrap();
    let map = Map::of_cgroups(1).unwrap();
    let thread = rustix::thread::gettid().as_raw_nonzero();
    for (name, stacks) in [("with", "auto"), ("without", "fp")] {
        rig.run(&format!(
            "start -t {thread} --name {name} -e cpu-clock -F 1000 --call-graph {stacks}"
        ));
    }
    // The kernel runs no program during part of each update.
    eventually("a sample to be skipped", || {
        (0..20_000).for_each(|_| map.set(0, root.as_fd()).unwrap());
        (weight_with(&rig, "without --weight-by samples", &["bpf_fd_array_map_update_elem"]) >= 20)
            .then_some(())
    });
    let [with, without] =
        ["with", "without"].map(|name| rig.json(&format!("stop {name}"))["accounting"].take());
    assert_eq!(weight_with(&rig, "with", &["bpf_fd_array_map_update_elem"]), 0);
    assert!(
        number(&with["skipped_at_most"]) > 0 && without["skipped_at_most"] == 0,
        "{with} {without}"
    );

    // With a fixed period the count is exact, and here nothing is skipped.
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name exact -e page-faults -c 7"));
    Workload::run(&cgroup, "faults=5000");
    let exact = rig.json("stop exact")["accounting"].take();
    assert!(number(&exact["samples"]) > 700 && exact["skipped"] == 0, "{exact}");
    assert!(
        rig.run(&format!("start {cgroup} --dry-run -e page-faults -F 99"))
            .contains("cannot be counted")
    );
}

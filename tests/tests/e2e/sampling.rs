use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, binary, number, sum_where};
use rustix::process::Signal;

use crate::{list, total};

#[test]
fn a_60_30_10_split_is_reported_with_its_callers() {
    for attach in ["cgroup", "shared"] {
        let Some(rig) = Rig::start() else { return };
        let cgroup = Scratch::create();
        rig.run(&format!("start {cgroup} --name s -e cpu-clock -F 997 --attach {attach}"));
        Workload::run(&cgroup, "split=3000");
        rig.run("stop s");
        let report = rig.json("report s --children");
        let all = sum_where(&report, "function", "split", "/total/samples") as f64;
        let own = ["sixty", "thirty", "ten"]
            .map(|function| sum_where(&report, "function", function, "/samples") as f64);
        assert!(
            all > 0.9 * total(&report, "/samples") as f64 && own.iter().sum::<f64>() > 0.8 * all,
            "{report}"
        );
        for (samples, share) in own.iter().zip([60.0, 30.0, 10.0]) {
            assert!(
                (100.0 * samples / own.iter().sum::<f64>() - share).abs() < 3.0,
                "{attach}: {own:?}"
            );
        }
        assert_mentions(
            &rig.run("report s --format folded"),
            &["workload;", ";main;split;run_for;sixty "],
        );
    }
}

#[test]
fn a_sibling_gives_no_sample_and_a_new_child_does() {
    for attach in ["cgroup", "shared"] {
        let Some(rig) = Rig::start() else { return };
        let (cgroup, sibling) = (Scratch::create(), Scratch::create());
        rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --attach {attach}"));
        let child = cgroup.child("late");
        let workloads = [
            Workload::start(&sibling, "name=sibling faults=5000"),
            Workload::start(&child, "faults=900"),
        ];
        drop(workloads.map(Workload::finish));
        assert_eq!(crate::touches(&rig, "s"), 900);
        let report = rig.json("report s --by comm,cgroup");
        assert_eq!(sum_where(&report, "comm", "sibling", "/samples"), 0);
        assert_eq!(
            sum_where(&report, "cgroup", child.path.as_str(), "/samples"),
            total(&report, "/samples"),
            "{attach}: {report}"
        );
    }
}

#[test]
fn a_stack_copy_of_an_exiting_thread_keeps_its_cgroup() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    // A thread has no memory left when it leaves the CPU for the last time.
    rig.run(&format!("start {cgroup} --name s -e context-switches -c 1 --call-graph dwarf"));
    for _ in 0..5 {
        Workload::run(&cgroup, "faults=1");
    }
    let accounting = &rig.json("stop s")["accounting"];
    let report = rig.json("report s --by cgroup");
    let samples = sum_where(&report, "cgroup", cgroup.path.as_str(), "/samples");
    assert!(samples >= 5, "{report}");
    assert_eq!(samples, number(&accounting["samples"]), "{report}");
    assert_eq!(
        number(&accounting["undecided"]) + number(&accounting["malformed"]),
        0,
        "{accounting}"
    );
}

#[test]
fn processes_that_were_there_first_or_are_moved_in_get_their_names() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let first = Workload::start(&cgroup, "name=first pause faults=700").paused();
    let moved = Workload::outside("name=moved pause faults=300 pause").paused();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    cgroup.admit(moved.pid());
    first.resume().finish();
    let _moved = moved.resume().paused();
    let folded = rig.run("report s --format folded");
    for (comm, count) in
        [("first;", ";main;faults;touch 700"), ("moved;", ";main;faults;touch 300")]
    {
        assert!(
            folded.lines().any(|line| line.starts_with(comm) && line.ends_with(count)),
            "{folded}"
        );
    }
}

#[test]
fn an_older_process_has_all_its_threads_named_at_its_first_sample() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let workload = Workload::outside("ready-pair pause faults=1000 pause run-pair").paused();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 100"));
    // No notice tells of a move into a descendant.
    let child = cgroup.child("unwatched");
    child.admit(workload.pid());
    let workload = workload.resume().paused();
    assert!(total(&rig.json("report s"), "/samples") > 0);
    // The two threads are gone by the time that their samples are read.
    rig.daemon.signal(Signal::STOP);
    workload.resume().finish();
    rig.daemon.signal(Signal::CONT);
    let report = rig.json("report s --by comm");
    let comms: Vec<_> = list(&report["rows"]).iter().map(|row| &row["comm"]).collect();
    assert_eq!(comms, ["large", "small", "workload"]);
}

#[test]
fn a_program_that_is_replaced_on_disk_keeps_its_own_names() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    cgperf_tests::output_of(
        std::process::Command::new("cp").arg(binary("workload")).arg(rig.file("program")),
    );
    let program = Workload::of(&rig.file("program"), "pause faults=400").paused();
    std::fs::remove_file(rig.file("program")).unwrap();
    std::fs::copy(binary("perfctl"), rig.file("program")).unwrap();
    cgroup.admit(program.pid());
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    program.resume().finish();
    assert_eq!(sum_where(&rig.json("report s"), "function", "touch", "/samples"), 400);
}

#[test]
fn several_events_keep_their_own_sums_and_kernel_frames_are_named() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!(
        "start {cgroup} --name s -e minor-faults/period=10,name=tenths/u -e ' CPU-Clock:k' -F 4000"
    ));
    Workload::run(&cgroup, "pin=0 faults=30000");
    let report = rig.json("report s --by event,function --children");
    assert_eq!(sum_where(&report, "function", "touch", "/values/tenths"), 30_000);
    assert!(
        sum_where(&report, "function", "handle_mm_fault", "/total/values/CPU-Clock") > 0,
        "{report}"
    );
    assert!(
        list(&report["rows"])
            .iter()
            .all(|row| row["event"] == "tenths" || number(&row["values"]["tenths"]) == 0)
    );
}

#[test]
fn hostile_names_stay_text_everywhere() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let child = cgroup.child("<b>\"\\\u{1b}[2J");
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    Workload::run(&child, "'name=<x>;\u{1b}[1m\n&\"' faults=100");
    rig.run("stop s");
    for command in [
        "report s --by comm,cgroup",
        "report s --format folded",
        "report s --format svg",
        &format!("cgroups {cgroup}"),
    ] {
        assert!(!rig.run(command).contains('\u{1b}'), "{command}");
    }
    assert!(!rig.run("report s --format svg").contains("<x>"));
    assert_mentions(&rig.run("report s --format folded"), &["<x>:\\u{1b}[1m\\n&\";"]);
    let report = rig.json("report s --by comm,function");
    let touched = list(&report["rows"]).iter().find(|row| row["function"] == "touch").unwrap();
    assert_eq!(
        (&touched["comm"], number(&touched["samples"])),
        (&"<x>;\u{1b}[1m\n&\"".into(), 100)
    );
    assert_mentions(&rig.get("/metrics").1, &["/<b>\\\"\\\\"]);
}

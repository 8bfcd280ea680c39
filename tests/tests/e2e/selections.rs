//! Every figure and note is of the samples that are shown, and every format weighs them alike.

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, number, sum_where, tool};

use crate::{always_on, list, start_in, total, weight_with};

#[test]
fn a_service_has_only_its_own_hints_and_truncated_stacks() {
    let (Some(rig), Some(_)) = (Rig::start(), tool("python3")) else { return };
    let top = Scratch::create();
    let (python, native) = (top.child("python"), top.child("native"));
    assert!(rig.reload(&always_on(&top).replace("history", "call_graph: fp, history")));
    rig.run(&format!("start {top} --name s -e page-faults --call-graph fp"));
    start_in(&rig, &python, "/usr/bin/python3 -c 'x = [str(i) for i in range(100000)]'").finish();
    let workload = Workload::outside("faults=1 pause faults=300 pause").paused();
    native.admit(workload.pid());
    let _workload = workload.resume().paused();
    for session in ["s", "always-on"] {
        let [python, native] = [&python, &native].map(|part| format!("{session}:{part}"));
        for subject in [&python, &native] {
            let truncated =
                number(&rig.json(&format!("report {subject}"))["accounting"]["truncated_stacks"]);
            assert_eq!(truncated, weight_with(&rig, subject, &["[truncated]"]), "{subject}");
        }
        assert!(weight_with(&rig, &python, &["[truncated]"]) > 1000);
        assert_mentions(&rig.run(&format!("report {python}")), &["-X perf"]);
        assert!(!rig.run(&format!("report {native}")).contains("-X perf"));
    }
}

#[test]
fn each_interval_has_its_own_accounting() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e cpu-clock"));
    let _busy = Workload::start(&cgroup, "pause compute=60000").paused().resume();
    for subject in ["s".to_owned(), format!("s:{cgroup}")] {
        let intervals = rig.json_lines(&format!("top {subject} -n 4 -I 200ms"));
        assert!(intervals.iter().map(|interval| total(interval, "/samples")).sum::<u64>() > 0);
        for interval in intervals {
            assert_eq!(number(&interval["accounting"]["samples"]), total(&interval, "/samples"));
        }
    }
}

#[test]
fn a_software_event_has_true_shares_by_default_in_every_format() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults"));
    rig.run(&format!("start {cgroup} --name sparse -e page-faults -F 99"));
    Workload::run(&cgroup, "faults=900 storm=9100");
    assert_eq!(
        [";main;faults;touch", ";descend;faults;touch"].map(|stack| weight_with(
            &rig,
            "s",
            &[stack]
        )),
        [900, 9100]
    );
    assert!(!rig.run("report s").contains("Too few samples"));

    let sparse = rig.json("report sparse");
    assert_eq!(weight_with(&rig, "sparse", &[]), total(&sparse, "/values/page-faults"));
    assert_mentions(&sparse["notes"].to_string(), &["Too few samples"]);
}

#[test]
fn one_run_does_not_differ_from_itself_with_and_without_inlined_calls() {
    let (Some(rig), Some(bare)) = (Rig::start(), Rig::start()) else { return };
    let cgroup = Scratch::create();
    let start = format!("start {cgroup} -e cpu-clock -F 500");
    rig.run(&format!("{start} --name s"));
    rig.run(&format!("{start} --name bare --symbols-only"));
    bare.run(&format!("{start} --name s --symbols-only"));
    start_in(&rig, &cgroup, "exec $STACKS compute=500").finish();
    assert!(weight_with(&rig, "s", &[";compute;middle"]) > 0);
    let changes = rig.json("diff bare s");
    assert!(changes["rows"][0]["change"].as_f64().unwrap().abs() < 0.2, "{changes}");

    let both = [&rig, &bare].map(|host| format!("--addr unix:{}", host.file("socket").display()));
    let merged = rig.json(&format!("{} report s", both.join(" ")));
    assert_eq!(merged["rows"][0]["function"], "compute");
    assert!(list(&merged["rows"]).iter().all(|row| row["function"] != "middle"), "{merged}");
}

#[test]
fn a_groups_footer_is_its_unattributed_row_and_brief_threads_are_exact() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, "pause brief-threads=20").paused();
    rig.run(&format!("start {cgroup} --name s -e {{cpu-clock,page-faults,context-switches}}:S"));
    workload.resume().finish();
    rig.run("stop s");
    for key in ["comm", "function"] {
        let report = rig.json(&format!("report s --by {key}"));
        let row = sum_where(&report, key, "[unattributed]", "/values/page-faults");
        assert_eq!(number(&report["accounting"]["unattributed"]["page-faults"]), row, "{key}");
        assert!(key == "function" || row == 0, "{report}");
    }
}

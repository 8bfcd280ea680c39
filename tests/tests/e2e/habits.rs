//! Command lines as someone who knows perf types them.

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, binary, number, sum_where};

use crate::{list, outcome, total};

#[test]
fn a_program_after_two_dashes_is_profiled_or_says_for_how_long() {
    let Some(rig) = Rig::start() else { return };
    let workload = binary("workload").display().to_string();
    let report = rig.json(&format!("record -e page-faults -- {workload} faults=500"));
    assert_eq!(sum_where(&report, "function", "touch", "/samples"), 500);
    let counts = rig.json(&format!("stat -e page-faults -- {workload} faults=5000"));
    assert!((5000..5500).contains(&number(&counts["values"]["page-faults"])), "{counts}");
    assert_eq!(outcome(&mut rig.perfctl(&format!("stat -- {workload} exit=7"))).0, 7);

    let cgroup = Scratch::create();
    let busy = Workload::start(&cgroup, "pause compute=60000").paused().resume();
    for target in ["-p", "-t"] {
        let report = rig.json(&format!("record {target} {} -F 999 -- sleep 0.5", busy.pid()));
        assert_eq!(report["rows"][0]["function"], "only_computes");
        assert!(number(&report["elapsed_ns"]) >= 500_000_000);
    }
    assert_mentions(
        &rig.run(&format!("stat {cgroup} -- sleep 0.1")),
        &["task-clock", &cgroup.path],
    );
    assert_eq!(rig.json_lines(&format!("stream {cgroup} --limit 2")).len(), 2);
    assert!(list(&rig.json("list")["sessions"]).is_empty());

    for line in ["record -a", "record -C 0", "stat -a"] {
        assert_eq!(rig.json(&format!("{line} --dry-run"))["cgroup"], "/");
    }
    rig.run(&format!("start {cgroup} --name none -C 4000-4095 -e page-faults"));
    rig.run(&format!("start {cgroup} --name all -C 0-3999 -e page-faults"));
    Workload::run(&cgroup, "faults=100");
    assert_eq!(["none", "all"].map(|name| crate::touches(&rig, name)), [0, 100]);
}

#[test]
fn a_file_is_read_with_perfs_flags_and_leaves_no_session() {
    let Some(rig) = Rig::start() else { return };
    rig.run(&format!(
        "record -e page-faults -o perf.data -- {} faults=500",
        binary("workload").display()
    ));
    for line in [
        "report",
        "report perf.data",
        "report -i perf.data --stdio",
        "report ./perf.data --sort overhead,comm,sym",
    ] {
        assert_eq!(sum_where(&rig.json(line), "function", "touch", "/samples"), 500, "{line}");
    }
    let text = rig.run("report --stdio --no-children");
    let first_lines: Vec<Vec<_>> =
        text.lines().take(2).map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(first_lines[0], ["self", "samples", "page-faults", "dso", "function"]);
    assert_eq!(first_lines[1][1..], ["500", "500", "workload", "touch"]);
    assert_mentions(&text, &["[k] "]);
    assert!(!text.split("\n\n").last().unwrap().contains(" 0 throttled"), "{text}");

    rig.run("report -o all.JSON");
    let all = serde_json::from_slice(&std::fs::read(rig.file("all.JSON")).unwrap()).unwrap();
    assert_eq!(rig.json_lines("script").len() as u64, total(&all, "/samples"));
    let two = rig.json("report --limit 2");
    assert_eq!(
        (list(&two["rows"]), number(&two["omitted_rows"]) as usize),
        (&list(&all["rows"])[..2], list(&all["rows"]).len() - 2)
    );
    assert!(list(&rig.json("list")["sessions"]).is_empty());
    // With no daemon there, it has one of its own.
    assert_mentions(&rig.run("--addr unix:absent report perf.data"), &["touch"]);
}

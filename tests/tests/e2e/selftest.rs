use std::collections::BTreeMap;

use cgperf_tests::{Rig, assert_mentions};
use serde_json::Value;

use crate::{list, outcome};

/// The exit status, and the names of the checks for each result.
pub fn results(rig: &Rig) -> (i32, BTreeMap<String, Vec<String>>) {
    let (status, said) = outcome(&mut rig.perfctl("selftest --json"));
    println!("{said}");
    let report: Value = serde_json::from_str(&said).unwrap();
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for check in list(&report["checks"]) {
        let [name, result, expected, got] = ["name", "result", "expected", "got"]
            .map(|key| check[key].as_str().unwrap().to_owned());
        assert!(!expected.is_empty() && !got.is_empty(), "{check}");
        names.entry(result).or_default().push(name);
    }
    (status, names)
}

#[test]
fn it_passes_what_the_host_has_and_leaves_nothing_behind() {
    let Some(rig) = Rig::start() else { return };
    let (status, results) = results(&rig);
    assert_eq!((status, results.get("failed")), (0, None));

    let passed = |name: &str| results["passed"].iter().any(|it| it == name);
    assert!(
        ["software_counts", "sampling", "group_reads", "daemon_filter"].into_iter().all(passed)
    );
    let info = rig.json("info");
    for (capability, check) in
        [("kernel_filters", "kernel_filter"), ("hardware_events", "cycles"), ("arm_spe", "arm_spe")]
    {
        let known = list(&info["capabilities"]).iter().find(|it| it["name"] == capability).unwrap();
        assert_eq!(known["available"], passed(check), "{check}");
    }
    assert!(list(&rig.json("list")["sessions"]).is_empty());
    let cgroups = rig.run("cgroups");
    assert!(
        cgroups
            .lines()
            .all(|line| !line.contains("cgperf-selftest") || line.contains("cgperf-test")),
        "{cgroups}"
    );
}

#[test]
fn it_needs_no_daemon() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = cgperf_tests::Scratch::create();
    // In a cgroup of its own, so that the other test does not see what this one makes.
    let mut shell = cgroup.shell("exec \"$PERFCTL\" --addr unix:nothing selftest");
    let (status, said) =
        outcome(shell.env("PERFCTL", cgperf_tests::binary("perfctl")).current_dir(rig.file("")));
    assert_eq!(status, 0, "{said}");
    assert_mentions(&said, &["software_counts", "expected 2,000", "got 20", " 0 failed"]);
}

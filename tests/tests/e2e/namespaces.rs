//! A daemon in namespaces of its own names what they show, and marks the rest.

use std::process::Command;

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, binary, has_root, number, sum_where};

use crate::{list, touches};

#[test]
fn processes_outside_the_pid_namespace_get_no_names_of_others() {
    if !has_root() {
        return;
    }
    let mut daemon = Command::new("unshare");
    daemon.args(["--pid", "--fork", "--kill-child", "--mount-proc"]).arg(binary("cgperfd"));
    let (rig, cgroup) = (Rig::launch(daemon, ""), Scratch::create());
    rig.run(&format!("start {cgroup} --name s -e page-faults"));
    Workload::run(&cgroup, "faults=500");
    let report = rig.json("report s --by comm,function");
    assert!(list(&report["rows"]).iter().all(|row| row["comm"] == "[outside]"), "{report}");
    assert!(sum_where(&report, "function", "[unknown]", "/samples") >= 500, "{report}");
    assert_mentions(&report["notes"].to_string(), &["pid namespace"]);
}

#[test]
fn later_cgroups_have_the_paths_that_the_cgroup_namespace_shows() {
    if !has_root() {
        return;
    }
    let (node, elsewhere) = (Scratch::create(), Scratch::create());
    let remount = "umount -R /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup";
    let mut daemon =
        node.shell(&format!("exec unshare -Cm sh -ec '{remount}; exec \"$@\"' sh \"$@\""));
    daemon.arg(binary("cgperfd"));
    let rig = Rig::launch(daemon, "");
    rig.run("start / --name s -e page-faults --attach shared");
    let first = node.child("first");
    Workload::run(&first, "faults=300");
    Workload::run(&elsewhere, "faults=700");
    assert_eq!(["s:/first", "s"].map(|subject| touches(&rig, subject)), [300, 300]);
    assert!(number(&rig.accounting("s")["undecided"]) >= 700);
    assert_mentions(&rig.run("show s"), &["cgroup namespace"]);
}

#[test]
fn the_hosts_mount_is_used_from_within_a_cgroup_namespace() {
    if !has_root() {
        return;
    }
    let (home, target) = (Scratch::create(), Scratch::create());
    let mut daemon = home.shell("exec unshare -C \"$@\"");
    daemon.arg(binary("cgperfd"));
    let rig = Rig::launch(daemon, "");
    let workload = Workload::start(&target, "pause faults=400").paused();
    rig.run(&format!("start --cgroup-of {} --name s -e page-faults", workload.pid()));
    workload.resume().finish();
    assert_eq!(
        (touches(&rig, "s"), &rig.json("show s")["cgroup"]),
        (400, &target.path.as_str().into())
    );
}

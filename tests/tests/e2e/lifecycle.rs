use std::os::unix::fs::MetadataExt;

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, eventually, sum_where};
use rustix::process::Signal;

use crate::list;

#[test]
fn two_hundred_rounds_leave_no_descriptor_behind() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let _resident = Workload::start(&cgroup, "pause").paused();
    let idle = rig.descriptors();
    let specs =
        ["", "--attach shared", "--preset faults", "-e minor-faults -d --filter 'addr > 0'"];
    for spec in specs.iter().cycle().take(200) {
        rig.run(&format!("start {cgroup} --name s {spec}"));
        rig.run("stop s");
        rig.run("rm s");
    }
    // The first session starts the collector threads, each with one descriptor to sleep on.
    rig.await_descriptors(idle + cgperf_kernel::online_cpus().len().div_ceil(16));
}

#[test]
fn the_same_start_twice_is_harmless_and_another_spec_is_refused() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    let first = rig.json(&format!("start {cgroup} --name s -F 50"));
    let again = rig.json(&format!("start {}/ --name s -F 50", cgroup.directory.display()));
    assert_eq!(first["start_unix_ns"], again["start_unix_ns"]);
    assert_mentions(
        &rig.refusal(&format!("--json start {cgroup} --name s -F 51")),
        &["AlreadyExists"],
    );
    assert_eq!(list(&rig.json("list")["sessions"]).len(), 1);
}

#[test]
fn sessions_with_equal_events_share_a_source_and_outlive_each_other() {
    let Some(rig) = Rig::start() else { return };
    let cgroups: Vec<_> = (0..20).map(|_| Scratch::create()).collect();
    let start = |index: usize| {
        rig.run(&format!(
            "start {} --name s{index} -e page-faults -c 1 --attach shared",
            cgroups[index]
        ))
    };
    start(0);
    let with_one = rig.descriptors();
    (1..20).for_each(|index| drop(start(index)));
    // Each holds its cgroup's directory, and the daemon keeps files that the host's programs map.
    assert!(rig.descriptors() < with_one + 19 + 30);
    rig.run("rm s0");
    Workload::run(&cgroups[7], "faults=123");
    let touches =
        |name| sum_where(&rig.json(&format!("report {name}")), "function", "touch", "/samples");
    assert_eq!((touches("s7"), touches("s8")), (123, 0));
}

#[test]
fn a_removed_cgroup_ends_its_session_with_the_data_intact() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    Workload::run(&cgroup, "faults=500");
    drop(cgroup);
    let ended = rig.json("wait s");
    assert_eq!(
        (&ended["state"], &ended["reason"]),
        (&"stopped".into(), &"its cgroup was removed".into())
    );
    assert_eq!(sum_where(&rig.json("report s"), "function", "touch", "/samples"), 500);
}

#[test]
fn a_session_ends_with_its_duration_and_then_expires() {
    let Some(rig) = Rig::with_config("limits: {expiry: 2s}") else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s --duration 200ms"));
    assert_eq!(rig.json("wait s")["reason"], "its duration has passed");
    eventually("the session to expire", || {
        list(&rig.json("list")["sessions"]).is_empty().then_some(())
    });
}

#[test]
fn sigterm_drains_streams_and_exits_cleanly() {
    let Some(mut rig) = Rig::with_config("listeners: {socket_group: '12345'}") else { return };
    let socket = rig.file("socket").metadata().unwrap();
    assert_eq!((socket.mode() & 0o777, socket.gid()), (0o660, 12345));
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    let reader = rig.subscribe("s", "", 1);
    Workload::run(&cgroup, "faults=300");
    rig.daemon.signal(Signal::TERM);
    let (text, status) = reader.finish();
    assert_eq!((text.matches("[{\"function\":\"touch\"").count(), status), (300, Some(0)));
    assert!(rig.daemon.0.wait().unwrap().success() && !rig.file("socket").exists());
}

#[test]
fn a_declared_session_runs_whenever_its_cgroup_exists() {
    if !cgperf_tests::has_root() {
        return;
    }
    let parent = Scratch::create();
    let config = format!(
        "presets: {{mine: {{events: page-faults, period: 1}}}}\nsessions: {{web: {{cgroup: {parent}/web, preset: Mine}}}}"
    );
    let Some(rig) = Rig::with_config(&config) else { return };
    assert_mentions(&rig.get("/metrics").1, &["cgperf_declared_session_up{session=\"web\"} 0"]);
    let web = parent.child("web");
    eventually("the session to start", || {
        rig.get("/metrics")
            .1
            .contains("cgperf_declared_session_up{session=\"web\"} 1")
            .then_some(())
    });
    Workload::run(&web, "faults=200");
    assert_eq!(sum_where(&rig.json("report web"), "function", "touch", "/samples"), 200);
}

#[test]
fn http_serves_only_its_open_routes() {
    let Some(rig) = Rig::start() else { return };
    let statuses = ["/healthz", "/readyz", "/metrics", "/cgperf.v1.ProfilerService/ListSessions"]
        .map(|path| rig.get(path).0);
    assert_eq!(statuses, [200, 200, 200, 401]);
}

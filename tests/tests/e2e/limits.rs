//! The host comes first.

use cgperf_tests::{
    Rig, Scratch, Workload, assert_mentions, assert_within, eventually, number, sum_where,
};

use crate::{list, outcome};

#[test]
fn each_limit_refuses_with_resource_exhausted_and_its_name() {
    let cases = [
        ("sessions: 1", "start CG"),
        ("streams: 1", "stream s"),
        ("sample_rate: 3000", "start CG -F 3000"),
        ("locked_memory: 600 MiB", "start CG --ring-size 512MiB"),
        ("descriptors: 1", "start CG"),
        ("aggregate_memory: 64 KiB", "start CG"),
        ("message_size: 64 KiB", "events LONG"),
        ("request_rate: 1", "list"),
    ];
    let cgroup = Scratch::create();
    for (limit, line) in cases {
        let fixed = if limit.starts_with("message") { limit } else { "" };
        let Some(rig) = Rig::with_config(&format!("limits: {{{fixed}}}")) else { return };
        rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 -d"));
        Workload::run(&cgroup, "faults=4000");
        rig.run("show s");
        let _reader = rig.subscribe("s", "", 1);
        assert!(rig.reload(&format!("limits: {{{limit}, ring_memory: 1 TiB}}")));
        let line = line.replace("CG", &cgroup.path).replace("LONG", &"x".repeat(70_000));
        let refusal = (0..5)
            .map(|_| outcome(&mut rig.perfctl(&format!("{line} --json"))))
            .find(|(status, _)| *status == 1)
            .expect(limit)
            .1;
        assert_mentions(
            &refusal,
            &["ResourceExhausted", &format!("limits.{}", limit.split(':').next().unwrap())],
        );
    }
}

#[test]
fn over_its_cpu_budget_the_daemon_samples_less_and_the_sums_stay_right() {
    let Some(rig) = Rig::with_config("limits: {cpu: 0.001}") else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    let mut made = 0;
    eventually("the rate to drop", || {
        Workload::run(&cgroup, "faults=20000");
        made += 20_000;
        rig.metric("cgperf_session_slowdown{session=\"s\"}")
    });
    Workload::run(&cgroup, "faults=100000");
    let (session, report) = (rig.json("stop s"), rig.json("report s"));
    assert!(sum_where(&report, "function", "touch", "/samples") < made + 50_000);
    // What happened while the events were being opened again is a gap, and says so.
    let sum = sum_where(&report, "function", "touch", "/values/page-faults");
    assert!((made + 79_000..made + 101_000).contains(&sum), "{sum} of {made} and 100,000");
    assert_within(
        1.0,
        crate::total(&report, "/values/page-faults"),
        number(&session["accounting"]["counted"]["page-faults"]),
    );
    assert!(!list(&session["gaps"]).is_empty());
}

//! The host comes first.

use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, eventually, number, sum_where};

use crate::{always_on, list, outcome, touches};

#[test]
fn each_limit_refuses_with_resource_exhausted_and_its_name() {
    let cases = [
        ("sessions: 1", "start CG"),
        ("streams: 1", "stream s"),
        ("sample_rate: 3000", "start CG -F 3000"),
        ("locked_memory: 600 MiB", "start CG --ring-size 512MiB"),
        ("descriptors: 1", "start CG"),
        ("memory: 64 MiB", "start CG --ring-size 64MiB"),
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
    let series = "cgperf_session_slowdown{session=\"s\"}";
    eventually("the rate to drop", || {
        Workload::run(&cgroup, "faults=20000");
        rig.metric(series)
    });
    // From here on the rate stays as it is.
    assert!(rig.reload("limits: {cpu: 100}"));
    let slowdown = rig.metric(series).unwrap() as u64;
    let read = || {
        let report = rig.json("report s");
        ["/samples", "/values/page-faults"]
            .map(|field| sum_where(&report, "function", "touch", field))
    };
    let before = read();
    Workload::run(&cgroup, &format!("pin=0 faults={}", 100 * slowdown));
    let after = read();
    assert_eq!([after[0] - before[0], after[1] - before[1]], [100, 100 * slowdown]);
    assert_eq!(list(&rig.json("show s")["gaps"])[0]["reason"], "the CPU budget changed its rate");
}

#[test]
fn a_stopped_session_that_fills_the_budget_spares_declared_ones_and_others_recover() {
    let Some(rig) = Rig::start() else { return };
    let (cgroup, other) = (Scratch::create(), Scratch::create());
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 -d"));
    rig.run(&format!("start {other} --name hog -e page-faults -c 1 -d"));
    let mut hog = Workload::start(&other, "region=30000");
    hog.line();
    hog.paused().resume().finish();
    rig.run("stop hog");
    let taken = rig.metric("cgperf_aggregate_bytes").unwrap();
    assert!(rig.reload(&format!("{}limits: {{aggregate_memory: {taken}}}", always_on(&cgroup))));
    Workload::run(&cgroup, "faults=700");
    assert_eq!(
        (touches(&rig, "always-on"), number(&rig.accounting("always-on")["folded"])),
        (700, 0)
    );
    assert_mentions(
        &rig.json("show s")["notes"].to_string(),
        &["[other]", "limits.aggregate_memory"],
    );
    assert_eq!(rig.metric("cgperf_session_short_of_memory{session=\"s\"}"), Some(1.0));

    rig.run("rm hog");
    let (folded, before) = (number(&rig.accounting("s")["folded"]), touches(&rig, "s"));
    Workload::run(&cgroup, "faults=300");
    assert_eq!(
        (touches(&rig, "s") - before, number(&rig.accounting("s")["folded"])),
        (300, folded)
    );
    assert_eq!(rig.metric("cgperf_session_short_of_memory{session=\"s\"}"), None);
}

#[test]
fn stuck_streams_share_a_quarter_of_the_memory_and_lose_it_with_their_session() {
    let Some(rig) = Rig::with_config("limits: {memory: 96 MiB}") else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    // Nothing reads their pipes.
    let _readers: Vec<_> = (1..=4).map(|count| rig.subscribe("s", "", count)).collect();
    let _intervals = rig.spawn("stream s --aggregates --json --by stack,tid -I 10ms");
    eventually("the streams to drop samples", || {
        Workload::run(&cgroup, "storm=50000");
        (number(&rig.accounting("s")["stream_dropped"]) > 0).then_some(())
    });
    let queued = rig.metric("cgperf_stream_bytes").unwrap();
    assert!(queued <= f64::from(24 << 20), "{queued}");
    rig.run("rm s");
    eventually("their memory to be freed", || {
        (rig.metric("cgperf_stream_bytes")? + rig.metric("cgperf_aggregate_bytes")? == 0.0)
            .then_some(())
    });
}

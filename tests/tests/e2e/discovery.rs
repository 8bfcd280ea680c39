//! Labels, declared sessions and the config's reload.

use std::collections::HashSet;

use cgperf_tests::{Pod, Rig, Scratch, Workload, assert_mentions, eventually, sum_where};

use crate::{always_on, sleep_ms, touches};

#[test]
fn labels_select_in_sessions_and_in_the_history() {
    let Some(rig) = Rig::start() else { return };
    let top = Scratch::create();
    let (namespace, unit) = (&top.path[1..], top.child(&format!("{}.service", &top.path[1..])));
    let [old, new, noisy] = [["web-1", "app"], ["web-2", "app"], ["batch", "job"]]
        .map(|[pod, container]| Pod::create(&top, &rig.file("logs"), [namespace, pod, container]));
    assert!(rig.reload(
        &(always_on(&top)
            + "discovery: {log_dir: logs, labels: {Region: north}, exclude: [container=job]}")
    ));
    for (name, target) in [
        ("one", format!("pod={namespace}/web-2")),
        ("all", format!("namespace={namespace}")),
        ("none", format!("pod={namespace}/web-2,container!=app")),
        ("short", format!("container={}", &old.id[..12])),
    ] {
        rig.run(&format!("start {target} --name {name} -e page-faults -c 1"));
    }
    assert_eq!(rig.json("show one")["cgroup"], new.cgroup.path);
    for (cgroup, faults) in
        [(&old.container, 100), (&new.container, 200), (&noisy.container, 400), (&unit, 800)]
    {
        Workload::run(cgroup, &format!("faults={faults}"));
    }
    assert_eq!(
        ["one", "none", "all", "short", "all:pod=batch"].map(|name| touches(&rig, name)),
        [200, 0, 700, 100, 400]
    );

    drop(old);
    let targets = [
        "region=north".to_owned(),
        format!("service_name={namespace}/app"),
        format!("unit={namespace}"),
        "pod=web-1".into(),
        new.cgroup.path.clone(),
    ];
    assert_eq!(targets.map(|target| touches(&rig, &target)), [1100, 300, 800, 100, 200]);
    let by_pod = rig.json("report all --by pod,function");
    assert!(sum_where(&by_pod, "pod", "web-1", "/samples") >= 100, "{by_pod}");
    assert_mentions(&rig.refusal("report namespase=x"), &["did you mean `namespace`"]);
    assert_mentions(&rig.refusal("start pod=nowhere/nothing"), &["no cgroup has the labels"]);
    assert_mentions(&rig.run(&format!("top namespace={namespace} -n 1 -I 50ms")), &["always-on"]);
}

#[test]
fn a_declared_session_waits_reattaches_and_survives_reloads_that_leave_it_alone() {
    let Some(rig) = Rig::start() else { return };
    let top = Scratch::create();
    let config = |period| {
        format!(
            "sessions:\n  kept: {{cgroup: {top}/later, events: page-faults, period: 1}}\n  changed: {{cgroup: {top}, events: page-faults, period: {period}}}"
        )
    };
    assert!(rig.reload(&config(1)));
    let is_up = |wanted| {
        (rig.metric("cgperf_declared_session_up{session=\"kept\"}") == Some(wanted)).then_some(())
    };
    let mut later = None;
    for _ in 0..2 {
        drop(later.take());
        eventually("the session to wait", || is_up(0.0));
        let later = later.insert(top.child("later"));
        eventually("the session to start", || is_up(1.0));
        Workload::run(later, "faults=700");
        assert_eq!(["kept", "kept"].map(|name| touches(&rig, name)), [700; 2]);
    }
    assert_eq!(touches(&rig, "changed"), 1400);
    let metrics = rig.get("/metrics").1;
    let series: Vec<_> = metrics
        .lines()
        .filter_map(|line| Some(line.rsplit_once(' ')?.0))
        .filter(|line| !line.starts_with('#'))
        .collect();
    assert_eq!(series.len(), series.iter().collect::<HashSet<_>>().len());

    assert!(rig.reload(&config(2)) && !rig.reload("sessions: {kept: {cgrop: /}}"));
    assert_eq!(
        (touches(&rig, "kept"), touches(&rig, "changed"), rig.metric("cgperf_config_current")),
        (700, 0, Some(0.0))
    );
    assert!(rig.reload(""));
    assert_eq!(rig.json("list")["sessions"], serde_json::json!([]));
}

#[test]
fn pod_churn_stays_within_500_series_and_no_counter_goes_down() {
    let Some(rig) = Rig::start() else { return };
    let (top, mut highest, mut pods) = (Scratch::create(), std::collections::HashMap::new(), 0);
    assert!(rig.reload(&(always_on(&top) + "discovery: {log_dir: logs}")));
    // The sums move when a window closes, and only the second is sure to be a whole one.
    let mut sums = HashSet::from([0]);
    while pods < 400 || sums.len() < 3 {
        assert!(pods < 20_000, "no window closes");
        sleep_ms(15);
        pods += 1;
        let pod = Pod::create(
            &top,
            &rig.file("logs"),
            ["churn", &format!("pod-{pods}"), &format!("service-{}", pods % 150)],
        );
        Workload::run(&pod.container, &format!("faults={} table", pods % 90 + 1));
        let metrics = rig.get("/metrics").1;
        let series: Vec<_> = metrics
            .lines()
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.rsplit_once(' '))
            .collect();
        assert!(series.len() <= 500, "{metrics}");
        for (name, value) in series.into_iter().filter(|(name, _)| {
            name.starts_with("cgperf_function_") || name.starts_with("cgperf_service_")
        }) {
            let value: f64 = value.parse().unwrap();
            assert!(
                highest.insert(name.to_owned(), value).is_none_or(|before| before <= value),
                "{name} went down"
            );
        }
        assert!(!metrics.contains("[pod]"), "a window closed before it knew a pod:\n{metrics}");
        sums.insert(highest.values().map(|value| *value as u64).sum());
    }
    assert!(
        highest
            .keys()
            .any(|name| name.contains("function=\"touch\"") && name.contains("churn/service-")),
        "{highest:?}"
    );
}

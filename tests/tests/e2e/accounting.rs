use cgperf_tests::{Rig, Scratch, Workload, assert_mentions, eventually, number, sum_where};
use rustix::process::Signal;

use crate::{lines_of, total};

#[test]
fn kept_plus_lost_is_the_kernels_count_even_when_the_ring_overflows() {
    for (attach, overflow) in [("cgroup", false), ("cgroup", true), ("tasks", true)] {
        let Some(rig) = Rig::start() else { return };
        let cgroup = Scratch::create();
        let workload = Workload::start(&cgroup, "pause faults=20000").paused();
        let ring = if overflow { "--ring-size 64KiB" } else { "" };
        rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --attach {attach} {ring}"));
        rig.daemon.signal(if overflow { Signal::STOP } else { Signal::CONT });
        workload.resume().finish();
        rig.daemon.signal(Signal::CONT);
        let accounting = rig.json("stop s")["accounting"].take();
        let [kept, lost, counted] = ["/samples", "/lost", "/counted/page-faults"]
            .map(|at| number(accounting.pointer(at).unwrap()));
        assert_eq!((kept + lost, lost > 0), (counted, overflow), "{attach}: {accounting}");
        assert!((20_000..20_100).contains(&counted), "{counted}");
        assert_eq!(total(&rig.json("report s"), "/samples"), kept);
        assert_mentions(
            &rig.get("/metrics").1,
            &[&format!("cgperf_samples_lost_total{{session=\"s\"}} {lost}\n")],
        );
    }
}

#[test]
fn loss_on_a_shared_ring_is_the_sources() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!(
        "start {cgroup} --name s -e page-faults -c 1 --attach shared --ring-size 64KiB"
    ));
    rig.daemon.signal(Signal::STOP);
    Workload::run(&cgroup, "faults=20000");
    rig.daemon.signal(Signal::CONT);
    let accounting = rig.json("stop s")["accounting"].take();
    assert_eq!(accounting["lost"], 0);
    assert!(
        number(&accounting["samples"]) + number(&accounting["source_lost"]) >= 20_000,
        "{accounting}"
    );
}

#[test]
fn a_stalled_reader_loses_only_its_own_samples_and_is_told_how_many() {
    let Some(rig) = Rig::with_config("limits: {stream_buffer: 8 MiB}") else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --call-graph none"));
    let (stalled, prompt) = (rig.subscribe("s", "", 1), rig.subscribe("s", "", 2));
    let prompt = std::thread::spawn(|| prompt.finish());
    // Bursts that one queue holds, until the reader whose output no one reads has dropped some.
    eventually("the stalled reader to drop", || {
        Workload::run(&cgroup, "faults=10000 compute=100");
        (number(&rig.accounting("s")["streams"][0]["dropped"]) > 0).then_some(())
    });
    let accounting = rig.json("stop s")["accounting"].take();
    let tally = |(text, status): (String, Option<i32>)| {
        assert_eq!(status, Some(0));
        let (gaps, samples): (Vec<_>, Vec<_>) =
            text.lines().partition(|line| line.starts_with("{\"dropped\""));
        (
            samples.len() as u64,
            lines_of(&gaps.join("\n")).iter().map(|gap| number(&gap["dropped"])).sum::<u64>(),
        )
    };
    let (samples, dropped) =
        (number(&accounting["samples"]), number(&accounting["stream_dropped"]));
    assert_eq!(accounting["lost"], 0);
    assert_eq!(tally(prompt.join().unwrap()), (samples, 0));
    assert_eq!(tally(stalled.finish()), (samples - dropped, dropped));
}

#[test]
fn a_stream_is_named_and_in_time_order() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    let reader = rig.subscribe("s", "", 1);
    let both =
        [0, 1].map(|cpu| Workload::start(&cgroup, &format!("pin={cpu} name=cpu{cpu} faults=2000")));
    let pid = both[0].pid();
    drop(both.map(Workload::finish));
    rig.run("stop s");
    let samples = lines_of(&reader.finish().0);
    assert!(samples.is_sorted_by_key(|sample| number(&sample["time"])));
    let touches: Vec<_> = samples
        .iter()
        .filter(|sample| sample["pid"] == pid && sample["stack"][0]["function"] == "touch")
        .collect();
    assert_eq!(touches.len(), 2000);
    let expected = serde_json::json!({"event": "page-faults", "tid": pid, "comm": "cpu0", "cpu": 0, "cgroup": cgroup.path, "period": 1, "addr": null});
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(touches[0][key], *value, "{key}"));
}

#[test]
fn a_full_table_folds_and_keeps_its_totals() {
    let Some(rig) = Rig::with_config("limits: {session_memory: 256 KiB, metric_cgroups: 2}") else {
        return;
    };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e minor-faults -c 1 -d"));
    let children = ["a", "b", "c"].map(|name| cgroup.child(name));
    for child in &children {
        Workload::run(child, "faults=1500");
        rig.run("show s");
    }
    let (accounting, report) =
        (rig.json("stop s")["accounting"].take(), rig.json("report s --by addr"));
    assert_eq!(total(&report, "/samples"), number(&accounting["counted"]["minor-faults"]));
    assert_eq!(sum_where(&report, "addr", "[other]", "/samples"), number(&accounting["folded"]));
    assert!(number(&accounting["folded"]) > 1000);
    let metrics = rig.get("/metrics").1;
    let series: Vec<u64> = metrics
        .lines()
        .filter(|line| line.starts_with("cgperf_samples_total"))
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .collect();
    assert_eq!((series.len(), series.iter().sum()), (3, number(&accounting["samples"])));
    rig.run("rm s");
    assert!(!rig.get("/metrics").1.contains("session=\"s\""));
}

#[test]
fn streamed_aggregates_add_up_to_the_report() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1"));
    let reader = rig.spawn("stream s --aggregates --json -I 20ms");
    let reader = std::thread::spawn(|| reader.finish());
    Workload::run(&cgroup, "faults=1000 compute=300 faults=2000");
    rig.run("stop s");
    let intervals = lines_of(&reader.join().unwrap().0);
    assert_eq!(
        intervals
            .iter()
            .map(|interval| sum_where(interval, "function", "touch", "/samples"))
            .sum::<u64>(),
        3000
    );
}

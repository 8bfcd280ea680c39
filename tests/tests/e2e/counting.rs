use std::process::Stdio;

use cgperf_tests::{
    Owned, Rig, Scratch, Workload, assert_mentions, assert_within, eventually, number, sum_where,
    tool, words,
};
use rustix::process::Signal;

use crate::{lines_of, total};

fn await_session(rig: &Rig) {
    eventually("the session to start", || rig.json("list")["sessions"].get(0).map(drop));
}

#[test]
fn each_cgroup_gets_its_own_counts_from_one_group_a_cpu() {
    let Some(rig) = Rig::start() else { return };
    let parent = Scratch::create();
    let children: Vec<_> = (0..50).map(|index| parent.child(&format!("c{index}"))).collect();
    let plan = rig.json(&format!("stat {parent} -e page-faults --dry-run"));
    assert_eq!(
        (&plan["attach"], number(&plan["cost"]["descriptors"])),
        (&"shared".into(), 4 * cgperf_kernel::online_cpus().len() as u64)
    );
    let workloads = [(0, 20_000), (1, 60_000)].map(|(child, faults)| {
        Workload::start(&children[child], &format!("pin=0 pause faults={faults}")).paused()
    });
    rig.run(&format!("start {parent} --name s --counting -e page-faults"));
    drop(workloads.map(Workload::resume).map(Workload::finish));
    rig.run("stop s");
    let (report, metrics) = (rig.json("report s"), rig.get("/metrics").1);
    for (child, faults) in [(&children[0], 20_000), (&children[1], 60_000)] {
        let counted = sum_where(&report, "cgroup", child.path.as_str(), "/values/page-faults");
        assert_within(0.5, counted, faults);
        assert_mentions(
            &metrics,
            &[&format!(
                "cgperf_events_total{{cgroup=\"{child}\",event=\"page-faults\",session=\"s\"}} {counted}\n"
            )],
        );
    }
}

#[test]
fn a_task_that_is_never_switched_out_counts_in_every_interval() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    for attach in ["cgroup", "shared"] {
        let workload = Workload::start(&cgroup, "pause compute=1500 pause").paused();
        let stat =
            rig.spawn(&format!("stat {cgroup} --json -e task-clock -I 300 --attach {attach}"));
        await_session(&rig);
        let _workload = workload.resume().paused();
        stat.signal(Signal::INT);
        let counts: Vec<_> =
            lines_of(&stat.finish().0).iter().map(|it| total(it, "/values/task-clock")).collect();
        // The workload goes by its own CPU clock, which leaves out what a hypervisor took.
        assert_within(5.0, counts.iter().sum(), 1_500_000_000);
        let runs: Vec<_> =
            counts.split(|count| *count == 0).filter(|run| !run.is_empty()).collect();
        assert!(matches!(runs[..], [run] if run.len() >= 4), "{attach}: {counts:?}");
        eventually("the session to go", || {
            crate::list(&rig.json("list")["sessions"]).is_empty().then_some(())
        });
    }
}

#[test]
fn stat_agrees_with_perf_stat() {
    for attach in ["cgroup", "shared"] {
        let (Some(rig), Some(mut perf)) = (Rig::start(), tool("perf")) else { return };
        let cgroup = Scratch::create();
        let workload = Workload::start(&cgroup, "pause faults=50000 compute=1000 pause").paused();
        let ours =
            rig.spawn(&format!("stat {cgroup} --json -e page-faults,task-clock --attach {attach}"));
        await_session(&rig);
        perf.args(words(&format!("stat -a -x , -o perf.csv -e page-faults,task-clock -G {0},{0} -- sh -c 'touch counting; read line'", &cgroup.path[1..])));
        let mut perf = Owned::spawn(perf.current_dir(rig.file("")).stdin(Stdio::piped()));
        eventually("perf to count", || rig.file("counting").exists().then_some(()));
        let _workload = workload.resume().paused();
        drop(perf.0.stdin.take());
        perf.finish();
        ours.signal(Signal::INT);
        let (ours, theirs) = (
            lines_of(&ours.finish().0).remove(0),
            std::fs::read_to_string(rig.file("perf.csv")).unwrap(),
        );
        // At each switch, one tool's clock starts a little before the other's.
        for (event, unit, percent) in [("page-faults", 1.0, 1.0), ("task-clock", 1e6, 3.0)] {
            let count: f64 = theirs
                .lines()
                .find(|line| line.contains(event))
                .unwrap()
                .split(',')
                .next()
                .unwrap()
                .parse()
                .unwrap();
            assert_within(percent, number(&ours["values"][event]), (count * unit) as u64);
        }
    }
}

#[test]
fn each_event_that_the_host_has_counts_beside_one_that_it_lacks() {
    let Some(rig) = Rig::start() else { return };
    let cgroup = Scratch::create();
    // No PMU has this one.
    let events = "-e page-faults,L1-icache-stores";
    let workload = Workload::start(&cgroup, "pause faults=5000").paused();
    rig.run(&format!("start {cgroup} --name s --counting {events}"));
    workload.resume().finish();
    let report = rig.json("report s");
    assert_within(1.0, total(&report, "/values/page-faults"), 5000);
    assert_eq!(report["accounting"]["not_supported"], serde_json::json!(["L1-icache-stores"]));
    assert!(report["rows"][0]["values"]["L1-icache-stores"].is_null());
    assert_mentions(
        &rig.run(&format!("stat {cgroup} {events} --duration 10ms")),
        &["not supported  ", "is not supported on this host"],
    );
    assert_mentions(
        &rig.refusal(&format!("stat {cgroup} -e L1-icache-stores")),
        &["`L1-icache-stores`"],
    );
}

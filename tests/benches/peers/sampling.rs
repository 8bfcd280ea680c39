//! What a sample costs the profiler.

use std::process::Stdio;
use std::time::Duration;

use cgperf_tests::{Owned, Rig, Scratch, Workload, eventually, number};

use crate::{Perf, compare, cpu_of_children, median, race};

const FAULTS: u64 = 2_000_000;

fn per_sample(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6 / FAULTS as f64
}

pub fn idle() {
    let rig = Rig::start().unwrap();
    std::thread::sleep(Duration::from_secs(1));
    let before = rig.cpu_time();
    std::thread::sleep(Duration::from_secs(5));
    println!(
        "idle: {:.1} MB resident, {:?} of CPU in 5 s",
        rig.resident_bytes() as f64 / 1e6,
        rig.cpu_time() - before
    );
}

/// A new daemon's CPU from before the start to after the report, and that of a stream's reader.
fn ours(options: &str, streams: bool) -> (f64, f64) {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    let workload = Workload::start(&cgroup, &format!("pause storm={FAULTS}")).paused();
    let before = rig.cpu_time();
    rig.run(&format!("start {cgroup} --name s -c 1 {options}"));
    let reader = streams.then(|| {
        Owned::spawn(rig.perfctl("stream s --json").stdout(Stdio::null()).stderr(Stdio::null()))
    });
    eventually("the stream", || {
        (!streams || rig.accounting("s")["streams"][0].is_object()).then_some(())
    });
    workload.resume().finish();
    let accounting = rig.json("stop s")["accounting"].take();
    let client = cpu_of_children(|| {
        reader.map_or_else(|| drop(rig.run("report s")), |reader| drop(reader.finish()))
    });
    let [samples, filtered, lost, dropped] =
        ["samples", "filtered", "lost", "stream_dropped"].map(|key| number(&accounting[key]));
    assert!(samples + filtered >= FAULTS && lost + dropped == 0, "{accounting}");
    assert!(filtered == 0 || (98..=99).contains(&(100 * filtered / FAULTS)), "{accounting}");
    (per_sample(rig.cpu_time() - before), per_sample(client))
}

pub fn storm() {
    let rig = Rig::start().unwrap();
    // Its rings are as large as ours.
    let theirs = |perf: &Perf, then| {
        let cgroup = Scratch::create();
        let workload = Workload::start(&cgroup, &format!("pause storm={FAULTS}")).paused();
        let record = perf.record(&rig, &cgroup, "-g -m 8M -e page-faults -c 1", || {
            drop(workload.resume().finish())
        });
        Some(per_sample(record + perf.cpu_for(&rig, then)?))
    };
    let mut with_client = Vec::new();
    race(
        "aggregates, against record + report",
        "µs a sample",
        || ours("-e page-faults", false).0,
        |perf| theirs(perf, "report --stdio"),
    );
    let stream = || {
        let (daemon, client) = ours("-e page-faults", true);
        with_client.push(daemon + client);
        daemon
    };
    race("a named stream, against record + script", "µs a sample", stream, |perf| {
        theirs(perf, "script")
    });
    println!(
        "the same stream with `perfctl --json`, µs a sample: {:.3}",
        median(|| with_client.pop().unwrap())
    );
}

pub fn filter() {
    // One page in 128 has all of these bits in its address.
    let rare: Vec<_> = (12..19).map(|bit| format!("addr & {:#x}", 1 << bit)).collect();
    let filtered = |place| {
        median(|| {
            ours(
                &format!("-e minor-faults --filter '{}' --filter-in {place}", rare.join(",")),
                false,
            )
            .0
        })
    };
    let in_kernel = filtered("kernel");
    compare(
        "kernel filter",
        "µs an event",
        in_kernel,
        ("the same fields, unfiltered", median(|| ours("-e minor-faults -d", false).0)),
    );
    compare(
        "kernel filter",
        "µs an event",
        in_kernel,
        ("the same filter in the daemon", filtered("daemon")),
    );
}

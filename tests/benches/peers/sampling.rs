//! What a sample costs the profiler.

use std::process::Stdio;
use std::time::Duration;

use cgperf_tests::{Owned, Rig, Scratch, Workload, eventually, number};

use crate::{compare, cpu_of_children, median, perf, quietly};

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

/// A new daemon's CPU, from before the start to after the report.
fn ours(options: &str, streams: bool) -> f64 {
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
    reader.map_or_else(|| drop(rig.run("report s")), |reader| drop(reader.finish()));
    let [samples, filtered, lost, dropped] =
        ["samples", "filtered", "lost", "stream_dropped"].map(|key| number(&accounting[key]));
    assert!(samples + filtered >= FAULTS && lost + dropped == 0, "{accounting}");
    assert!(filtered == 0 || (98..=99).contains(&(100 * filtered / FAULTS)), "{accounting}");
    per_sample(rig.cpu_time() - before)
}

/// perf's own CPU. The workload is not its child, and its rings are as large as ours.
fn perf_record(rig: &Rig) -> f64 {
    let cgroup = Scratch::create();
    let workload = Workload::start(&cgroup, &format!("pause storm={FAULTS}")).paused();
    let _ = std::fs::remove_file(rig.file("ready"));
    let line = format!(
        "record -q -o perf.data -a -g -m 8M -e page-faults -c 1 -G {} -- sh -c 'touch ready; cat'",
        &cgroup.path[1..]
    );
    let mut recorder = Owned::spawn(perf(rig, &line).stdin(Stdio::piped()));
    eventually("perf to record", || rig.file("ready").exists().then_some(()));
    workload.resume().finish();
    drop(recorder.0.stdin.take());
    per_sample(cpu_of_children(|| drop(recorder.finish())))
}

pub fn storm() {
    let rig = Rig::start().unwrap();
    let record = median(|| perf_record(&rig));
    let then =
        |line| record + median(|| per_sample(cpu_of_children(|| quietly(&mut perf(&rig, line)))));
    compare(
        "aggregates",
        "µs a sample",
        median(|| ours("-e page-faults", false)),
        ("perf record + report", then("report --stdio")),
    );
    compare(
        "named stream",
        "µs a sample",
        median(|| ours("-e page-faults", true)),
        ("perf record + script", then("script")),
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
        })
    };
    let in_kernel = filtered("kernel");
    compare(
        "kernel filter",
        "µs an event",
        in_kernel,
        ("the same fields, unfiltered", median(|| ours("-e minor-faults -d", false))),
    );
    compare(
        "kernel filter",
        "µs an event",
        in_kernel,
        ("the same filter in the daemon", filtered("daemon")),
    );
}

//! What a sample costs the profiler.

use std::process::Stdio;
use std::time::{Duration, Instant};

use cgperf_tests::{Owned, Rig, Scratch, Workload, eventually, number};

use crate::{Perf, compare, cpu_of_children, median, race, series};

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
    rig.run(&format!("start {cgroup} --name s -c 1 --call-graph fp {options}"));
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
    race(
        "aggregates, against record + report",
        "µs a sample",
        || ours("-e page-faults", false).0,
        |perf| theirs(perf, "report --stdio --no-children"),
    );
    race(
        "a named stream, against record + script",
        "µs a sample",
        || ours("-e page-faults", true).0,
        |perf| theirs(perf, "script"),
    );
    let with_client =
        || Some(ours("-e page-faults", true)).map_or(0.0, |(daemon, client)| daemon + client);
    race("the same with `perfctl --json`", "µs a sample", with_client, |perf| {
        theirs(perf, "script")
    });
}

/// Runs storms at once, and returns the seconds that they took.
fn storms(cgroup: &Scratch, count: usize) -> f64 {
    let (began, running): (_, Vec<_>) = (
        Instant::now(),
        (0..count).map(|_| Workload::start(cgroup, &format!("storm={FAULTS}"))).collect(),
    );
    running.into_iter().for_each(|workload| drop(workload.finish()));
    began.elapsed().as_secs_f64()
}

/// With the samples that were kept.
fn under_ours(count: usize) -> (f64, f64) {
    let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 --call-graph fp"));
    (storms(&cgroup, count), number(&rig.json("stop s")["accounting"]["samples"]) as f64)
}

fn under_perf(perf: &Perf, rig: &Rig, fields: &str, count: usize) -> (f64, f64) {
    let (cgroup, mut seconds) = (Scratch::create(), 0.0);
    let options = format!("-g -m 8M {fields} -e page-faults -c 1");
    perf.record(rig, &cgroup, &options, || seconds = storms(&cgroup, count));
    (seconds, perf.samples_in(rig))
}

/// Every CPU faults as fast as it can.
pub fn highest_rate() {
    let (rig, cpus) = (Rig::start().unwrap(), std::thread::available_parallelism().unwrap().get());
    let per_million = |who: &str, (seconds, kept): (f64, f64)| {
        let lost = (FAULTS * cpus as u64).saturating_sub(kept as u64);
        (lost > 0).then(|| println!("  {who} lost {lost} samples in a run"));
        seconds * 1e6 / kept
    };
    race(
        "the highest rate, against record alone",
        "s for a million kept samples",
        || per_million("cgperf", under_ours(cpus)),
        |perf| Some(per_million(&perf.name(), under_perf(perf, &rig, "", cpus))),
    );
}

pub fn slowdown() {
    let (rig, alone) = (Rig::start().unwrap(), median(|| storms(&Scratch::create(), 1)));
    for (what, fields) in [("the same", "--all-cgroups -k monotonic"), ("its default", "")] {
        race(
            &format!(
                "the workload's time with every fault sampled, against perf with {what} fields"
            ),
            "times unprofiled",
            || under_ours(1).0 / alone,
            |perf| Some(under_perf(perf, &rig, fields, 1).0 / alone),
        );
    }
}

/// What an event costs the workload when the kernel's filter rejects it.
pub fn rejected() {
    let alone = median(|| storms(&Scratch::create(), 1));
    series("a rejected event, µs for the workload, by call graph", &["none", "fp"], |graph| {
        let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
        let filter = "--filter 'addr == 1' --filter-in kernel";
        rig.run(&format!(
            "start {cgroup} --name s -e page-faults -c 1 {filter} --call-graph {graph}"
        ));
        (storms(&cgroup, 1) - alone) * 1e6 / FAULTS as f64
    });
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

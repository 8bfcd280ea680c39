//! What a sample costs the profiler.

use std::process::Stdio;
use std::time::{Duration, Instant};

use cgperf_tests::{Owned, Rig, Scratch, Workload, eventually, number};

use crate::{Perf, compare, cpu_of_children, median, race, summarize};

const FAULTS: u64 = 2_000_000;
/// Its samples still fill a ring several times.
const SHORT_STORM: u64 = 250_000;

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

fn under_perf(perf: &Perf, rig: &Rig, count: usize) -> (f64, f64) {
    let (cgroup, mut seconds) = (Scratch::create(), 0.0);
    perf.record(rig, &cgroup, "-g -m 8M -e page-faults -c 1", || seconds = storms(&cgroup, count));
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
        |perf| Some(per_million(&perf.name(), under_perf(perf, &rig, cpus))),
    );
}

/// Its name, and what runs a short storm in a cgroup and returns the seconds.
type Case<'a> = (&'a str, &'a dyn Fn(&Scratch) -> f64);

/// The machine's speed drifts within seconds by more than what is measured here. So the cases take many
/// short turns, and each is set against the first case of its own turn.
fn in_short_turns(what: &str, cases: &[Case<'_>]) {
    const TURNS: usize = 15;
    let turn = |_| cases.iter().map(|(_, seconds)| seconds(&Scratch::create())).collect();
    let turns: Vec<Vec<f64>> = (0..TURNS).map(turn).collect();
    println!("{what}, µs a fault:");
    for (index, (name, _)) in cases.iter().enumerate() {
        let times = turns.iter().map(|turn| turn[index] * 1e6 / SHORT_STORM as f64);
        let ratios = turns.iter().map(|turn| turn[index] / turn[0]);
        println!(
            "  {name}: {}; ratio {}",
            summarize(times.collect()).1,
            summarize(ratios.collect()).1
        );
    }
}

fn short_storm(cgroup: &Scratch) -> f64 {
    let began = Instant::now();
    Workload::run(cgroup, &format!("storm={SHORT_STORM}"));
    began.elapsed().as_secs_f64()
}

fn short_storm_under(rig: &Rig, options: &str, cgroup: &Scratch) -> f64 {
    rig.run(&format!("start {cgroup} --name s -e page-faults -c 1 {options}"));
    let seconds = short_storm(cgroup);
    rig.run("stop s");
    rig.run("rm s");
    seconds
}

pub fn slowdown() {
    let (rig, perf) = (Rig::start().unwrap(), &Perf::all()[0]);
    let under_perf = |cgroup: &Scratch| {
        let (options, mut seconds) =
            ("-g -m 8M --all-cgroups -k monotonic -e page-faults -c 1", 0.0);
        perf.record(&rig, cgroup, options, || seconds = short_storm(cgroup));
        seconds
    };
    in_short_turns(
        "the workload's time with every fault sampled",
        &[
            ("perf, with the same fields", &under_perf),
            ("cgperf", &|cgroup| short_storm_under(&rig, "--call-graph fp", cgroup)),
            ("perf again, which shows the noise", &under_perf),
            ("unprofiled", &short_storm),
        ],
    );
}

/// What an event costs the workload when the kernel's filter rejects it.
pub fn rejected() {
    let rig = Rig::start().unwrap();
    let filtered = |graph: &str, cgroup: &Scratch| {
        let options = format!("--filter 'addr == 1' --filter-in kernel --call-graph {graph}");
        short_storm_under(&rig, &options, cgroup)
    };
    in_short_turns(
        "the workload's time with every fault rejected in the kernel",
        &[
            ("unprofiled", &short_storm),
            ("no stack", &|cgroup| filtered("none", cgroup)),
            ("frame pointers", &|cgroup| filtered("fp", cgroup)),
            ("auto", &|cgroup| filtered("auto", cgroup)),
        ],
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

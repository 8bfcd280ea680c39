//! Whether cost follows the work, and how far it is from the least possible.

use std::process::Stdio;
use std::time::Duration;

use cgperf_kernel::event::resolve;
use cgperf_kernel::{Host, PerfEvent, Ring, Scope};
use cgperf_record::{Attr, AttrFlags, CpuId, Rate, SampleFields as F, Tid};
use cgperf_tests::large_host::{LargeHost, Times};
use cgperf_tests::{Owned, Rig, Scratch, Workload, eventually, number};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{ClockId, clock_gettime};

use crate::series;

const FAULTS: u64 = 2_048_000;

fn own_cpu() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// They wait at a pause, each pinned to a CPU.
fn storms(cgroup: &Scratch, count: u64) -> (Vec<Workload>, Vec<(Tid, CpuId)>) {
    let cpus = std::thread::available_parallelism().unwrap().get() as u64;
    let start = |index| {
        let workload = Workload::start(
            cgroup,
            &format!("pin={} pause storm={} pause", index % cpus, FAULTS / count),
        )
        .paused();
        let place = (Tid(workload.pid()), CpuId((index % cpus) as u32));
        (workload, place)
    };
    (0..count).map(start).unzip()
}

fn run_all(workloads: Vec<Workload>) -> Vec<Workload> {
    workloads
        .into_iter()
        .map(Workload::resume)
        .collect::<Vec<_>>()
        .into_iter()
        .map(Workload::paused)
        .collect()
}

/// A reader that steps over each record and advances the tail.
pub fn floor() {
    let event = resolve("page-faults", &Host::default())
        .unwrap()
        .remove(0)
        .members
        .remove(0)
        .placements
        .remove(0)
        .attr;
    let fields = F::IP | F::TID | F::TIME | F::CPU | F::CALLCHAIN;
    let attr = Attr {
        fields,
        rate: Rate::Period(1),
        flags: AttrFlags::WATERMARK,
        wakeup_watermark: 2 << 20,
        ..event
    };
    series("the floor, µs a sample", &["one ring"], |_| {
        let cgroup = Scratch::create();
        let (workloads, places) = storms(&cgroup, 1);
        let mut ring = Ring::map(
            PerfEvent::open(&attr, Scope::Thread(places[0].0), places[0].1, None).unwrap(),
            8 << 20,
        )
        .unwrap();
        let (before, work, mut records) =
            (own_cpu(), std::thread::spawn(|| run_all(workloads)), 0_u32);
        while !work.is_finished() || !ring.is_empty() {
            poll(
                &mut [PollFd::new(&ring, PollFlags::IN)],
                Some(&Timespec { tv_sec: 0, tv_nsec: 100_000_000 }),
            )
            .unwrap();
            ring.drain(ring.head(), |_| records += 1).unwrap();
        }
        (own_cpu() - before).as_secs_f64() * 1e6 / f64::from(records)
    });
}

pub fn rings() {
    for (in_order, what) in [(false, "summed"), (true, "merged in time order")] {
        series(
            &format!("the same samples {what}, by rings, µs a sample"),
            &[2, 16, 256],
            |&count| {
                let (cgroup, mut spent, mut ended) =
                    (Scratch::create(), Duration::ZERO, Vec::new());
                let (workloads, places) = storms(&cgroup, count);
                let kept = crate::many_rings::sample_faults(&places, in_order, || {
                    let before = own_cpu();
                    ended = run_all(workloads);
                    std::thread::sleep(Duration::from_millis(300));
                    spent = own_cpu() - before;
                });
                spent.as_secs_f64() * 1e6 / kept as f64
            },
        );
    }
}

/// Each stage's time for one second of a host with 256 busy CPUs at 999 Hz, once its code is known.
pub fn large_host() {
    const WINDOW_SECONDS: u32 = 10;
    println!("256 CPUs at 999 Hz, ms of CPU in a second:");
    for threads in [1, 16] {
        let (mut host, mut times) = (LargeHost::new(256, 200, threads), Times::default());
        (0..10).for_each(|_| host.round(100, &mut Times::default()));
        // As a session with history does at the end of each window.
        host.sums.forget_rows();
        (0..10 * WINDOW_SECONDS).for_each(|_| host.round(100, &mut times));
        let Times { collectors, helpers, worker } = times;
        let ms = |time: Duration| (time / WINDOW_SECONDS).as_millis();
        println!(
            "  {threads} threads: collectors {} (the busiest {}); helpers {} (the busiest {}); worker {}",
            ms(collectors.all),
            ms(collectors.longest),
            ms(helpers.all),
            ms(helpers.longest),
            ms(worker)
        );
    }
}

/// The daemon's µs for each sample that each consumer gets, once it has its symbols.
fn cost(cgroups: usize, sessions: usize, subscribers: usize) -> f64 {
    let (rig, top, faults) = (
        Rig::with_config("limits: {streams_per_session: 64}").unwrap(),
        Scratch::create(),
        400_000 / subscribers.max(1).isqrt(),
    );
    let children: Vec<_> = (0..cgroups).map(|index| top.child(&index.to_string())).collect();
    (0..sessions).for_each(|index| {
        drop(rig.run(&format!(
            "start {top} --name s{index} -e page-faults -c 1 --attach shared --call-graph fp"
        )))
    });
    let read = |_| {
        Owned::spawn(rig.perfctl("stream s0 --json").stdout(Stdio::null()).stderr(Stdio::null()))
    };
    let _readers: Vec<_> = (0..subscribers).map(read).collect();
    eventually("the streams", || {
        (rig.accounting("s0")["streams"].as_array()?.len() == subscribers).then_some(())
    });
    Workload::run(&top, "storm=4096");
    let (kept_before, before) = (number(&rig.accounting("s0")["samples"]), rig.cpu_time());
    // As many processes whatever the cgroups.
    children
        .iter()
        .cycle()
        .take(1000)
        .for_each(|child| drop(Workload::run(child, &format!("faults={}", faults / 1000))));
    let kept = number(&rig.accounting("s0")["samples"]) - kept_before;
    (rig.cpu_time() - before).as_secs_f64() * 1e6
        / (kept as usize * sessions.max(subscribers)) as f64
}

pub fn growth() {
    series("by cgroups, µs a sample", &[10, 1000], |&count| cost(count, 1, 0));
    series("by sessions, µs a sample and session", &[1, 100], |&count| cost(10, count, 0));
    series("by subscribers, µs a sample and subscriber", &[1, 50], |&count| cost(10, 1, count));
}

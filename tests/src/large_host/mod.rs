//! The real pipeline, fed with the made-up samples of a host that has more CPUs than this one.

mod programs;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cgperf_kernel::thread_cpu_time;
use cgperf_pipeline::gather::{RingState, Router, SessionInput};
use cgperf_pipeline::{
    Aggregator, EventLayout, Job, NamedSample, Resolver, Schema, Sink, SumLimits, Sums, Threads,
};
use cgperf_process::Processes;
use cgperf_record::companion::at;
use cgperf_record::{
    Address, Attr, CallChain, FileOffset, Mapping, Pid, Rate, RawRecord, Record, SampleFields as F,
    Tid, Timestamp,
};

use programs::{CODE, CallPath, PROGRAM, Programs};

const CPUS_PER_COLLECTOR: u32 = 16;
const PERIOD_NS: u64 = 1_000_000_000 / 999;

/// The CPU time of work that is spread over threads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spread {
    pub all: Duration,
    /// What it would last with a CPU for each thread.
    pub longest: Duration,
}

impl Spread {
    fn add(&mut self, at_once: &[Duration]) {
        self.all += at_once.iter().sum::<Duration>();
        self.longest += at_once.iter().max().copied().unwrap_or_default();
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub collectors: Spread,
    pub helpers: Spread,
    pub worker: Duration,
}

#[derive(Clone)]
struct TimedThreads {
    count: usize,
    spent: Arc<Mutex<Spread>>,
}

impl Threads for TimedThreads {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, jobs: Vec<Job<'_>>) {
        let times: Vec<_> = std::thread::scope(|scope| {
            let timed = |job: Job<'_>| {
                job();
                thread_cpu_time()
            };
            let threads: Vec<_> =
                jobs.into_iter().map(|job| scope.spawn(move || timed(job))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        self.spent.lock().unwrap().add(&times);
    }
}

struct NoSink;

impl Sink for NoSink {
    fn is_open(&self) -> bool {
        false
    }

    fn sample(&mut self, _: &NamedSample<'_>, _: &mut Resolver) {}

    fn missed(&mut self, _: u64) {}
}

/// A sample in user code, as perf_event_open(2) lays it out.
fn write_record(words: &[u64], rest: &[u8], ring: &mut Vec<u8>) {
    let size = (8 + size_of_val(words) + rest.len()).next_multiple_of(8);
    let (header, end) = (9 | 2 << 32 | (size as u64) << 48, ring.len() + size);
    ring.extend([header].iter().chain(words).flat_map(|word| word.to_le_bytes()));
    ring.extend_from_slice(rest);
    ring.resize(end, 0);
}

fn write_sample(pid: Pid, path: &CallPath, time: u64, ring: &mut Vec<u8>) {
    let mut companion = path.companion(Tid::leader_of(pid));
    let size = companion.len() as u32;
    companion[at::IS_FIRST as usize] = 1;
    companion[at::SIZE as usize..][..4].copy_from_slice(&size.to_le_bytes());
    // With its length before it, a payload fills whole words.
    write_record(&[0, time], &[&(size + 4).to_le_bytes()[..], &companion].concat(), ring);
    let (instruction, task) = (path.instruction(), u64::from(pid.0) << 32 | u64::from(pid.0));
    write_record(&[instruction, task, time, 2, CallChain::USER_MARKER, instruction], &[], ring);
}

pub struct LargeHost {
    pub sums: Sums,
    /// If it is set, it gets the samples of each stack, whose names are joined by `;`.
    pub truth: Option<BTreeMap<String, u64>>,
    processes: u32,
    input: Arc<SessionInput>,
    collectors: Vec<Router>,
    aggregator: Aggregator,
    helpers: Arc<Mutex<Spread>>,
    random: fastrand::Rng,
    now: u64,
}

impl LargeHost {
    /// `threads` help the session's worker.
    pub fn new(cpus: u32, processes: u32, threads: usize) -> Self {
        let fields = F::IP | F::TID | F::TIME | F::CALLCHAIN;
        let attr = Attr { fields, rate: Rate::Period(PERIOD_NS), ..Attr::default() };
        let mut schema =
            Schema { architecture: "x86_64".into(), symbols_only: true, ..Schema::default() };
        let event = Some(schema.add_event("cycles", "", &attr, None));
        schema.layouts.push(EventLayout {
            attr,
            event,
            has_companions: true,
            ..Default::default()
        });
        let (schema, table) = (Arc::new(schema), Processes::default());
        for pid in (1..=processes).map(Pid) {
            let mapping = Mapping {
                pid,
                tid: Tid::leader_of(pid),
                start: Address(CODE),
                length: CODE,
                offset: FileOffset(0),
                executable: true,
                inode: None,
                build_id: None,
                path: PROGRAM.as_bytes(),
            };
            table.table().apply(&Record::Mapping(mapping), Timestamp(1));
        }
        let input = Arc::new(SessionInput::all(256 << 20));
        let collector = |_| {
            let mut router = Router::new(schema.clone(), table.clone());
            router.join(input.clone());
            router
        };
        let threads = TimedThreads { count: threads, spent: Arc::default() };
        let resolver =
            Resolver::new(Arc::new(Programs::new(threads.clone())), table.clone(), &schema);
        Self {
            sums: Sums::new(&schema, None, SumLimits { bytes: 1 << 30, cgroups: 200 }),
            truth: None,
            processes,
            collectors: (0..cpus / CPUS_PER_COLLECTOR).map(collector).collect(),
            input,
            helpers: threads.spent.clone(),
            aggregator: Aggregator::new(resolver, Box::new(threads)),
            random: fastrand::Rng::with_seed(1),
            now: PERIOD_NS,
        }
    }

    /// What one collector's CPUs write in so many ticks.
    fn records(&mut self, ticks: u64) -> Vec<u8> {
        let mut ring = Vec::new();
        for _cpu in 0..CPUS_PER_COLLECTOR {
            for tick in 0..ticks {
                let pid = Pid(self.random.u32(1..=self.processes));
                let path = CallPath::random(pid, &mut self.random);
                write_sample(pid, &path, self.now + tick * PERIOD_NS, &mut ring);
                if let Some(truth) = &mut self.truth {
                    *truth.entry(path.names().join(";")).or_default() += 1;
                }
            }
        }
        ring
    }

    /// Each CPU takes so many samples at 999 Hz, and the worker does a round.
    pub fn round(&mut self, ticks: u64, times: &mut Times) {
        let (mut batches, mut collecting) = (Vec::new(), Vec::new());
        for index in 0..self.collectors.len() {
            let (records, began) = (self.records(ticks), thread_cpu_time());
            let (router, mut state) = (&mut self.collectors[index], RingState::default());
            let mut rest = &records[..];
            router.begin_drain();
            while let Ok((companion, after)) = RawRecord::split(rest) {
                let sample;
                (sample, rest) = RawRecord::split(after).unwrap();
                router.output_record(companion, &mut state);
                router.record(sample, Some(0), &mut state);
            }
            router.end_drain();
            batches.push(router.take(&self.input, self.aggregator.spare_batch()));
            collecting.push(thread_cpu_time() - began);
        }
        times.collectors.add(&collecting);

        self.now += ticks * PERIOD_NS;
        let began = thread_cpu_time();
        self.aggregator.begin_round(batches, Timestamp(self.now), &mut self.sums, &mut NoSink);
        self.aggregator.advance(Timestamp::MAX, Timestamp::MAX, &mut self.sums, &mut NoSink);
        self.aggregator.end_round(&mut self.sums, &mut NoSink);
        times.worker += thread_cpu_time() - began;
        let helpers = std::mem::take(&mut *self.helpers.lock().unwrap());
        times.helpers.all += helpers.all;
        times.helpers.longest += helpers.longest;
    }
}

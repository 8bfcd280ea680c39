//! The pipeline with as many rings and collectors as a large host has, on any host.
//!
//! Each of some threads gets a ring of its own, which stands for a CPU's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cgperf_kernel::{Host, PerfEvent, Ring, Scope, now};
use cgperf_pipeline::gather::{RingState, Router, SessionInput};
use cgperf_pipeline::{
    Aggregator, CodeLookup, NamedSample, OneThread, Resolver, Sink, SumLimits, Sums,
};
use cgperf_process::{AddressSpace, Processes, Region};
use cgperf_proto::SessionSpec;
use cgperf_record::{Address, Attr, AttrFlags, CodeAddress, CpuId, Tid, Timestamp};
use cgperf_symbols::{Answer, CodeName, FileKey, Step};
use cgperfd::config::Limits;
use cgperfd::plan::{Plan, PlanContext, Target, plan};
use rustix::event::{Timespec, epoll};

const RING_BYTES: usize = 1 << 20;
const RINGS_PER_COLLECTOR: usize = 16;

/// Stands for a stream, if it is open.
struct Reader(bool);

impl Sink for Reader {
    fn is_open(&self) -> bool {
        self.0
    }

    fn sample(&mut self, _: &NamedSample<'_>, _: &mut Resolver) {}

    fn missed(&mut self, _: u64) {}
}

/// A frame is named once, so names play no part in what a sample costs.
struct NoNames;

impl CodeLookup for NoNames {
    fn file_key(&self, _: &Arc<AddressSpace>, _: &Region) -> Option<FileKey> {
        None
    }

    fn is_elf(&self, _: &Arc<AddressSpace>, _: &Region) -> Answer<bool> {
        Answer::whole(false)
    }

    fn name(&self, _: &Arc<AddressSpace>, _: &Region, _: Address, _: bool) -> Answer<CodeName> {
        Answer::whole(CodeName::default())
    }

    fn step(&self, _: &Arc<AddressSpace>, _: &Region, _: CodeAddress) -> Answer<Step> {
        unreachable!("no stack is copied")
    }

    fn kernel_name(&self, _: Address) -> Answer<CodeName> {
        Answer::whole(CodeName::default())
    }
}

struct Collector {
    rings: Vec<(Ring, RingState)>,
    router: Router,
}

impl Collector {
    fn drain(&mut self) {
        self.router.begin_drain();
        for (ring, ring_state) in &mut self.rings {
            ring.drain(ring.head(), |raw| self.router.record(raw, Some(0), ring_state)).unwrap();
        }
        self.router.end_drain();
    }
}

fn collect(collector: &Mutex<Collector>, is_over: &AtomicBool) {
    let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    for (ring, _) in &collector.lock().unwrap().rings {
        epoll::add(&wakeups, ring, epoll::EventData::new_u64(0), epoll::EventFlags::IN).unwrap();
    }
    let mut ready = Vec::<epoll::Event>::with_capacity(RINGS_PER_COLLECTOR);
    while !is_over.load(Ordering::Relaxed) {
        ready.clear();
        let longest = Timespec { tv_sec: 1, tv_nsec: 0 };
        let _ = epoll::wait(&wakeups, rustix::buffer::spare_capacity(&mut ready), Some(&longest));
        collector.lock().unwrap().drain();
    }
}

fn plan_every_fault() -> Plan {
    let spec = SessionSpec {
        events: vec!["page-faults".into()],
        period: Some(1),
        call_graph: cgperf_proto::CallGraph::Fp.into(),
        ..SessionSpec::default()
    };
    let (host, limits) = (Host::probe(Default::default()), Limits::default());
    plan(&spec, &PlanContext::new(&host, &limits, Target::whole_host())).unwrap()
}

/// Samples every fault of threads that stay on their CPUs, while `work` runs. Returns how many were kept.
pub fn sample_faults(threads: &[(Tid, CpuId)], in_order: bool, work: impl FnOnce() + Send) -> u64 {
    let plan = plan_every_fault();
    let planned = &plan.event_set.groups[0].members[0].attr;
    let attr = Attr {
        flags: (planned.flags | AttrFlags::WATERMARK) - AttrFlags::DISABLED,
        wakeup_watermark: RING_BYTES as u32 / 4,
        ..planned.clone()
    };
    let (schema, processes) = (Arc::new(plan.schema), Processes::default());
    let input = Arc::new(SessionInput {
        wants_each_sample: in_order.into(),
        ..SessionInput::all(256 << 20)
    });
    let mut collectors = Vec::new();
    for threads in threads.chunks(RINGS_PER_COLLECTOR) {
        let mut router = Router::new(schema.clone(), processes.clone());
        router.join(input.clone());
        let mut rings = Vec::new();
        for &(tid, cpu) in threads {
            let event = PerfEvent::open(&attr, Scope::Thread(tid), cpu, None).unwrap();
            rings.push((Ring::map(event, RING_BYTES).unwrap(), RingState::default()));
        }
        collectors.push(Mutex::new(Collector { rings, router }));
    }

    let mut aggregator =
        Aggregator::new(Resolver::new(Arc::new(NoNames), processes, &schema), Box::new(OneThread));
    let mut sums = Sums::new(&schema, None, SumLimits { bytes: 64 << 20, cgroups: 200 });
    let mut round = |horizon| {
        let mut batches = Vec::new();
        for collector in &collectors {
            let mut collector = collector.lock().unwrap();
            collector.drain();
            batches.push(collector.router.take(&input, aggregator.spare_batch()));
        }
        let reader = &mut Reader(in_order);
        aggregator.begin_round(batches, horizon, &mut sums, reader);
        aggregator.advance(Timestamp::MAX, horizon, &mut sums, reader);
        aggregator.end_round(&mut sums, reader);
    };
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for collector in &collectors {
            scope.spawn(|| collect(collector, &is_over));
        }
        let work = scope.spawn(work);
        while !work.is_finished() {
            std::thread::sleep(Duration::from_millis(100));
            round(now());
        }
        is_over.store(true, Ordering::Relaxed);
    });
    round(Timestamp::MAX);
    sums.samples()
}

//! For benchmarks: the pipeline with as many rings and collectors as a large host has, on any host.
//!
//! Each of some threads gets a ring of its own, which the pipeline takes for a CPU's.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use cgperf_kernel::cgroup::Hierarchy;
use cgperf_kernel::{Host, PerfEvent, Ring, Scope, now};
use cgperf_proto::SessionSpec;
use cgperf_record::{Attr, AttrFlags, CpuId, Tid, Timestamp};

use crate::collect::{Claim, Collectors, CpuRing, SessionInput};
use crate::config::Config;
use crate::digest::{Aggregator, Intake, NamedSample, Resolver, Sink};
use crate::plan::{Load, PlanContext, Target, plan};
use crate::tracker::Tracker;

const RING_BYTES: usize = 1 << 20;

/// Stands for a stream.
struct Reader(bool);

impl Sink for Reader {
    fn is_open(&self) -> bool {
        self.0
    }

    fn sample(&mut self, _: &NamedSample<'_>, _: &mut Resolver) {}

    fn missed(&mut self, _: u64) {}
}

/// Samples every fault of threads that stay on their CPUs, while `work` runs. Returns how many were kept.
pub fn sample_faults(
    threads: &[(Tid, CpuId)],
    in_order: bool,
    work: impl FnOnce() + Send,
) -> Result<u64, Box<dyn Error>> {
    let (host, config) = (Host::probe(Default::default()), Config::default());
    let target = Target::whole_host();
    let spec = SessionSpec {
        events: vec!["page-faults".into()],
        period: Some(1),
        ..SessionSpec::default()
    };
    let plan = plan(
        &spec,
        &PlanContext {
            host: &host,
            limits: &config.limits,
            target,
            load: Load::default(),
            declared: false,
            bpf_obstacle: None,
        },
    )?;
    let (schema, attr) = (Arc::new(plan.schema), &plan.event_set.groups[0].members[0].attr);
    let attr = Attr {
        flags: (attr.flags | AttrFlags::WATERMARK) - AttrFlags::DISABLED,
        wakeup_watermark: RING_BYTES as u32 / 4,
        ..attr.clone()
    };

    let collectors = Arc::new(Collectors::start(threads.len())?);
    let tracker = Tracker::start(&host, &Hierarchy::find()?, &config, &collectors)?;
    let ring = |(&(tid, cpu), number)| {
        Ok(CpuRing::Sampled(
            CpuId(number),
            Ring::map(PerfEvent::open(&attr, Scope::Thread(tid), cpu, None)?, RING_BYTES)?,
        ))
    };
    let readers = collectors.drain(
        threads.iter().zip(0..).map(ring).collect::<std::io::Result<_>>()?,
        &schema,
        &tracker,
    )?;
    let input = Arc::new(SessionInput {
        claim: Claim::All,
        membership: None,
        task: None,
        filter: None,
        wants_points: in_order.into(),
        wants_credentials: false.into(),
        room: 256 << 20,
        wake: Box::new(|| ()),
    });
    readers.iter().for_each(|reader| reader.lock().router.join(input.clone()));

    let mut intake = Intake::new(Resolver::new(
        tracker.symbolizer.clone(),
        Some(tracker.clone()),
        tracker.world.clone(),
        &schema,
    ));
    let mut aggregator = Aggregator::new(&schema, None, &config.limits);
    let mut round = |horizon| {
        let take = |reader: &Arc<parking_lot::Mutex<crate::collect::RingReader>>| {
            let reader = &mut *reader.lock();
            reader.drain();
            reader.router.take(&input, intake.spare.pop().unwrap_or_default())
        };
        let batches = readers.iter().map(take).collect();
        intake.absorb(batches, horizon, &mut aggregator, &mut Reader(in_order));
    };
    std::thread::scope(|scope| {
        let work = scope.spawn(work);
        while !work.is_finished() {
            std::thread::sleep(Duration::from_millis(100));
            round(now());
        }
    });
    round(Timestamp::MAX);
    Ok(aggregator.samples())
}

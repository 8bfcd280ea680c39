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

use crate::collect::{Claim, Collectors, CpuRing, Inlet};
use crate::config::Config;
use crate::digest::{Digest, Intake, NamedSample, Namer, Outlet};
use crate::plan::{Circumstances, Load, Target, plan};
use crate::tracker::Tracker;

const RING_BYTES: usize = 1 << 20;

/// Stands for a stream.
struct Reader(bool);

impl Outlet for Reader {
    fn is_open(&self) -> bool {
        self.0
    }

    fn sample(&mut self, _: &NamedSample<'_>, _: &mut Namer) {}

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
        &Circumstances {
            host: &host,
            limits: &config.limits,
            target,
            load: Load::default(),
            declared: false,
            bpf_obstacle: None,
        },
    )?;
    let (shape, attr) = (Arc::new(plan.shape), &plan.layout.groups[0].members[0].attr);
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
    let lanes = collectors.drain(
        threads.iter().zip(0..).map(ring).collect::<std::io::Result<_>>()?,
        &shape,
        &tracker,
    )?;
    let inlet = Arc::new(Inlet {
        claim: Claim::All,
        membership: None,
        task: None,
        filter: None,
        wants_points: in_order.into(),
        wants_credentials: false.into(),
        room: 256 << 20,
        wake: Box::new(|| ()),
    });
    lanes.iter().for_each(|lane| lane.lock().router.join(inlet.clone()));

    let mut intake = Intake::new(Namer::new(
        tracker.symbolizer.clone(),
        Some(tracker.clone()),
        tracker.world.clone(),
        &shape,
    ));
    let mut digest = Digest::new(&shape, None, &config.limits);
    let mut round = |horizon| {
        let take = |lane: &Arc<parking_lot::Mutex<crate::collect::Lane>>| {
            let lane = &mut *lane.lock();
            lane.drain();
            lane.router.take(&inlet, intake.spare.pop().unwrap_or_default())
        };
        let batches = lanes.iter().map(take).collect();
        intake.absorb(batches, horizon, &mut digest, &mut Reader(in_order));
    };
    std::thread::scope(|scope| {
        let work = scope.spawn(work);
        while !work.is_finished() {
            std::thread::sleep(Duration::from_millis(100));
            round(now());
        }
    });
    round(Timestamp::MAX);
    Ok(digest.samples())
}

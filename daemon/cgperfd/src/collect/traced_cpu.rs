//! One CPU's live SPE stream.
//!
//! Beside SPE, a context-switch event and a timer write to its ring of records, and each of their
//! samples says who has had the CPU until then. All three are on perf's default clock, since that
//! is the only one that SPE's ticks convert to exactly.

use cgperf_kernel::{AuxRing, Head, cpu_model};
use cgperf_record::{
    Attr, AuxFlags, CpuId, Pid, RawRecord, Record, RecordKind, Sample, Tid, Timestamp,
};

use cgperf_pipeline::gather::{RingState, Router, Runner, Trace};
use cgperf_profile::{Counter, Counters};

pub struct TracedCpu {
    pub cpu: CpuId,
    pub ring: AuxRing,
    attr: Attr,
    trace: Trace,
    heads: Option<(u64, Head)>,
    last_exit: Option<(Pid, Tid)>,
}

impl TracedCpu {
    /// `attr` is that of the SPE event, whose records are laid out as the other two's.
    pub fn new(cpu: CpuId, ring: AuxRing, attr: &Attr) -> Self {
        Self {
            cpu,
            ring,
            attr: attr.clone(),
            trace: Trace::new(Some(cpu), cpu_model(cpu)),
            heads: None,
            last_exit: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ring.is_empty() && self.ring.records.is_empty()
    }

    /// Sets how far the next drain goes. What tells of a stretch of bytes is published before them.
    pub fn mark(&mut self) {
        self.heads = Some((self.ring.head(), self.ring.records.head()));
    }

    pub fn drain(&mut self, router: &mut Router) {
        let Some((aux_head, head)) = self.heads.take() else { return };
        let mut counters = Counters::default();
        let mut has_stopped = false;
        let mut note = |raw: RawRecord<'_>| {
            if raw.kind == RecordKind::SAMPLE {
                let sample = Sample::parse(raw, &self.attr).ok()?;
                let task = sample.task.filter(|task| task.1 != Tid::RELEASED).or(self.last_exit);
                self.trace.ran_until(
                    sample.time?,
                    Runner { task: task.or(sample.task)?, cgroup: sample.cgroup? },
                );
                return Some(());
            }
            match Record::parse(raw, &self.attr).ok()? {
                (Record::Aux { end, flags }, _) => {
                    has_stopped |= flags.contains(AuxFlags::TRUNCATED);
                    self.trace.written(end, flags);
                }
                (Record::Exit(task), _) => self.last_exit = Some((task.pid, task.tid)),
                (Record::Lost { .. }, trailer) => {
                    self.last_exit = None;
                    self.trace.ran_until(trailer.time?, Runner::UNKNOWN);
                }
                _ => {}
            }
            Some(())
        };
        let framed = self
            .ring
            .records
            .drain(head, |raw| counters.add(Counter::Malformed, note(raw).is_none().into()));
        counters.add(Counter::Malformed, framed.is_err().into());

        let clock = self.ring.clock();
        let (ours, monotonic) = clock.as_ref().map(AuxRing::both_clocks).unwrap_or_default();
        self.trace.present = clock.map(|_| ours);
        let mut release = |trace: &mut Trace| {
            counters += trace.release(
                None,
                |_| None,
                |record, mut origin| {
                    origin.time =
                        Timestamp(origin.time.0.wrapping_sub(ours.0).wrapping_add(monotonic.0));
                    if let Ok((raw, _)) = RawRecord::split(&record.as_sample(&origin)) {
                        router.record(raw, Some(0), &mut RingState::default());
                    }
                },
            );
        };
        self.ring.drain(aux_head, |start, bytes| {
            const STEP: usize = 16 << 10;
            for (part, position) in bytes.chunks(STEP).zip((start..).step_by(STEP)) {
                self.trace.decode(position, part, clock.as_ref());
                release(&mut self.trace);
            }
        });
        release(&mut self.trace);
        router.count_all(counters);
        if has_stopped {
            // If this fails, so will the next flush, and the CPU has gone offline.
            let _ = self.ring.restart();
        }
    }
}

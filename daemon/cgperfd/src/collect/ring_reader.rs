//! The rings of one source that one collector thread drains.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_kernel::{Head, PerfEvent, Ring};
use cgperf_programs::Tallies;
use cgperf_record::{CpuId, EventId};
use hashbrown::{HashMap, HashSet};

use super::TracedCpu;
use crate::tracker::{SampleRings, Tracker};
use cgperf_pipeline::Schema;
use cgperf_pipeline::gather::{LayoutsById, RingState, Router};
use cgperf_profile::Counter;

const LARGEST_RECORD: usize = 1 << 16;

/// Sessions that share SPE need not each interrupt its CPUs.
const FLUSH_INTERVAL: Duration = Duration::from_millis(5);

pub enum CpuRing {
    Sampled(CpuId, Ring),
    Traced(Box<TracedCpu>),
}

impl CpuRing {
    pub fn cpu(&self) -> CpuId {
        match self {
            Self::Sampled(cpu, _) => *cpu,
            Self::Traced(traced) => traced.cpu,
        }
    }

    pub fn records(&self) -> &Ring {
        match self {
            Self::Sampled(_, ring) => ring,
            Self::Traced(traced) => &traced.ring.records,
        }
    }
}

pub struct RingReader {
    rings: Vec<(CpuId, Ring, RingState)>,
    /// The events that BPF programs write through, by CPU, and where their credit is given back.
    outputs: HashMap<CpuId, (EventId, Arc<Tallies>)>,
    traced: Vec<TracedCpu>,
    flushed: Option<Instant>,
    heads: Vec<Head>,
    schema: Arc<Schema>,
    layouts: LayoutsById,
    tracker: Arc<Tracker>,
    pub router: Router,
    /// Counts the drains that found a ring full enough to have lost records.
    pub close_calls: u64,
}

impl SampleRings for parking_lot::Mutex<RingReader> {
    fn read_until(&self, horizon: cgperf_record::Timestamp) {
        let mut reader = self.lock();
        reader.drain();
        reader.router.forget_exited(horizon);
    }
}

impl RingReader {
    pub fn new(all: Vec<CpuRing>, schema: &Arc<Schema>, tracker: &Arc<Tracker>) -> Self {
        let (mut rings, mut traced) = (Vec::new(), Vec::new());
        for ring in all {
            match ring {
                CpuRing::Sampled(cpu, ring) => rings.push((cpu, ring, RingState::default())),
                CpuRing::Traced(cpu) => traced.push(*cpu),
            }
        }
        Self {
            rings,
            outputs: HashMap::new(),
            traced,
            flushed: None,
            heads: Vec::new(),
            schema: schema.clone(),
            layouts: LayoutsById::new(schema),
            tracker: tracker.clone(),
            router: Router::new(schema.clone(), tracker.processes.clone()),
            close_calls: 0,
        }
    }

    fn ring_of(&self, cpu: CpuId) -> Option<&Ring> {
        let traced = self.traced.iter().map(|traced| (traced.cpu, &traced.ring.records));
        self.rings
            .iter()
            .map(|(own, ring, _)| (*own, ring))
            .chain(traced)
            .find(|(own, _)| *own == cpu)
            .map(|(_, ring)| ring)
    }

    pub fn has(&self, cpu: CpuId) -> bool {
        self.ring_of(cpu).is_some()
    }

    /// SPE publishes only when half of its ring is full, or when it is stopped. This also starts it.
    pub fn flush_traces(&mut self) -> io::Result<()> {
        if self.traced.is_empty()
            || self.flushed.is_some_and(|last| last.elapsed() < FLUSH_INTERVAL)
        {
            return Ok(());
        }
        self.flushed = Some(Instant::now());
        self.traced.iter().map(|traced| traced.ring.restart()).fold(Ok(()), Result::and)
    }

    pub fn cpus_that_may_hide_loss(&self) -> Vec<CpuId> {
        self.rings
            .iter()
            .filter(|(.., ring_state)| ring_state.may_hide_loss)
            .map(|(cpu, ..)| *cpu)
            .collect()
    }

    /// Sends an event's records to this reader's ring on its CPU.
    pub fn adopt(&mut self, event: &PerfEvent, cpu: CpuId, layout: usize) -> io::Result<()> {
        event.write_to(self.ring_of(cpu).ok_or(io::ErrorKind::NotFound)?.as_fd())?;
        if self.layouts.needs_ids() {
            self.layouts.insert(event.id()?, layout as u32);
        }
        Ok(())
    }

    /// Likewise for the event that programs write companions through.
    pub fn adopt_output(
        &mut self,
        event: &PerfEvent,
        cpu: CpuId,
        tallies: &Arc<Tallies>,
    ) -> io::Result<()> {
        event.write_to(self.ring_of(cpu).ok_or(io::ErrorKind::NotFound)?.as_fd())?;
        self.outputs.insert(cpu, (event.id()?, tallies.clone()));
        Ok(())
    }

    /// For events that will write no more.
    pub fn disown(&mut self, events: &HashSet<EventId>) {
        self.drain();
        self.layouts.remove(|id| events.contains(&id));
        self.router.forget_leaders(|leader| events.contains(&leader));
    }

    pub fn drain(&mut self) {
        if self.rings.iter().all(|(_, ring, _)| ring.is_empty())
            && self.traced.iter().all(TracedCpu::is_empty)
        {
            return;
        }
        // The side-band is read after the heads, so it covers every sample before them.
        self.heads.clear();
        self.heads.extend(self.rings.iter().map(|(_, ring, _)| ring.head()));
        self.traced.iter_mut().for_each(TracedCpu::mark);
        self.tracker.catch_up();
        self.router.begin_drain();
        self.traced.iter_mut().for_each(|traced| traced.drain(&mut self.router));
        for ((cpu, ring, ring_state), &head) in self.rings.iter_mut().zip(&self.heads) {
            let (losses, nearly_full) =
                (ring_state.losses, ring.free_bytes() < LARGEST_RECORD.min(ring.size() / 2));
            let was_empty = ring.is_empty();
            let (output, mut position) = (self.outputs.get(cpu), None);
            let framed = ring.drain(head, |raw| {
                if output.is_some_and(|(id, _)| raw.identifier() == Some(*id)) {
                    position = self.router.output_record(raw, ring_state).or(position);
                } else {
                    self.router.record(raw, self.layouts.of(raw, &self.schema), ring_state);
                }
            });
            if let (Some((_, tallies)), Some(position)) = (output, position) {
                tallies.note_drained(*cpu, position);
            }
            if framed.is_err() {
                self.router.count(Counter::Malformed, 1);
            }
            ring_state.may_hide_loss = nearly_full || ring_state.may_hide_loss && was_empty;
            self.close_calls += u64::from(nearly_full || ring_state.losses != losses);
        }
        self.router.end_drain();
    }
}

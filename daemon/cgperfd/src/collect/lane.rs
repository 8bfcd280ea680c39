//! The rings of one source that one collector thread drains.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use cgperf_kernel::{Head, PerfEvent, Ring};
use cgperf_record::{CpuId, EventId};
use hashbrown::{HashMap, HashSet};

use super::batch::Tally;
use super::{RingHistory, Router};
use crate::shape::Shape;
use crate::tracker::Tracker;

const LARGEST_RECORD: usize = 1 << 16;

pub struct Lane {
    rings: Vec<(CpuId, Ring, RingHistory)>,
    heads: Vec<Head>,
    /// Each event's writer. With only one writer, records do not say which event wrote them.
    writers: Option<HashMap<EventId, u32>>,
    tracker: Arc<Tracker>,
    pub router: Router,
    /// Counts the drains that found a ring full enough to have lost records.
    pub close_calls: u64,
}

impl Lane {
    pub fn new(rings: Vec<(CpuId, Ring)>, shape: &Arc<Shape>, tracker: &Arc<Tracker>) -> Self {
        Self {
            rings: rings
                .into_iter()
                .map(|(cpu, ring)| (cpu, ring, RingHistory::default()))
                .collect(),
            heads: Vec::new(),
            writers: (shape.writers.len() > 1).then(HashMap::new),
            tracker: tracker.clone(),
            router: Router::new(shape.clone(), tracker.world.clone()),
            close_calls: 0,
        }
    }

    pub fn has(&self, cpu: CpuId) -> bool {
        self.rings.iter().any(|(own, ..)| *own == cpu)
    }

    pub fn cpus_that_may_hide_loss(&self) -> Vec<CpuId> {
        self.rings
            .iter()
            .filter(|(.., history)| history.may_hide_loss)
            .map(|(cpu, ..)| *cpu)
            .collect()
    }

    /// Sends an event's records to this lane's ring on its CPU.
    pub fn adopt(&mut self, event: &PerfEvent, cpu: CpuId, writer: usize) -> io::Result<()> {
        let (_, ring, _) =
            self.rings.iter().find(|(own, ..)| *own == cpu).ok_or(io::ErrorKind::NotFound)?;
        event.write_to(ring.as_fd())?;
        if let Some(writers) = &mut self.writers {
            writers.insert(event.id()?, writer as u32);
        }
        Ok(())
    }

    /// For events that will write no more.
    pub fn disown(&mut self, events: &HashSet<EventId>) {
        self.drain();
        self.writers.iter_mut().for_each(|writers| writers.retain(|id, _| !events.contains(id)));
        self.router.deltas.forget_leaders(|leader| events.contains(&leader));
    }

    pub fn drain(&mut self) {
        if self.rings.iter().all(|(_, ring, _)| ring.is_empty()) {
            return;
        }
        // The side-band is read after the heads, so it covers every sample before them.
        self.heads.clear();
        self.heads.extend(self.rings.iter().map(|(_, ring, _)| ring.head()));
        self.tracker.catch_up();
        self.router.begin_drain();
        for ((_, ring, history), &head) in self.rings.iter_mut().zip(&self.heads) {
            let (losses, nearly_full) =
                (history.losses, ring.free_bytes() < LARGEST_RECORD.min(ring.size() / 2));
            let was_empty = ring.is_empty();
            let framed = ring.drain(head, |raw| {
                let writer = match &self.writers {
                    Some(writers) => raw.identifier().and_then(|id| writers.get(&id).copied()),
                    None => Some(0),
                };
                self.router.record(raw, writer, history);
            });
            if framed.is_err() {
                self.router.tally(Tally { malformed: 1, ..Tally::default() });
            }
            history.may_hide_loss = nearly_full || history.may_hide_loss && was_empty;
            self.close_calls += u64::from(nearly_full || history.losses != losses);
        }
        self.router.end_drain();
    }
}

//! A round: the collectors' batches are swapped for empty ones, and go through the pipeline.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cgperf_history::Starvations;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{now, thread_cpu_time};
use cgperf_pipeline::gather::Batch;
use cgperf_pipeline::{EventLayout, Inspection, Sink};
use cgperf_record::Timestamp;

use super::windows::Unstamped;
use super::{Ending, Worker};
use crate::plan::TURN_TIMER;
use crate::session::{describe_memory, describe_starvation};
use crate::sinks::history::Now;

/// A record is in its ring this long after it was stamped, unless its CPU was taken away.
const PUBLICATION_DELAY: Duration = Duration::from_millis(2);
const REVIEW_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_ROUND: Duration = Duration::from_millis(10);

/// How up to date a round must leave the session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// As cheap as can be.
    Routine,
    /// With every sample from before the round named, and nothing else read.
    Named,
    /// With everything that happened before the round.
    Now,
    /// The events have stopped.
    Final,
}

pub struct Schedule {
    last_round: Instant,
    last_review: Instant,
    last_poll: Instant,
}

impl Schedule {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { last_round: now, last_review: now, last_poll: now }
    }
}

/// How far a round can go.
struct Reach {
    /// Every record from before this is in its batches.
    complete: Timestamp,
    /// Timed samples after this wait for the next round.
    horizon: Timestamp,
}

impl Worker {
    fn time_to_next_round(&self) -> Duration {
        let definition = &self.live.definition;
        let usual = if !self.sinks.subscribers.is_empty() || self.sums.schema.is_of_growth() {
            Duration::from_millis(100)
        } else if definition.is_declared && definition.spec.history {
            Duration::from_secs(1)
        } else {
            Duration::from_millis(250)
        };
        // A program often starts with its session, and what a round learns of it helps its later samples.
        let age = self.schedule.last_round.saturating_duration_since(self.live.opened);
        let interval = usual.min(FIRST_ROUND.max(age / 2));
        interval
            .saturating_sub(self.schedule.last_round.elapsed())
            .min(self.live.time_left().unwrap_or(interval))
    }

    fn time_to_close(&self) -> Duration {
        let windows = self.windows.as_ref().filter(|_| !self.is_suspended);
        windows.map_or(Duration::MAX, |windows| windows.timer.time_to_close(Now::read()))
    }

    fn time_to_poll(&self) -> Duration {
        self.meter
            .poll_interval()
            .map_or(Duration::MAX, |it| it.saturating_sub(self.schedule.last_poll.elapsed()))
    }

    pub(super) fn time_to_next_tick(&self) -> Duration {
        self.time_to_next_round().min(self.time_to_close()).min(self.time_to_poll())
    }

    /// Does what is due.
    pub(super) fn tick(&mut self) -> Result<(), Ending> {
        if self.time_to_poll().is_zero() {
            self.schedule.last_poll = Instant::now();
            self.meter.poll();
        }
        if self.time_to_close().is_zero() {
            self.update(Freshness::Now)
        } else if self.time_to_next_round().is_zero() {
            self.update(Freshness::Routine)
        } else {
            Ok(())
        }
    }

    /// Waits, where that takes a moment, for the records from before `began` to be published.
    fn reach(&self, freshness: Freshness, began: Timestamp, ends_window: bool) -> Reach {
        let schema = &self.sums.schema;
        let is_spe = schema.samplers().any(EventLayout::is_spe);
        let is_ordered =
            self.sinks.is_open() || is_spe || schema.samplers().any(EventLayout::has_other_values);
        let delay = if is_spe { 2 * TURN_TIMER } else { PUBLICATION_DELAY };
        let must_wait = match freshness {
            Freshness::Routine => false,
            Freshness::Named | Freshness::Now => is_ordered || ends_window,
            Freshness::Final => is_spe,
        };
        if must_wait {
            std::thread::sleep(delay);
        }
        let complete = match freshness {
            Freshness::Routine => Timestamp(began.0.saturating_sub(delay.as_nanos() as u64)),
            _ => began,
        };
        Reach {
            complete,
            horizon: if is_ordered && freshness != Freshness::Final {
                complete
            } else {
                Timestamp::MAX
            },
        }
    }

    /// Counts the time of `work` as the cost of sampling.
    pub(super) fn sampling<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        // A copy for the sake of a reader is not such a cost.
        Arc::make_mut(&mut self.sums);
        let before = thread_cpu_time();
        let outcome = work(self);
        let spent = thread_cpu_time().saturating_sub(before);
        self.progress.sampling_cpu_ns.fetch_add(spent.as_nanos() as u64, Ordering::Relaxed);
        outcome
    }

    fn take_batches(&mut self) -> Vec<Batch> {
        let Some(attachment) = &mut self.live.attachment else { return Vec::new() };
        let mut spare = || self.aggregator.spare_batch();
        let mut batches = attachment.source.take(&attachment.input, &mut spare);
        batches.extend(attachment.census.as_mut().map(|census| census.take(spare())));
        self.memory.take_batches(&batches);
        batches
    }

    pub(super) fn round(&mut self, mut freshness: Freshness) {
        if self.is_suspended {
            self.schedule.last_round = Instant::now();
            return;
        }
        let began = now();
        let ends_window = self.time_to_close().is_zero();
        if ends_window && freshness != Freshness::Final {
            freshness = Freshness::Now;
        }
        if freshness != Freshness::Named {
            self.schedule.last_round = Instant::now();
        }
        let is_review = match freshness {
            Freshness::Routine => self.schedule.last_review.elapsed() >= REVIEW_INTERVAL,
            Freshness::Named => false,
            Freshness::Now | Freshness::Final => true,
        };
        let counts = self.live.read_totals(is_review);
        let Reach { complete, horizon } = self.reach(freshness, began, ends_window);
        let batches = self.sampling(Self::take_batches);

        for cgroup in
            batches.iter().flat_map(Batch::cgroups).chain(counts.iter().map(|it| &it.cgroup))
        {
            self.meter.note_busy(cgroup);
        }
        match freshness {
            Freshness::Named => {}
            Freshness::Routine if is_review => self.meter.review(),
            Freshness::Routine => self.meter.read_limited(),
            Freshness::Now if ends_window && self.sums.schema.sees_every_cgroup() => {
                self.meter.read_busy()
            }
            Freshness::Now | Freshness::Final => self.meter.read_all(),
        }
        let mut starvation = self.meter.take();
        if let Some(meter) = self.memory_meter.as_mut().filter(|_| is_review) {
            starvation.merge(&meter.read(ends_window));
        }
        let mut unstamped = Unstamped { from: self.read_until, until: began, counts, starvation };
        self.read_until = began;

        self.sampling(|worker| {
            let sums = Arc::make_mut(&mut worker.sums);
            worker.memory.limit(sums);
            worker.aggregator.begin_round(batches, complete, sums, &mut worker.sinks);
        });
        if is_review {
            self.live.note_throttling(&self.sums);
        }
        if ends_window {
            self.close_windows(complete, horizon, &mut unstamped);
        }
        self.add_unstamped(unstamped);
        let members = (is_review && self.sums.schema.is_off_cpu())
            .then(|| self.live.definition.target.threads());
        let window_end = match &self.windows {
            Some(windows) if freshness != Freshness::Final => windows.timer.end(),
            _ => Timestamp::MAX,
        };
        self.sampling(|worker| {
            let Self { aggregator, sinks, .. } = worker;
            let sums = Arc::make_mut(&mut worker.sums);
            aggregator.advance(window_end, horizon, sums, sinks);
            if is_review {
                aggregator.checkpoint(complete.min(window_end), members, sums, sinks);
            }
            worker.inspect(complete, matches!(freshness, Freshness::Now | Freshness::Final));
            let Self { aggregator, sinks, .. } = worker;
            let sums = Arc::make_mut(&mut worker.sums);
            if freshness == Freshness::Final {
                aggregator.close(began, sums, sinks);
            }
            aggregator.end_round(sums, sinks);
            worker.memory.account(sums, aggregator);
        });
        if let Some(reader) = &self.file_reader {
            reader.has_named(complete.min(window_end));
        }
        if freshness != Freshness::Final {
            self.close_window_if_clock_jumped();
        }
        if is_review {
            self.review();
        }
        self.sinks.flush_streams();
        if let Some(attachment) = &self.live.attachment {
            self.sinks.inform(&attachment.input);
        }
    }

    /// For a session that follows growth. `is_read` if its sums are about to be.
    pub(super) fn inspect(&mut self, complete: Timestamp, is_read: bool) {
        if let Some(inspector) = self.live.attachment.as_ref().and_then(|it| it.inspector.as_ref())
        {
            let inspection = Inspection { inspector, complete, now: now(), is_read };
            self.aggregator.inspect(inspection, Arc::make_mut(&mut self.sums), &mut self.sinks);
        }
    }

    /// Looks at what changes slowly and costs a few files to read.
    fn review(&mut self) {
        self.schedule.last_review = Instant::now();
        let hierarchy = &self.live.definition.target.reach.hierarchy;
        Arc::make_mut(&mut self.sums).forget_cgroups(|path| hierarchy.id_of(path).is_some());
        let exists =
            |path: &str| CgroupPath::new(path).and_then(|path| hierarchy.id_of(&path)).is_some();
        Arc::make_mut(&mut self.starvation).forget(exists);
        self.live.review_cpuset();
    }

    /// Hands on what the meter has read to all who sum it.
    pub(super) fn add_starvation(&mut self, rises: &Starvations) {
        if rises.iter().len() == 0 {
            return;
        }
        Arc::make_mut(&mut self.starvation).merge(rises);
        if let Some(windows) = &mut self.windows {
            windows.starvation.merge(rises);
        }
        for tap in self.taps.iter().filter_map(|tap| tap.upgrade()) {
            tap.add_starvation(rises);
        }
        self.status.cpu = describe_starvation(&self.starvation);
        self.status.memory = describe_memory(&self.starvation);
    }
}

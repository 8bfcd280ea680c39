//! What a session has only while it runs.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cgperf_kernel::{CpuList, now, online_cpus};
use cgperf_proto::{self as api, Attach, State};
use cgperf_record::Timestamp;

use super::Recipe;
use super::starvation::StarvationMeter;
use crate::collect::SessionInput;
use crate::digest::{Aggregator, Intake, Resolver, Sink};
use crate::plan::{Plan, TURN_TIMER};
use crate::schema::EventLayout;
use crate::sinks::Sinks;
use crate::source::{Follower, Source, Target, Totals};
use crate::tracker::DataLease;

/// A record is in its ring this long after it was stamped, unless its CPU was taken away.
const PUBLICATION_DELAY: Duration = Duration::from_millis(2);
const REVIEW_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_ROUND: Duration = Duration::from_millis(10);

/// How up to date a round must leave the session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    /// As cheap as can be.
    Routine,
    /// With everything that happened before the round began.
    Now,
    Final,
}

/// What events that have been closed pass on to those that replace them.
pub struct Carryover {
    pub elapsed: Duration,
    totals: Totals,
    starvation: StarvationMeter,
    sideband_lost: u64,
    late_threads: u64,
}

pub struct Live {
    pub recipe: Recipe,
    carried: Carryover,
    pub plan: Plan,
    pub follower: Option<Follower>,
    pub started: Instant,
    pub source: Arc<Source>,
    input: Arc<SessionInput>,
    intake: Intake,
    /// A shared source has counted for others before.
    baseline: Totals,
    totals: Totals,
    close_calls: u64,
    sideband_lost_before: u64,
    late_threads: u64,
    reviewed: Instant,
    last_round: Instant,
    cpus_at_start: CpuList,
    /// Its cpuset has widened, so its events must be opened again.
    pub misses_cpus: bool,
    has_exact_loss: bool,
    _data: Option<DataLease>,
}

impl Drop for Live {
    fn drop(&mut self) {
        self.source.leave(&self.input);
    }
}

impl Live {
    /// Joins the source. Events of the session's own are attached after this.
    pub fn new(
        (plan, recipe): (Plan, Recipe),
        carried: Option<Carryover>,
        (source, input): (Arc<Source>, Arc<SessionInput>),
        data: Option<DataLease>,
        exact_loss: bool,
    ) -> Self {
        let tracker = &source.tracker;
        let carried = carried.unwrap_or_else(|| Carryover {
            elapsed: Duration::ZERO,
            totals: Totals {
                events: vec![Default::default(); plan.schema.events.len()],
                ..Totals::default()
            },
            starvation: StarvationMeter::new(&recipe.target),
            sideband_lost: 0,
            late_threads: 0,
        });
        source.join(&input);
        let baseline = source.totals();
        Self {
            intake: Intake::new(Resolver::new(
                tracker.symbolizer.clone(),
                Some(tracker.clone()),
                tracker.world.clone(),
                &plan.schema,
            )),
            totals: carried.totals.clone(),
            close_calls: source.close_calls(),
            sideband_lost_before: tracker.lost(),
            late_threads: 0,
            cpus_at_start: usable_cpus(&plan, &recipe.target),
            misses_cpus: false,
            // Reading an inherited group gives a living clone's count of losses, which is always 0.
            has_exact_loss: exact_loss && plan.attach != Attach::Tasks,
            follower: None,
            started: Instant::now(),
            reviewed: Instant::now(),
            last_round: Instant::now(),
            _data: data,
            plan,
            recipe,
            carried,
            source,
            input,
            baseline,
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.carried.elapsed + self.started.elapsed()
    }

    /// Call it after a final round.
    pub fn carryover(&self) -> Carryover {
        Carryover {
            elapsed: self.elapsed(),
            totals: self.totals.clone(),
            starvation: self.carried.starvation.clone(),
            sideband_lost: self.sideband_lost(),
            late_threads: self.carried.late_threads + self.late_threads,
        }
    }

    fn sideband_lost(&self) -> u64 {
        self.carried.sideband_lost + self.source.tracker.lost() - self.sideband_lost_before
    }

    pub fn serve(&self, sinks: &Sinks) {
        sinks.inform(&self.input);
    }

    pub fn time_to_next_round(&self, sinks: &Sinks) -> Duration {
        let is_background = self.recipe.is_declared && self.recipe.spec.history;
        let interval = Duration::from_millis(match (sinks.subscribers.is_empty(), is_background) {
            (false, _) => 100,
            (true, false) => 250,
            (true, true) => 1000,
        });
        // A program often starts with its session, and what a round learns of it helps its later samples.
        let interval = interval
            .min(FIRST_ROUND.max(self.last_round.saturating_duration_since(self.started) / 2));
        let left = self.plan.duration.map(|duration| duration.saturating_sub(self.elapsed()));
        interval.saturating_sub(self.last_round.elapsed()).min(left.unwrap_or(interval))
    }

    pub fn starvation(&mut self) -> &mut StarvationMeter {
        &mut self.carried.starvation
    }

    pub fn reason_to_end(&self) -> Option<(State, String)> {
        if let Some(failure) =
            self.follower.as_ref().and_then(|follower| follower.progress.failure.get())
        {
            Some((State::Failed, failure.clone()))
        } else if let Some(reason) = self.recipe.target.end() {
            Some((State::Stopped, reason.into()))
        } else {
            let over = self.plan.duration.is_some_and(|duration| self.elapsed() >= duration);
            over.then(|| (State::Stopped, "its duration has passed".into()))
        }
    }

    fn is_shared(&self) -> bool {
        self.plan.attach == Attach::Shared
    }

    pub fn round(&mut self, freshness: Freshness, aggregator: &mut Aggregator, sinks: &mut Sinks) {
        self.late_threads = self
            .follower
            .as_ref()
            .map_or(self.late_threads, |it| it.progress.late_threads.load(Ordering::Relaxed));
        if freshness == Freshness::Final && !self.is_shared() {
            self.follower = None;
            self.source.detach_all();
        }
        self.last_round = Instant::now();
        let (began, schema) = (now(), &self.plan.schema);
        let is_review = self.reviewed.elapsed() >= REVIEW_INTERVAL;
        let is_spe = schema.samplers().any(EventLayout::is_spe);
        let is_ordered =
            sinks.is_open() || is_spe || schema.samplers().any(EventLayout::has_other_values);
        let delay = if is_spe { 2 * TURN_TIMER } else { PUBLICATION_DELAY };
        let (close_calls, counts_itself) =
            (self.source.close_calls(), schema.counting && !self.is_shared());
        if std::mem::replace(&mut self.close_calls, close_calls) != close_calls
            || freshness != Freshness::Routine
            || is_review
            || counts_itself
        {
            self.totals = self.source.totals().rebased(&self.baseline, &self.carried.totals);
            for (cgroup, counts) in self.source.take_counts() {
                // A thread's counts go to the cgroup that it is in now.
                let current = || Some(self.recipe.target.cgroups().first()?.path.clone());
                let cgroup =
                    cgroup.or_else(current).unwrap_or_else(|| self.recipe.target.home.clone());
                aggregator.add_counts(&cgroup, counts);
                self.carried.starvation.note_busy(&cgroup);
            }
            if !self.has_exact_loss || schema.counting {
                self.source.flush_loss_notices();
            }
        }
        let horizon = match freshness {
            Freshness::Routine if is_ordered => {
                Timestamp(began.0.saturating_sub(delay.as_nanos() as u64))
            }
            Freshness::Now if is_ordered => {
                std::thread::sleep(delay);
                began
            }
            Freshness::Final if is_spe => {
                std::thread::sleep(delay);
                Timestamp::MAX
            }
            _ => Timestamp::MAX,
        };
        let batches = self.source.take(&self.input, &mut self.intake.spare);
        for batch in &batches {
            let sampled = batch.tasks.iter().filter_map(|task| task.cgroup.as_ref());
            sampled
                .chain(batch.counts.values().map(|(path, _)| path))
                .for_each(|path| self.carried.starvation.note_busy(path));
        }
        match freshness {
            Freshness::Routine if is_review => self.carried.starvation.review(),
            Freshness::Routine => self.carried.starvation.read_active(),
            Freshness::Now | Freshness::Final => self.carried.starvation.read_all(),
        }
        self.intake.absorb(batches, horizon, aggregator, sinks);
        if is_review || freshness != Freshness::Routine {
            self.intake.catch_up(
                (horizon.min(began), freshness == Freshness::Final),
                || self.recipe.target.threads(),
                aggregator,
                sinks,
            );
            self.review(aggregator);
        }
    }

    /// Looks at what changes slowly and costs a few files to read.
    fn review(&mut self, aggregator: &mut Aggregator) {
        self.reviewed = Instant::now();

        aggregator.forget_cgroups(|path| self.recipe.target.reach.hierarchy.id_of(path).is_some());
        if !self.recipe.target.reach.is_removed() {
            let usable = usable_cpus(&self.plan, &self.recipe.target);
            // Only a cpuset that widens matters here. A CPU that comes online has every session reopened.
            self.misses_cpus = self.plan.attach == Attach::Tasks
                && usable.iter().any(|cpu| !self.cpus_at_start.contains(cpu));
        }
    }

    /// The kernel's own total of each event for the cgroup, where there is one.
    pub fn counted(&self, aggregator: &Aggregator) -> Vec<Option<u64>> {
        let of = |event: usize| match (self.plan.schema.counting, self.is_shared()) {
            (true, _) => Some(aggregator.sum(event)),
            (false, true) => None,
            _ if self.input.task.is_some() => None,
            _ if self.plan.schema.samplers().any(|layout| layout.off_cpu.is_some()) => None,
            (false, false) => Some(
                self.totals.events[event].count.saturating_sub(aggregator.foreign_counts[event]),
            ),
        };
        (0..self.plan.schema.events.len()).map(of).collect()
    }

    /// Returns the samples and the readings that did not fit in a ring.
    fn ring_losses(&self, aggregator: &Aggregator) -> (u64, u64) {
        let (totals, told) = (&self.totals, aggregator.tally.lost);
        let read = (totals.samples_lost, totals.readings_lost);
        if self.has_exact_loss || self.plan.schema.samplers().any(EventLayout::is_spe) {
            return read;
        }
        // LOST records do not say what they stand for, but each reading that is missing is one.
        let missing_readings = totals.readings_taken.saturating_sub(aggregator.tally.readings);
        let readings = if self.plan.schema.counting { told } else { missing_readings.min(told) };
        (read.0.max(told - readings), read.1.max(readings))
    }

    pub fn describe(&self, aggregator: &Aggregator, session: &mut api::Session) {
        session.elapsed_ns = self.elapsed().as_nanos() as u64;
        session.notes.clone_from(&self.plan.notes);
        session.notes.extend(self.recipe.slowdown_note());
        if aggregator.tally.undecided > 0 && !self.recipe.target.reach.hierarchy.is_whole() {
            session.notes.push("Samples of cgroups outside the daemon's cgroup namespace count as undecided. Run it in the host's to see those.".into());
        }

        let accounting = session.accounting.get_or_insert_default();
        let (samples_lost, readings_lost) = self.ring_losses(aggregator);
        let lost =
            if self.is_shared() { &mut accounting.source_lost } else { &mut accounting.lost };
        *lost = (samples_lost + aggregator.tally.pmu_dropped).max(*lost);
        accounting.readings_lost = readings_lost.max(accounting.readings_lost);
        accounting.filtered += self.totals.filtered;
        accounting.sideband_lost = self.sideband_lost();
        accounting.late_threads = self.carried.late_threads + self.late_threads;
        accounting.not_counted.clear();
        let counted = self.counted(aggregator);
        for (index, event) in self.plan.schema.events.iter().enumerate() {
            let (name, now) = (event.name.to_string(), self.totals.events[index]);
            let (enabled, running) = (now.enabled_ns, now.running_ns);
            if enabled > 0 || now.evicted {
                accounting
                    .running
                    .insert(name.clone(), (running as f64 / enabled.max(1) as f64).min(1.0));
            }
            if now.evicted && running > 0 {
                session.notes.push(format!("`{name}` lost its place on some CPU's PMU and counts there no more; free some counters, and start again."));
            }
            if running == 0 && (enabled > 0 || now.evicted) {
                accounting.not_counted.push(name);
                continue;
            }
            if self.plan.schema.is_read(index) {
                accounting
                    .unattributed
                    .insert(name.clone(), aggregator.unattributed(index, counted[index]));
            }
            accounting.counted.extend(counted[index].map(|count| (name, count)));
        }
    }
}

fn usable_cpus(plan: &Plan, target: &Target) -> CpuList {
    let confined = (plan.attach == Attach::Tasks).then(|| target.cpuset()).flatten();
    confined.map_or_else(online_cpus, |cpus| cpus.intersection(&online_cpus()))
}

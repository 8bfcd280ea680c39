//! A session's events in the kernel, and what they have counted, over however many openings.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{CpuList, online_cpus};
use cgperf_pipeline::{EventLayout, Sums};
use cgperf_profile::{Counter, Counters};
use cgperf_proto::{self as api, Attach, State};
use indexmap::IndexSet;

use crate::plan::Plan;
use crate::source::{Attachment, Census, Definition, Target, Totals};

/// What a source takes from the host, however many sessions share it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// Tells it from other sources.
    pub source: usize,
    pub locked_bytes: u64,
    pub descriptors: u64,
    pub sample_rate: u64,
    pub can_slow_down: bool,
}

impl Footprint {
    pub fn of(plan: &Plan, definition: &Definition) -> Self {
        Self {
            source: 0,
            locked_bytes: plan.cost.locked_bytes,
            descriptors: plan.cost.descriptors,
            sample_rate: plan.sample_rate(),
            can_slow_down: plan.can_slow_down(definition.spec.keep_samples),
        }
    }
}

/// What a counting session's own events have counted in one cgroup.
pub struct OwnCounts {
    pub cgroup: CgroupPath,
    pub counts: Vec<u64>,
}

/// Running totals, over the openings so far.
#[derive(Clone)]
struct Tally {
    totals: Totals,
    sideband_lost: u64,
    late_threads: u64,
}

pub struct Live {
    pub definition: Definition,
    pub plan: Plan,
    /// `None` while its events are closed.
    pub attachment: Option<Attachment>,
    /// Its cpuset has widened, so its events must be opened again.
    pub misses_cpus: bool,
    pub opened: Instant,
    /// Of the openings before this one.
    earlier: Tally,
    earlier_time: Duration,
    earlier_census_notes: Vec<String>,
    now: Tally,
    has_exact_loss: bool,
    close_calls: u64,
    /// The sums' own, as they were when the totals were last read.
    throttled_ns: Vec<u64>,
    /// The last read found a group evicted.
    is_evicted: bool,
    cpus_at_opening: CpuList,
}

fn usable_cpus(plan: &Plan, target: &Target) -> CpuList {
    let confined = if plan.attach == Attach::Tasks { target.cpuset() } else { None };
    confined.map_or_else(online_cpus, |cpus| cpus.intersection(&online_cpus()))
}

impl Live {
    pub fn new(definition: Definition, plan: Plan) -> Self {
        let totals = Totals {
            events: vec![Default::default(); plan.schema.events.len()],
            ..Totals::default()
        };
        let zero = Tally { totals, sideband_lost: 0, late_threads: 0 };
        Self {
            definition,
            plan,
            attachment: None,
            misses_cpus: false,
            opened: Instant::now(),
            earlier: zero.clone(),
            earlier_time: Duration::ZERO,
            earlier_census_notes: Vec::new(),
            now: zero,
            has_exact_loss: false,
            close_calls: 0,
            throttled_ns: Vec::new(),
            is_evicted: false,
            cpus_at_opening: CpuList::default(),
        }
    }

    pub fn attach(&mut self, attachment: Attachment) {
        self.has_exact_loss = attachment.has_exact_loss;
        self.close_calls = attachment.source.close_calls();
        self.cpus_at_opening = usable_cpus(&self.plan, &self.definition.target);
        self.misses_cpus = false;
        self.opened = Instant::now();
        self.attachment = Some(attachment);
    }

    /// Stops the session's own events. A last round must follow.
    pub fn stop_events(&mut self) {
        self.read_followers();
        self.census().inspect(|census| census.stop());
        if let Some(attachment) =
            self.attachment.as_mut().filter(|_| self.plan.attach != Attach::Shared)
        {
            attachment.follower = None;
            attachment.source.detach_all();
        }
    }

    fn census(&self) -> Option<&Census> {
        self.attachment.as_ref()?.census.as_ref()
    }

    /// With `is_now`, only those that hold at present.
    pub fn census_notes(&self, is_now: bool) -> Vec<String> {
        let earlier = self.earlier_census_notes.iter().filter(|_| !is_now).cloned();
        let notes: IndexSet<_> =
            earlier.chain(self.census().into_iter().flat_map(|it| it.notes(is_now))).collect();
        notes.into_iter().collect()
    }

    pub fn detach(&mut self) {
        self.earlier_census_notes = self.census_notes(false);
        self.earlier_time = self.elapsed();
        self.earlier = self.now.clone();
        self.attachment = None;
    }

    pub fn elapsed(&self) -> Duration {
        self.earlier_time
            + self.attachment.as_ref().map_or(Duration::ZERO, |_| self.opened.elapsed())
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.plan.duration.map(|duration| duration.saturating_sub(self.elapsed()))
    }

    pub fn footprint(&self) -> Option<Footprint> {
        let source = Arc::as_ptr(&self.attachment.as_ref()?.source).addr();
        Some(Footprint { source, ..Footprint::of(&self.plan, &self.definition) })
    }

    pub fn reason_to_end(&self) -> Option<(State, String)> {
        let follower = self.attachment.as_ref().and_then(|it| it.follower.as_ref());
        if let Some(failure) = follower.and_then(|follower| follower.progress.failure.get()) {
            Some((State::Failed, failure.clone()))
        } else if let Some(reason) = self.definition.target.end() {
            Some((State::Stopped, reason.into()))
        } else {
            (self.time_left() == Some(Duration::ZERO))
                .then(|| (State::Stopped, "its duration has passed".into()))
        }
    }

    fn is_shared(&self) -> bool {
        self.plan.attach == Attach::Shared
    }

    fn read_followers(&mut self) {
        let Some(attachment) = &self.attachment else { return };
        if let Some(follower) = &attachment.follower {
            self.now.late_threads =
                self.earlier.late_threads + follower.progress.late_threads.load(Ordering::Relaxed);
        }
        self.now.sideband_lost = self.earlier.sideband_lost + attachment.source.tracker.lost()
            - attachment.sideband_lost_before;
    }

    /// Reading the kernel's totals interrupts CPUs, so unless `is_wanted` that is left for when they
    /// can have changed in a way that matters.
    pub fn read_totals(&mut self, is_wanted: bool) -> Vec<OwnCounts> {
        self.read_followers();
        let Some(Attachment { source, baseline, .. }) = &self.attachment else { return Vec::new() };
        let is_counting = self.plan.schema.counting;
        let close_calls = source.close_calls();
        if !is_wanted && close_calls == self.close_calls && (!is_counting || self.is_shared()) {
            return Vec::new();
        }
        self.close_calls = close_calls;
        let evictions = self.evictions();
        self.now.totals = source.totals().rebased(baseline, &self.earlier.totals);
        self.is_evicted = self.evictions() > evictions;
        if !self.has_exact_loss || is_counting {
            source.flush_loss_notices();
        }
        // A thread's counts go to the cgroup that it is in now.
        let target = &self.definition.target;
        let current =
            || target.cgroups().first().map_or_else(|| target.home.clone(), |it| it.path.clone());
        let taken = source.take_counts().into_iter();
        taken
            .map(|(cgroup, counts)| OwnCounts { cgroup: cgroup.unwrap_or_else(current), counts })
            .collect()
    }

    /// Call it in a round that has read the totals, so that the two times are of one moment.
    pub fn note_throttling(&mut self, sums: &Sums) {
        self.throttled_ns.clone_from(&sums.throttled_ns);
    }

    fn evictions(&self) -> u64 {
        self.now.totals.events.iter().map(|total| total.evictions).sum()
    }

    /// With `is_now`, only while that lasts.
    pub fn eviction_note(&self, is_now: bool) -> Option<String> {
        let applies = if is_now { self.is_evicted } else { self.evictions() > 0 };
        applies.then(|| {
            "A pinned group lost its place on some CPU's PMU to other pinned events, and its counts lack that time. It is \
             tried again every five seconds."
                .into()
        })
    }

    pub fn review_cpuset(&mut self) {
        // A CPU that comes online has every session reopened, so only a cpuset matters here.
        if self.plan.attach == Attach::Tasks && !self.definition.target.reach.is_removed() {
            let usable = usable_cpus(&self.plan, &self.definition.target);
            self.misses_cpus = usable.iter().any(|cpu| !self.cpus_at_opening.contains(cpu));
        }
    }

    /// The kernel's own total of each event for the target, where there is one.
    pub fn counted(&self, sums: &Sums) -> Vec<Option<u64>> {
        let schema = &self.plan.schema;
        // Such events count for others as well.
        let is_partial = self.is_shared()
            || self.definition.target.task().is_some() && self.plan.attach != Attach::Tasks;
        let of_event = |event: usize| {
            if schema.counting {
                Some(sums.sum(event))
            } else if is_partial || schema.is_off_cpu() {
                None
            } else {
                Some(self.now.totals.events[event].count.saturating_sub(sums.foreign_counts[event]))
            }
        };
        (0..schema.events.len()).map(of_event).collect()
    }

    /// Adds what the kernel's totals tell to the counters of the records. `before` are the last such.
    pub fn count(&self, sums: &Sums, before: &Counters, counters: &mut Counters) {
        let Tally { totals, sideband_lost, late_threads } = &self.now;
        let (mut samples_lost, mut readings_lost) = (totals.samples_lost, totals.readings_lost);
        // LOST records count companions too. Those are read after the records, so none is missed.
        let unwritten = self.attachment.as_ref().map_or(totals.unwritten, |it| {
            self.earlier.totals.unwritten + it.source.unwritten_companions() - it.baseline.unwritten
        });
        let told = std::mem::take(&mut counters[Counter::Lost]).saturating_sub(unwritten);
        if !self.has_exact_loss && !self.plan.schema.samplers().any(EventLayout::is_spe) {
            // LOST records do not say what they stand for, but each reading that is missing is one.
            let missing = totals.readings_taken.saturating_sub(sums.readings);
            let readings = if self.plan.schema.counting { told } else { missing.min(told) };
            samples_lost = samples_lost.max(told - readings);
            readings_lost = readings_lost.max(readings);
        }
        let lost = if self.is_shared() { Counter::SourceLost } else { Counter::Lost };
        counters[lost] = before[lost].max(samples_lost + counters[Counter::PmuDropped]);
        counters[Counter::ReadingsLost] = before[Counter::ReadingsLost].max(readings_lost);
        counters.add(Counter::Filtered, totals.filtered);
        counters[Counter::Skipped] = totals.skipped;
        counters[Counter::SkippedAtMost] = totals.skipped_at_most;
        counters[Counter::SidebandLost] = *sideband_lost;
        counters[Counter::LateThreads] = *late_threads;
    }

    /// Fills in what is known of each event, and returns the notes that the events call for.
    pub fn describe_events(&self, sums: &Sums, accounting: &mut api::Accounting) -> Vec<String> {
        let mut notes = self.plan.notes.clone();
        notes.extend(self.definition.slowdown_note());
        if accounting.undecided > 0 && !self.definition.target.reach.hierarchy.is_whole() {
            notes.push(
                "Samples of cgroups outside the daemon's cgroup namespace count as undecided. Run \
                 it in the host's to see those."
                    .into(),
            );
        }
        notes.extend(self.eviction_note(false));
        notes.extend(self.census_notes(false));
        accounting.not_counted.clear();
        accounting.not_supported.clear();
        let counted = self.counted(sums);
        for (index, event) in self.plan.schema.events.iter().enumerate() {
            let name = event.name.to_string();
            let total = self.now.totals.events[index];
            if self.plan.not_supported.contains(&index) {
                accounting.not_supported.push(name.clone());
                accounting.not_counted.push(name);
                continue;
            }
            let was_enabled = total.enabled_ns > 0 || total.evictions > 0;
            if was_enabled {
                let throttled_ns = self.throttled_ns.get(index).copied().unwrap_or(0);
                let share = total.running_ns.saturating_sub(throttled_ns) as f64
                    / total.enabled_ns.max(1) as f64;
                accounting.running.insert(name.clone(), share.min(1.0));
            }
            if was_enabled && total.running_ns == 0 {
                accounting.not_counted.push(name);
                continue;
            }
            if self.plan.schema.is_read(index) {
                accounting
                    .unattributed
                    .insert(name.clone(), event.scaled(sums.unattributed(index, counted[index])));
            }
            accounting.counted.extend(counted[index].map(|count| (name, event.scaled(count))));
        }
        notes
    }
}

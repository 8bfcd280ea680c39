//! What a worker lets others see of its session.

use std::sync::Arc;

use cgperf_pipeline::Sums;
use cgperf_profile::{Counter, Counters};
use cgperf_proto::{self as api, State};

use super::Worker;
use crate::plan::TopDown;
use crate::session::{Ended, Published, Snapshot};
use crate::sinks::history::Now;
use crate::sinks::recording::Kept;

const MAX_LATE_NOTES: usize = 8;

pub fn set_counters(accounting: &mut api::Accounting, counters: &Counters) {
    for &counter in Counter::ALL {
        accounting.set_count(counter.name(), counters[counter]);
    }
}

impl Published {
    pub(in crate::session) fn of(status: &api::Session, sums: &Sums) -> Self {
        Self {
            session: status.clone(),
            passing_notes: Vec::new(),
            cgroups: sums.cgroup_totals(),
            sums_bytes: sums.bytes(),
            services: None,
            footprint: None,
            demands: Vec::new(),
            gives_way: false,
            is_suspended: false,
            slowdown: 1,
            misses_cpus: false,
            keeps_only_open_window: false,
            late_files: 0,
            is_short_of_memory: false,
            ended: None,
        }
    }
}

impl Worker {
    /// What some of its samples lack, and why.
    fn hints(&self) -> Vec<String> {
        let late = self.aggregator.resolver.late_files().into_iter().take(MAX_LATE_NOTES);
        late.map(|(hint, file)| hint.sentence(&file)).chain(self.sums.remarks.sentences()).collect()
    }

    /// What holds for now, which each window therefore says for itself.
    fn present_notes(&self) -> Vec<String> {
        self.live
            .definition
            .slowdown_note()
            .into_iter()
            .chain(self.memory.shortage_note())
            .chain(self.live.eviction_note(true))
            .chain(self.live.census_notes(true))
            .collect()
    }

    /// Also the accounts that a closing window takes.
    pub(super) fn update_status(&mut self) {
        let history =
            self.windows.as_ref().map(|windows| windows.writer.outcome()).unwrap_or_default();
        let mut counters = self.sums.counters();
        self.live.count(&self.sums, &self.accounts.counters, &mut counters);
        self.sinks.count(&mut counters);
        counters[Counter::HistoryDropped] = history.dropped;

        let accounting = self.status.accounting.get_or_insert_default();
        accounting.samples = self.sums.samples();
        accounting.streams = self.sinks.streams();
        set_counters(accounting, &counters);
        let mut notes = self.live.describe_events(&self.sums, accounting);
        self.accounts.counters = counters;
        self.accounts.not_counted.clone_from(&accounting.not_counted);

        notes.extend(self.memory.shortage_note());
        notes.extend(self.sums.notes());
        notes.extend(self.hints());
        notes.extend(
            self.sinks
                .spool_trouble()
                .map(|why| format!("Some samples were not kept, because {why}.")),
        );
        notes.extend(history.trouble.map(|why| {
            format!("History cannot be written: {why}. Make room in the state directory.")
        }));
        if self.is_running() {
            notes.extend(self.suspension_note());
            self.lengthen_open_gap();
        }
        self.status.notes = notes;
        self.status.elapsed_ns = self.live.elapsed().as_nanos() as u64;
        for note in self.present_notes() {
            self.windows.iter_mut().for_each(|windows| windows.note(note.clone()));
        }
    }

    fn is_running(&self) -> bool {
        self.status.state() == State::Running
    }

    /// Call it after [`Self::update_status`].
    pub(super) fn snapshot(&self) -> Snapshot {
        let open = self.windows.as_ref().filter(|_| self.is_running() && !self.is_suspended);
        Snapshot {
            sums: self.sums.clone(),
            status: self.status.clone(),
            keeps_only_open_window: self.keeps_only_open_window,
            open_window: open.map(|windows| windows.open_window(&self.accounts, Now::read())),
            unwritten_windows: self
                .windows
                .as_ref()
                .map(|windows| windows.writer.waiting())
                .unwrap_or_default(),
            hints: self.hints(),
            counted: self.is_running().then(|| self.live.counted(&self.sums)),
            starvation: self.starvation.clone(),
            generation: self.generation,
            config: self.config.clone(),
            top_down: TopDown::of(&self.env.host).ok(),
        }
    }

    fn publication(&self) -> Published {
        Published {
            passing_notes: [
                self.hints(),
                self.present_notes(),
                self.live.census_notes(false),
                self.live.eviction_note(false).into_iter().collect(),
            ]
            .concat(),
            demands: if self.is_running() { self.live.plan.demands.clone() } else { Vec::new() },
            gives_way: self.live.plan.gives_way,
            is_suspended: self.is_running() && self.is_suspended,
            services: self.windows.as_ref().map(|windows| windows.services.clone()),
            footprint: self.live.footprint(),
            slowdown: if self.is_running() { self.live.definition.slowdown } else { 1 },
            misses_cpus: self.is_running() && self.live.misses_cpus,
            keeps_only_open_window: self.keeps_only_open_window,
            late_files: self.aggregator.resolver.late_files().len(),
            is_short_of_memory: self.is_running() && self.memory.is_short,
            ..Published::of(&self.status, &self.sums)
        }
    }

    pub(super) fn publish(&mut self) {
        self.update_status();
        for subscriber in &mut self.sinks.subscribers {
            subscriber.tell_of_losses(&self.status);
        }
        self.published.send_replace(Arc::new(self.publication()));
    }

    /// Publishes the end, tells the streams, and returns the kept samples.
    pub(super) fn publish_end(&mut self) -> Option<Kept> {
        self.update_status();
        let with_streams = self.status.clone();
        let kept = self.sinks.close_spool();
        // A reader that gets its last message may ask for the session at once.
        let subscribers = self.sinks.take_subscribers();
        self.memory.sums.lock().set(self.sums.bytes());
        self.aggregator.resolver.forget_names();
        self.publish_ended(kept.clone());
        for mut subscriber in subscribers {
            subscriber.announce(&with_streams);
        }
        kept
    }

    pub(super) fn publish_ended(&mut self, kept: Option<Kept>) {
        self.update_status();
        let ended = Some(Ended { snapshot: self.snapshot(), kept });
        self.published.send_replace(Arc::new(Published { ended, ..self.publication() }));
    }
}

//! One session, from its start to its removal. Its methods block, and take turns. `registry` has them all.

pub mod live;
mod recipe;
mod starvation;
pub mod streams;
mod sums;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use cgperf_history::{Starvations, UnixMs};
use cgperf_profile::Key;
use cgperf_proto::{self as api, State};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, watch};

use crate::sessions::Footprint;
use crate::sinks::Sinks;
pub use live::{Freshness, Live};
pub use recipe::Recipe;
pub use starvation::describe_starvation;
pub use streams::SampleStream;
pub use sums::{Interval, Tap, ratios};

use crate::auth::Caller;
use crate::config::Config;
use crate::digest::{Aggregator, CgroupTotals};
use crate::error::INTERNAL_ERROR;
use crate::schema::Schema;
use crate::sinks::history::{HistoryWriter, Services};

/// The session as its last round left it, for readers that must not wait.
pub struct Published {
    pub session: api::Session,
    /// Those of its notes that hold only for some of its samples, or of its time.
    pub passing_notes: Vec<String>,
    pub cgroups: Arc<CgroupTotals>,
    /// With history.
    pub services: Option<Arc<Services>>,
    /// While it runs.
    pub footprint: Option<Footprint>,
    pub slowdown: u64,
    pub misses_cpus: bool,
    pub aggregate_bytes: usize,
}

impl Published {
    pub fn is_running(&self) -> bool {
        self.session.state() == State::Running
    }
}

pub struct Work {
    pub aggregator: Aggregator,
    pub sinks: Sinks,
    pub live: Option<Live>,
    pub journal: Option<HistoryWriter>,
    /// Its digest has only the open window, and the rest is in the history.
    pub has_rolled: bool,
    pub taps: Vec<Weak<Mutex<Tap>>>,
    pub starvation: Starvations,
    pub status: api::Session,
}

pub struct Session {
    pub name: String,
    pub schema: Arc<Schema>,
    pub owner: Caller,
    /// When it first started, which may be before this daemon did.
    pub born: UnixMs,
    /// It ends with some call, and so is not worth restoring.
    pub is_tethered: AtomicBool,
    /// Bounds the streams that no subscriber stands for: aggregates, replays and exports.
    pub readers: Arc<Semaphore>,
    pub config: Arc<Config>,
    pub work: Mutex<Work>,
    pub published: watch::Sender<Arc<Published>>,
    pub wake: Arc<Notify>,
}

impl Work {
    pub fn new(aggregator: Aggregator, sinks: Sinks, status: api::Session) -> Self {
        Self {
            aggregator,
            sinks,
            live: None,
            journal: None,
            has_rolled: false,
            taps: Vec::new(),
            starvation: Starvations::default(),
            status,
        }
    }

    /// Hands on what the meter has read to all who sum it.
    pub fn take_starvation(&mut self) {
        let Some(live) = &mut self.live else { return };
        let rises = live.starvation().take();
        if rises.iter().len() == 0 {
            return;
        }
        self.starvation.merge(&rises);
        self.journal.iter_mut().for_each(|journal| journal.starvation.merge(&rises));
        self.taps
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|tap| tap.lock().starvation.merge(&rises));
        self.status.cpu = describe_starvation(&self.starvation);
    }

    /// Each window says so for itself, since the rate changes.
    pub fn note_slowdown(&mut self) {
        if let (Some(journal), Some(live)) = (&mut self.journal, &self.live) {
            journal.notes.extend(live.recipe.slowdown_note());
        }
    }

    pub fn describe(&mut self) -> Arc<Published> {
        let (aggregator, accounting) =
            (&self.aggregator, self.status.accounting.get_or_insert_default());
        accounting.samples = aggregator.samples();
        accounting.filtered = aggregator.tally.filtered;
        accounting.pmu_throttled = aggregator.tally.throttles;
        accounting.pmu_dropped = aggregator.tally.pmu_dropped;
        accounting.folded = aggregator.folded();
        accounting.truncated_stacks = aggregator.remarks.truncated;
        accounting.foreign = aggregator.tally.foreign;
        accounting.undecided = aggregator.tally.undecided;
        accounting.malformed = aggregator.tally.malformed;
        accounting.aux_truncated = aggregator.tally.aux_truncated;
        accounting.aux_collisions = aggregator.tally.aux_collisions;
        accounting.aux_partial = aggregator.tally.aux_partial;
        accounting.aux_unknown_packets = aggregator.tally.aux_unknown_packets;
        accounting.history_dropped = self.journal.as_ref().map_or(0, |journal| journal.dropped);
        self.sinks.account(accounting);
        self.live.iter().for_each(|live| live.describe(aggregator, &mut self.status));
        self.status.notes.extend(aggregator.remarks.sentences());
        let trouble = self.sinks.spool.as_ref().and_then(|spool| spool.trouble.as_ref());
        self.status
            .notes
            .extend(trouble.map(|why| format!("Some samples were not kept, because {why}.")));
        let trouble = self.journal.as_ref().and_then(|journal| journal.trouble.as_ref());
        self.status.notes.extend(trouble.map(|why| {
            format!("History cannot be written: {why}. Make room in the state directory.")
        }));
        self.publication()
    }

    pub fn publication(&mut self) -> Arc<Published> {
        let running = self.live.as_ref().filter(|_| self.status.state() == State::Running);
        Arc::new(Published {
            session: self.status.clone(),
            passing_notes: self
                .aggregator
                .remarks
                .sentences()
                .chain(running.and_then(|live| live.recipe.slowdown_note()))
                .collect(),
            cgroups: self.aggregator.cgroup_totals(),
            services: self.journal.as_ref().map(|journal| journal.services.clone()),
            footprint: running
                .map(|live| Footprint::of(&live.plan, Arc::as_ptr(&live.source).addr())),
            slowdown: running.map_or(1, |live| live.recipe.slowdown),
            misses_cpus: running.is_some_and(|live| live.misses_cpus),
            aggregate_bytes: self.aggregator.profile().bytes(),
        })
    }
}

impl Session {
    pub fn new(
        schema: Arc<Schema>,
        config: &Arc<Config>,
        mut work: Work,
        wake: Arc<Notify>,
        (owner, born): (Caller, UnixMs),
    ) -> Arc<Self> {
        work.status.events = schema.events.iter().map(|event| event.name.to_string()).collect();
        let labels = config.discovery.label_names().into_iter().filter(|_| work.live.is_some());
        let keys = work
            .aggregator
            .keys()
            .into_iter()
            .chain(labels.map(Key::new))
            .chain(work.journal.as_ref().map(|_| Key::TIME));
        work.status.keys = keys
            .map(|key| key.to_string())
            .collect::<indexmap::IndexSet<_>>()
            .into_iter()
            .collect();
        work.take_starvation();
        work.status.owner = owner.name.clone();
        work.status.start_unix_ns =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        Arc::new(Self {
            name: work.status.name.clone(),
            readers: Arc::new(Semaphore::new(config.limits.streams_per_session)),
            config: config.clone(),
            published: watch::Sender::new(work.describe()),
            work: Mutex::new(work),
            is_tethered: AtomicBool::new(false),
            owner,
            born,
            schema,
            wake,
        })
    }

    pub fn published(&self) -> Arc<Published> {
        self.published.borrow().clone()
    }

    pub async fn ended(&self) -> api::Session {
        let _ = self.published.subscribe().wait_for(|published| !published.is_running()).await;
        self.published().session.clone()
    }

    /// Brings a running session up to date, and ends it if `ending` or its circumstances say so.
    pub fn round(&self, work: &mut Work, freshness: Freshness, ending: Option<(State, String)>) {
        let Some(live) = &mut work.live else { return };
        let ending = live.reason_to_end().or(ending);
        live.round(
            if ending.is_some() { Freshness::Final } else { freshness },
            &mut work.aggregator,
            &mut work.sinks,
        );
        work.sinks.flush_streams();
        live.serve(&work.sinks);
        let counted = live.counted(&work.aggregator);
        work.take_starvation();
        let Some((state, reason)) = ending else {
            let published = work.describe();
            work.sinks
                .subscribers
                .iter_mut()
                .for_each(|subscriber| subscriber.tell_of_losses(&published.session));
            self.published.send_replace(published);
            return;
        };
        tracing::info!(session = self.name, "ended: {reason}");
        work.aggregator.settle(&counted);
        work.sinks.spool.iter_mut().for_each(|spool| spool.flush());
        (work.status.state, work.status.reason) = (state.into(), reason);
        work.describe();
        work.close_window(&self.schema, true);
        let last = work.describe();
        self.finish(work, &last.session);
    }

    pub fn finish(&self, work: &mut Work, last: &api::Session) {
        work.live = None;
        work.status = last.clone();
        work.status.accounting.iter_mut().for_each(|accounting| accounting.streams.clear());
        self.published.send_replace(work.publication());
        work.journal = None;
        work.sinks.close_streams(last);
        self.wake.notify_one();
        cgperf_kernel::release_free_memory();
    }

    /// Does a round if one is wanted, and returns when the next is due. `None` once it has ended.
    pub fn tick(&self, is_woken: bool) -> Option<Duration> {
        let work = &mut *self.work.lock();
        let time_to_close =
            |work: &Work| work.journal.as_ref().map_or(Duration::MAX, HistoryWriter::time_to_close);
        let is_window_over = time_to_close(work).is_zero();
        let live = work.live.as_mut()?;
        live.starvation().poll();
        if is_window_over {
            self.round(work, Freshness::Now, None);
        } else if is_woken || live.time_to_next_round(&work.sinks).is_zero() {
            self.round(work, Freshness::Routine, None);
        }
        if is_window_over && work.live.is_some() {
            work.close_window(&self.schema, false);
            self.published.send_replace(work.describe());
        }
        let to_close = time_to_close(work);
        let live = work.live.as_mut()?;
        let to_poll = live.starvation().poll_interval().unwrap_or(Duration::MAX);
        Some(live.time_to_next_round(&work.sinks).min(to_poll).min(to_close))
    }

    /// For when a round has panicked, and another might too.
    pub fn abort(&self) {
        let reason = INTERNAL_ERROR.into();
        let mut last = api::Session {
            state: State::Failed.into(),
            reason,
            ..self.published().session.clone()
        };
        let work = &mut *self.work.lock();
        if let (Some(journal), Some(accounting)) = (&work.journal, &mut last.accounting) {
            accounting.history_dropped = accounting.samples.saturating_sub(journal.written);
        }
        self.finish(work, &last);
    }

    pub fn refresh(&self) -> api::Session {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        work.status.clone()
    }

    pub fn stop(&self, reason: &str) -> api::Session {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Final, Some((State::Stopped, reason.into())));
        work.status.clone()
    }
}

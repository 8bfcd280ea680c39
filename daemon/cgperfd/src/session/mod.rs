//! One session, from its start to its removal. Its methods block, and take turns.

mod declared;
mod live;
mod outlets;
mod registry;
mod start;
mod starvation;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cgperf_profile::{Key, Ratio, Snapshot, Table};
use cgperf_proto::{self as api, State};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, watch};

use live::{Freshness, Live};
use outlets::Outlets;
pub use registry::Registry;
pub use start::StartRequest;

use crate::collect::BoundFilter;
use crate::config::Config;
use crate::digest::{CgroupTotals, Digest, Outlet};
use crate::recording::{self, Kept};
use crate::refusal::{Cause, Refusal};
use crate::shape::Shape;
use crate::stream::{Subscriber, WhenFull};

const CGROUP_REMOVED: &str = "its cgroup was removed";
const REPLAY_QUEUE_BYTES: usize = 4 << 20;

pub type SampleStream = Pin<
    Box<dyn tokio_stream::Stream<Item = Result<api::StreamSamplesResponse, tonic::Status>> + Send>,
>;

/// The session as its last round left it, for readers that must not wait.
pub struct Published {
    pub session: api::Session,
    pub cgroups: Arc<CgroupTotals>,
    /// The bytes in its rings, and what tells their source from others.
    pub rings: Option<(u64, usize)>,
}

impl Published {
    pub fn is_running(&self) -> bool {
        self.session.state() == State::Running
    }
}

struct Work {
    digest: Digest,
    outlets: Outlets,
    live: Option<Live>,
    status: api::Session,
}

pub struct Session {
    pub name: String,
    pub shape: Arc<Shape>,
    /// Bounds the streams that no subscriber stands for: aggregates, replays and exports.
    pub readers: Arc<Semaphore>,
    config: Arc<Config>,
    work: Mutex<Work>,
    published: watch::Sender<Arc<Published>>,
    wake: Arc<Notify>,
}

impl Work {
    fn describe(&mut self) -> Arc<Published> {
        let (digest, accounting) = (&self.digest, self.status.accounting.get_or_insert_default());
        accounting.samples = digest.samples();
        accounting.filtered = digest.tally.filtered;
        accounting.pmu_throttled = digest.tally.throttles;
        accounting.pmu_dropped = digest.tally.pmu_dropped;
        accounting.folded = digest.folded();
        accounting.truncated_stacks = digest.truncated_stacks;
        accounting.foreign = digest.tally.foreign;
        accounting.undecided = digest.tally.undecided;
        accounting.malformed = digest.tally.malformed;
        accounting.aux_truncated = digest.tally.aux_truncated;
        accounting.aux_collisions = digest.tally.aux_collisions;
        accounting.aux_partial = digest.tally.aux_partial;
        accounting.aux_unknown_packets = digest.tally.aux_unknown_packets;
        self.outlets.account(accounting);
        self.live.iter().for_each(|live| live.describe(digest, &mut self.status));
        let trouble = self.outlets.spool.as_ref().and_then(|spool| spool.trouble.as_ref());
        self.status
            .notes
            .extend(trouble.map(|why| format!("Some samples were not kept, because {why}.")));
        let running = self.live.as_ref().filter(|_| self.status.state() == State::Running);
        let rings =
            running.map(|live| (live.plan.cost.locked_bytes, Arc::as_ptr(&live.source).addr()));
        Arc::new(Published { session: self.status.clone(), cgroups: digest.cgroup_totals(), rings })
    }
}

impl Session {
    fn new(
        shape: Arc<Shape>,
        config: &Arc<Config>,
        mut work: Work,
        wake: Arc<Notify>,
    ) -> Arc<Self> {
        work.status.events = shape.events.iter().map(|event| event.name.to_string()).collect();
        work.status.keys = work.digest.keys().iter().map(Key::to_string).collect();
        work.status.start_unix_ns =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        Arc::new(Self {
            name: work.status.name.clone(),
            readers: Arc::new(Semaphore::new(config.limits.streams_per_session)),
            config: config.clone(),
            published: watch::Sender::new(work.describe()),
            work: Mutex::new(work),
            shape,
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
    fn round(&self, work: &mut Work, freshness: Freshness, ending: Option<(State, String)>) {
        let Some(live) = &mut work.live else { return };
        let ending = live.reason_to_end().or(ending);
        live.round(
            if ending.is_some() { Freshness::Final } else { freshness },
            &mut work.digest,
            &mut work.outlets,
        );
        work.outlets.flush_streams();
        live.serve(&work.outlets);
        let Some((state, reason)) = ending else {
            let published = work.describe();
            work.outlets
                .subscribers
                .iter_mut()
                .for_each(|subscriber| subscriber.tell_of_losses(&published.session));
            self.published.send_replace(published);
            return;
        };
        tracing::info!(session = self.name, "ended: {reason}");
        work.digest.settle(&live.counted(&work.digest));
        work.outlets.spool.iter_mut().for_each(|spool| spool.flush());
        (work.status.state, work.status.reason) = (state.into(), reason);
        let last = work.describe();
        self.finish(work, &last.session);
    }

    fn finish(&self, work: &mut Work, last: &api::Session) {
        work.live = None;
        work.status = last.clone();
        work.status.accounting.iter_mut().for_each(|accounting| accounting.streams.clear());
        self.published.send_replace(Arc::new(Published {
            session: work.status.clone(),
            cgroups: work.digest.cgroup_totals(),
            rings: None,
        }));
        work.outlets.close_streams(last);
        self.wake.notify_one();
        cgperf_kernel::release_free_memory();
    }

    /// Does a round if one is wanted, and returns when the next is due. `None` once it has ended.
    fn tick(&self) -> Option<Duration> {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Routine, None);
        Some(work.live.as_ref()?.time_to_next_round(&work.outlets))
    }

    /// For when a round has panicked, and another might too.
    fn abort(&self) {
        let reason =
            "the daemon met an internal error; please report it with the daemon's log".into();
        let last = api::Session {
            state: State::Failed.into(),
            reason,
            ..self.published().session.clone()
        };
        self.finish(&mut self.work.lock(), &last);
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

    /// With `since`, only what was added after the previous call that was given it.
    pub fn query(
        &self,
        keys: &[Key],
        since: Option<&mut Snapshot>,
        callers: bool,
    ) -> (Table, api::Session) {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        let mut table = match (&work.live, since) {
            (Some(live), None) => {
                work.digest.query_as_if_settled(keys, callers, &live.counted(&work.digest))
            }
            (_, since) => work.digest.query(keys, since, callers),
        };
        if !keys.contains(&Key::BRANCH) && !keys.contains(&Key::BLOCK) {
            table.ratios.splice(..0, self.ratios());
            let absent =
                work.status.accounting.iter().flat_map(|accounting| &accounting.not_counted);
            table.retain_events(|event| {
                !absent.clone().any(|name| {
                    self.shape.events.get(event).is_some_and(|event| **name == *event.name)
                })
            });
        }
        (table, work.status.clone())
    }

    fn ratios(&self) -> Vec<Ratio> {
        let events = &self.shape.events;
        let find = |name: &str| {
            let named = events.iter().position(|event| event.name.eq_ignore_ascii_case(name));
            named.or_else(|| {
                events.iter().position(|event| event.generic_name.eq_ignore_ascii_case(name))
            })
        };
        let ratios = self.config.ratios.iter().filter_map(|(name, rule)| {
            let (numerator, denominator) =
                (find(rule.numerator.trim())?, find(rule.denominator.trim())?);
            Some(Ratio { name: name.as_str().into(), numerator, denominator, scale: rule.scale })
        });
        ratios.collect()
    }

    pub fn too_many_streams(&self) -> Refusal {
        let most = self.config.limits.streams_per_session;
        Cause::Limit.at("name", format!("the session `{}` has {most} streams; close one, or raise limits.streams_per_session", self.name))
    }

    fn kept_in(&self, work: &mut Work) -> Result<(Kept, api::Session), Refusal> {
        let spool = work.outlets.spool.as_mut().ok_or_else(|| {
            let state = if work.live.is_some() { "keeps" } else { "has ended and kept" };
            Cause::Unavailable.at("name", format!("the session `{}` {state} no samples; use `perfctl report`, or start one with --keep-samples", self.name))
        })?;
        Ok((spool.kept(), work.status.clone()))
    }

    pub fn kept(&self) -> Result<(Kept, api::Session), Refusal> {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        self.kept_in(work)
    }

    /// From this moment on or, once the session has ended, a replay of its kept samples.
    pub fn stream(&self, filter: Option<BoundFilter>) -> Result<SampleStream, Refusal> {
        check_streamable(&self.shape)?;
        let work = &mut *self.work.lock();
        if let Some(bound) = &filter {
            crate::plan::check_recorded_fields(&bound.filter, &self.shape, work.live.is_some())?;
        }
        self.round(work, Freshness::Now, None);
        let Some(live) = &work.live else { return self.replay(work, filter) };
        if work.outlets.subscribers.len() >= self.config.limits.streams_per_session {
            return Err(self.too_many_streams());
        }
        let (subscriber, stream) = Subscriber::new(
            &self.shape,
            filter,
            self.config.limits.stream_buffer.0 as usize,
            WhenFull::Drop,
        );
        work.outlets.subscribe(subscriber, &work.status);
        live.serve(&work.outlets);
        Ok(Box::pin(stream))
    }

    fn replay(
        &self,
        work: &mut Work,
        filter: Option<BoundFilter>,
    ) -> Result<SampleStream, Refusal> {
        let (kept, status) = self.kept_in(work)?;
        if let Some(bound) = &filter {
            crate::plan::check_recorded_fields(&bound.filter, &self.shape, false)?;
        }
        let reading =
            self.readers.clone().try_acquire_owned().map_err(|_| self.too_many_streams())?;
        let (mut subscriber, stream) = Subscriber::new(
            &self.shape,
            filter,
            REPLAY_QUEUE_BYTES,
            WhenFull::Wait(Handle::current()),
        );
        let (shape, config) = (self.shape.clone(), self.config.clone());
        let replay = move || {
            let _reading = reading;
            subscriber.missed(
                status.accounting.as_ref().map_or(0, |accounting| accounting.spool_dropped),
            );
            subscriber.announce(&status);
            match recording::replay(&kept, &shape, &config.limits, &mut subscriber) {
                Ok(()) => subscriber.announce(&status),
                Err(error) => subscriber.fail(recording::unreadable_spool(&error).into()),
            }
        };
        std::thread::Builder::new()
            .name("cgperf-replay".into())
            .spawn(replay)
            .map_err(Refusal::starved)?;
        Ok(Box::pin(stream))
    }
}

fn check_streamable(shape: &Shape) -> Result<(), Refusal> {
    let message = "a counting session takes no samples; stream it with --aggregates";
    (!shape.counting).then_some(()).ok_or_else(|| Cause::Unavailable.at("name", message))
}

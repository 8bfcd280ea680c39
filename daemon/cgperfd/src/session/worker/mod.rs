//! The thread that owns a running session. It does a round a few times a second, and between two
//! rounds whatever it is asked. It waits for nothing without a deadline.

mod memory;
mod publish;
mod reopening;
mod round;
mod start;
mod threads;
mod windows;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cgperf_history::Starvations;
use cgperf_pipeline::{Aggregator, Sink, Sums};
use cgperf_proto::{self as api, State};
use cgperf_record::Timestamp;
use tokio::sync::watch;

use memory::Memory;
pub use publish::set_counters;
pub use reopening::Pause;
use round::{Freshness, Schedule};
pub use start::{Restored, Start, sum_limits};

use super::live::Live;
use super::memory_use::MemoryMeter;
use super::starvation::StarvationMeter;
use super::{Environment, Progress, Published, Snapshot, Tap};
use crate::config::Config;
use crate::error::INTERNAL_ERROR;
use crate::loader::Reader;
use crate::sinks::Sinks;
use crate::sinks::history::{Accounts, Now, Windows};
use crate::sinks::recording::Kept;
use crate::sinks::stream::Subscriber;
use crate::source::{Attachment, InputHooks};

/// How long a stop waits for its last window to be written.
const LAST_WRITE: Duration = Duration::from_secs(3);
/// For how long a session that has ended waits for late names and for its history.
const LINGER_TIME: Duration = Duration::from_secs(600);

/// Each reply comes after a round, so it holds all that happened before the command.
pub enum Command {
    /// A batch is filling up.
    Wake,
    /// Some files are to be let go, so all samples so far must be named.
    Hurry,
    Refresh(Sender<()>),
    Snapshot(Sender<Snapshot>),
    AddTap(Weak<Tap>, Sender<Snapshot>),
    /// The reply says whether there was room for it.
    Subscribe(Box<Subscriber>, Sender<bool>),
    Kept(Sender<Option<Kept>>),
    /// Only for as long as its sender still waits.
    Pause(Weak<()>, Sender<Pause>),
    /// `done` is dropped once the end has been published.
    Stop {
        reason: String,
        done: Sender<()>,
    },
    /// `done` is dropped once the events are closed.
    Suspend {
        reason: String,
        done: Sender<()>,
    },
    Abandon,
}

struct Ending {
    state: State,
    reason: String,
    /// The channel of whoever waits for the end, which they learn of when this is dropped.
    _done: Option<Box<dyn Send>>,
}

pub struct Worker {
    env: Arc<Environment>,
    config: Arc<Config>,
    live: Live,
    /// The events are closed for a long while. That is the last of the session's gaps, and has no windows.
    is_suspended: bool,
    aggregator: Aggregator,
    sums: Arc<Sums>,
    sinks: Sinks,
    windows: Option<Windows>,
    taps: Vec<Weak<Tap>>,
    meter: StarvationMeter,
    /// For a session whose history keeps the memory of its cgroups.
    memory_meter: Option<MemoryMeter>,
    starvation: Arc<Starvations>,
    memory: Memory,
    schedule: Schedule,
    /// Up to when what has no time of its own has been read: counts, and throttling.
    read_until: Timestamp,
    /// Its sums have only the open window, and the rest is in the history.
    keeps_only_open_window: bool,
    /// How often it has forgotten its rows.
    generation: u64,
    status: api::Session,
    accounts: Accounts,
    /// `None` for a counting session, which names nothing.
    file_reader: Option<Arc<Reader>>,
    inbox: Receiver<Command>,
    progress: Arc<Progress>,
    published: watch::Sender<Arc<Published>>,
}

impl Worker {
    fn run(mut self) {
        let ending = catch_unwind(AssertUnwindSafe(|| {
            let ending = self.serve();
            self.settle(&ending);
            ending
        }));
        let ending = ending.unwrap_or_else(|_| self.abort());
        let kept = self.publish_end();
        *self.progress.busy_since.lock() = None;
        drop(ending);
        self.linger(kept.as_ref());
    }

    fn serve(&mut self) -> Ending {
        loop {
            *self.progress.busy_since.lock() = None;
            let command = self.inbox.recv_timeout(self.time_to_next_tick());
            *self.progress.busy_since.lock() = Some(Instant::now());
            let outcome = match command {
                // Commands without pause must not put off what is due.
                Ok(command) => self.obey(command).and_then(|()| self.tick()),
                Err(_) => self.tick(),
            };
            if let Err(ending) = outcome {
                return ending;
            }
        }
    }

    /// Does a round and publishes it, unless the session has come to its end.
    fn update(&mut self, freshness: Freshness) -> Result<(), Ending> {
        if let Some((state, reason)) = self.live.reason_to_end() {
            return Err(Ending { state, reason, _done: None });
        }
        self.round(freshness);
        self.publish();
        Ok(())
    }

    /// The same for a command. If the session ends instead, its `reply` is dropped only after that.
    fn update_for<T>(
        &mut self,
        reply: Sender<T>,
        answer: impl FnOnce(&mut Self) -> T,
    ) -> Result<(), Ending>
    where
        T: Send + 'static,
    {
        match self.update(Freshness::Now) {
            Ok(()) => drop(reply.send(answer(self))),
            Err(ending) => return Err(ending.awaited_by(reply)),
        }
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Result<(), Ending> {
        match command {
            Command::Wake => self.update(Freshness::Routine),
            Command::Hurry => {
                // Every session gets this when a profiled container ends, so it publishes nothing.
                self.round(Freshness::Named);
                Ok(())
            }
            Command::Refresh(reply) => self.update_for(reply, |_| ()),
            Command::Snapshot(reply) => self.update_for(reply, |worker| worker.snapshot()),
            Command::AddTap(tap, reply) => self.update_for(reply, |worker| {
                worker.taps.retain(|tap| tap.strong_count() > 0);
                worker.taps.push(tap);
                worker.snapshot()
            }),
            Command::Subscribe(subscriber, reply) => {
                self.update_for(reply, |worker| worker.subscribe(*subscriber))
            }
            Command::Kept(reply) => self.update_for(reply, |worker| {
                let kept = worker.sinks.spool.as_mut().map(|spool| spool.kept());
                worker.publish();
                kept
            }),
            Command::Pause(waiter, _) if waiter.strong_count() == 0 => Ok(()),
            Command::Pause(_, reply) => self.pause(&reply),
            Command::Suspend { reason, done } => {
                self.suspend(&reason);
                drop(done);
                Ok(())
            }
            Command::Stop { reason, done } => {
                let (state, reason) = self.live.reason_to_end().unwrap_or((State::Stopped, reason));
                Err(Ending { state, reason, _done: None }.awaited_by(done))
            }
            Command::Abandon => {
                Err(Ending { state: State::Stopped, reason: "it was removed".into(), _done: None })
            }
        }
    }

    fn subscribe(&mut self, mut subscriber: Subscriber) -> bool {
        if self.sinks.subscribers.len() >= self.config.limits.streams_per_session {
            return false;
        }
        subscriber.announce(&self.status);
        self.sinks.subscribe(subscriber);
        if let Some(attachment) = &self.live.attachment {
            self.sinks.inform(&attachment.input);
        }
        true
    }

    pub fn hooks(&self) -> InputHooks {
        InputHooks {
            owner: Some(self.memory.batch_owner()),
            windows: self.windows.as_ref().map(|windows| windows.grid.clone()),
            wants_each_sample: self.sinks.is_open(),
            wants_credentials: self.sinks.needs_credentials(),
        }
    }

    fn attach(&mut self, attachment: Attachment) {
        self.aggregator.resolver.processes = attachment.source.tracker.processes.clone();
        self.live.attach(attachment);
        self.read_until = cgperf_kernel::now();
        self.inspect(self.read_until, false);
    }

    /// Takes in all that the events have, and closes them.
    fn close_events(&mut self) {
        if self.live.attachment.is_some() {
            self.live.stop_events();
            self.round(Freshness::Final);
            self.live.detach();
        }
    }

    /// Every end comes through here, whatever its cause, so that the rows add up to the totals.
    fn settle(&mut self, Ending { state, reason, .. }: &Ending) {
        self.close_events();
        match state {
            State::Failed => tracing::error!(session = self.status.name, "ended: {reason}"),
            _ => tracing::info!(session = self.status.name, "ended: {reason}"),
        }
        let counted = self.live.counted(&self.sums);
        Arc::make_mut(&mut self.sums).settle(&counted);
        if let Some(spool) = &mut self.sinks.spool {
            spool.flush();
        }
        self.update_status();
        if let Some(windows) = &mut self.windows {
            self.env.catalog.catch_up();
            if !self.is_suspended {
                windows.close_early(Arc::make_mut(&mut self.sums), &self.accounts, Now::read());
            }
            windows.writer.wait_until_written(LAST_WRITE);
        }
        self.status.state = (*state).into();
        self.status.reason.clone_from(reason);
    }

    /// For when a round has panicked, and another might too.
    fn abort(&mut self) -> Ending {
        self.live.attachment = None;
        if let Some(windows) = &self.windows {
            windows
                .writer
                .count_as_dropped(self.sums.samples().saturating_sub(windows.closed_samples));
        }
        self.status.state = State::Failed.into();
        self.status.reason = INTERNAL_ERROR.into();
        Ending { state: State::Failed, reason: INTERNAL_ERROR.into(), _done: None }
    }

    /// Stays for as long as names may still come, or windows wait to be written.
    fn linger(mut self, kept: Option<&Kept>) {
        let deadline = Instant::now() + LINGER_TIME;
        let is_writing = |worker: &Self| {
            worker.windows.as_ref().is_some_and(|it| !it.writer.waiting().is_empty())
        };
        let mut is_unfinished = true;
        while is_unfinished && Instant::now() < deadline {
            is_unfinished = is_writing(&self) || !self.aggregator.resolver.late_files().is_empty();
            if is_unfinished {
                // Dropping any other command tells its sender that the session has ended.
                match self.inbox.recv_timeout(Duration::from_secs(1)) {
                    Ok(Command::Abandon) | Err(RecvTimeoutError::Disconnected) => break,
                    Ok(_) | Err(RecvTimeoutError::Timeout) => {}
                }
            }
            let began = cgperf_kernel::now();
            self.aggregator.name_late(&mut self.sums);
            self.file_reader.iter().for_each(|reader| reader.has_named(began));
            self.publish_ended(kept.cloned());
        }
        drop(self);
        cgperf_kernel::release_free_memory();
    }
}

impl Ending {
    fn awaited_by<T: Send + 'static>(self, reply: Sender<T>) -> Self {
        Self { _done: Some(Box::new(reply)), ..self }
    }
}

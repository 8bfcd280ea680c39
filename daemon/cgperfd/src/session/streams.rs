//! A session's samples, one by one: live, or replayed from its spool.

use std::io;
use std::sync::{Arc, Weak};

use cgperf_pipeline::gather::BoundFilter;
use cgperf_pipeline::{Schema, Sink, SumLimits, Sums};
use cgperf_profile::Counter;
use cgperf_proto as api;
use tokio::sync::OwnedSemaphorePermit;

use super::worker::Command;
use super::{Environment, Session, replay};
use crate::budget::{Priority, Use};
use crate::error::{Cause, Error};
use crate::loader::RecordedFiles;
use crate::sinks::recording::{Kept, unreadable_spool};
use crate::sinks::stream::{Queue, SampleStream, Subscriber, WhenFull};
use crate::source::recorded::Destination;

const REPLAY_QUEUE_BYTES: usize = 4 << 20;

impl Session {
    fn too_many_streams(&self) -> Error {
        let most = self.config.limits.streams_per_session;
        Cause::Limit.at(
            "name",
            format!(
                "the session `{}` has {most} streams; close one, or raise \
                 limits.streams_per_session",
                self.name
            ),
        )
    }

    /// For aggregates, a replay or an export, which count for as long as the result is held.
    pub fn admit_reader(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.readers.clone().try_acquire_owned().map_err(|_| self.too_many_streams())
    }

    /// Where the programs of its kept samples are.
    pub fn recorded_files(&self) -> Option<Arc<RecordedFiles>> {
        match &self.imported {
            Some(samples) => Some(samples.files.clone()),
            None => Some(self.kept(&|| true).ok()?.0.files),
        }
    }

    /// Its kept samples so far. An import's can take long, so a caller must be an admitted reader.
    pub fn kept(&self, proceeds: &dyn Fn() -> bool) -> Result<(Kept, api::Session), Error> {
        let (kept, state) = match (&self.imported, self.ask(Command::Kept, proceeds)?) {
            (Some(samples), _) => {
                (samples.kept(&self.config, || *self.is_removed.borrow() || !proceeds())?, "keeps")
            }
            (None, Some(kept)) => (kept, "keeps"),
            (None, None) => (self.last_words()?.kept, "has ended and kept"),
        };
        let message = || {
            format!(
                "the session `{}` {state} no samples; use `perfctl report`, or start one with \
                 --keep-samples",
                self.name
            )
        };
        let kept = kept.ok_or_else(|| Cause::Precondition.at("name", message()))?;
        let mut status = self.status();
        status.accounting.get_or_insert_default().spool_dropped = kept.dropped;
        Ok((kept, status))
    }

    /// From this moment on or, once the session has ended, a replay of its kept samples.
    pub fn stream(
        &self,
        filter: Option<BoundFilter>,
        env: &Arc<Environment>,
    ) -> Result<SampleStream, Error> {
        check_streamable(&self.schema)?;
        if self.published().is_running() {
            let (subscriber, stream) =
                live_reader(&self.schema, filter.clone(), &self.config, env)?;
            let queue = Arc::downgrade(&subscriber.queue);
            match self.ask(|reply| Command::Subscribe(Box::new(subscriber), reply), &|| true)? {
                Some(true) => {
                    self.note_queue(queue);
                    return Ok(stream);
                }
                Some(false) => return Err(self.too_many_streams()),
                None => {}
            }
        }
        self.replay(filter, env)
    }

    fn note_queue(&self, queue: Weak<Queue>) {
        let mut queues = self.stream_queues.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(queue);
    }

    fn replay(
        &self,
        filter: Option<BoundFilter>,
        env: &Arc<Environment>,
    ) -> Result<SampleStream, Error> {
        let permit = self.admit_reader()?;
        let (kept, status) = self.kept(&|| true)?;
        if let Some(bound) = &filter {
            crate::plan::check_recorded_fields(&bound.filter, &self.schema, false)?;
        }
        let memory = env.budget.share(Use::Streams, Priority::Ordinary);
        let (mut subscriber, stream) =
            Subscriber::new(&self.schema, filter, REPLAY_QUEUE_BYTES, memory, WhenFull::Wait);
        self.note_queue(Arc::downgrade(&subscriber.queue));
        let (schema, env) = (self.schema.clone(), env.clone());
        let run = move || {
            let _permit = permit;
            subscriber.missed(
                status.accounting.as_ref().map_or(0, |accounting| accounting.spool_dropped),
            );
            subscriber.announce(&status);
            match replay(&kept, &schema, &env, &mut subscriber) {
                Ok(()) => subscriber.announce(&status),
                Err(error) => subscriber.fail(unreadable_spool(&error).into()),
            }
        };
        std::thread::Builder::new()
            .name("cgperf-replay".into())
            .spawn(run)
            .map_err(Error::out_of_resources)?;
        Ok(stream)
    }
}

/// Sends every kept sample to one reader, at that reader's pace.
fn replay(
    kept: &Kept,
    original: &Schema,
    env: &Environment,
    subscriber: &mut Subscriber,
) -> io::Result<()> {
    // The session has its sums already, so these fold at once.
    let mut sums =
        Sums::new(&replay::schema_of(kept, original), None, SumLimits { bytes: 0, cgroups: 0 });
    let mut memory = env.budget.share(Use::Sums, Priority::Ordinary);
    let queue = subscriber.queue.clone();
    let to = Destination { sums: &mut sums, memory: &mut memory, sink: subscriber };
    replay::play(kept, None, env, to, &|| queue.has_reader())?;
    subscriber.missed(sums.counters()[Counter::Malformed]);
    subscriber.flush();
    Ok(())
}

pub fn live_reader(
    schema: &Arc<Schema>,
    filter: Option<BoundFilter>,
    config: &crate::config::Config,
    env: &Environment,
) -> Result<(Subscriber, SampleStream), Error> {
    check_streamable(schema)?;
    if let Some(bound) = &filter {
        crate::plan::check_recorded_fields(&bound.filter, schema, true)?;
    }
    let memory = env.budget.share(Use::Streams, Priority::Ordinary);
    Ok(Subscriber::new(
        schema,
        filter,
        config.limits.stream_buffer.0 as usize,
        memory,
        WhenFull::Drop,
    ))
}

fn check_streamable(schema: &Schema) -> Result<(), Error> {
    if schema.counting {
        return Err(Cause::Precondition
            .at("name", "a counting session takes no samples; stream it with --aggregates"));
    }
    Ok(())
}

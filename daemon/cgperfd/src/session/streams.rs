//! A session's samples, one by one: live, or replayed from its spool.

use std::pin::Pin;

use cgperf_proto as api;
use tokio::runtime::Handle;

use super::live::Freshness;
use super::{Session, Work};
use crate::collect::BoundFilter;
use crate::digest::Sink;
use crate::error::{Cause, Error};
use crate::schema::Schema;
use crate::sinks::recording::{self, Kept};
use crate::sinks::stream::{Subscriber, WhenFull};

const REPLAY_QUEUE_BYTES: usize = 4 << 20;

pub type SampleStream = Pin<
    Box<dyn tokio_stream::Stream<Item = Result<api::StreamSamplesResponse, tonic::Status>> + Send>,
>;

impl Session {
    pub fn too_many_streams(&self) -> Error {
        let most = self.config.limits.streams_per_session;
        Cause::Limit.at("name", format!("the session `{}` has {most} streams; close one, or raise limits.streams_per_session", self.name))
    }

    fn kept_in(&self, work: &mut Work) -> Result<(Kept, api::Session), Error> {
        let spool = work.sinks.spool.as_mut().ok_or_else(|| {
            let state = if work.live.is_some() { "keeps" } else { "has ended and kept" };
            Cause::Precondition.at("name", format!("the session `{}` {state} no samples; use `perfctl report`, or start one with --keep-samples", self.name))
        })?;
        Ok((spool.kept(), work.status.clone()))
    }

    pub fn kept(&self) -> Result<(Kept, api::Session), Error> {
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        self.kept_in(work)
    }

    /// From this moment on or, once the session has ended, a replay of its kept samples.
    pub fn stream(&self, filter: Option<BoundFilter>) -> Result<SampleStream, Error> {
        check_streamable(&self.schema)?;
        let work = &mut *self.work.lock();
        self.round(work, Freshness::Now, None);
        let Some(live) = &work.live else { return self.replay(work, filter) };
        if work.sinks.subscribers.len() >= self.config.limits.streams_per_session {
            return Err(self.too_many_streams());
        }
        let (mut subscriber, stream) = live_reader(&self.schema, filter, &self.config.limits)?;
        subscriber.announce(&work.status);
        work.sinks.subscribe(subscriber);
        live.serve(&work.sinks);
        Ok(stream)
    }

    fn replay(&self, work: &mut Work, filter: Option<BoundFilter>) -> Result<SampleStream, Error> {
        let (kept, status) = self.kept_in(work)?;
        if let Some(bound) = &filter {
            crate::plan::check_recorded_fields(&bound.filter, &self.schema, false)?;
        }
        let reading =
            self.readers.clone().try_acquire_owned().map_err(|_| self.too_many_streams())?;
        let (mut subscriber, stream) = Subscriber::new(
            &self.schema,
            filter,
            REPLAY_QUEUE_BYTES,
            WhenFull::Wait(Handle::current()),
        );
        let (schema, config) = (self.schema.clone(), self.config.clone());
        let replay = move || {
            let _reading = reading;
            subscriber.missed(
                status.accounting.as_ref().map_or(0, |accounting| accounting.spool_dropped),
            );
            subscriber.announce(&status);
            match recording::replay(&kept, &schema, &config.limits, &mut subscriber) {
                Ok(()) => subscriber.announce(&status),
                Err(error) => subscriber.fail(recording::unreadable_spool(&error).into()),
            }
        };
        std::thread::Builder::new()
            .name("cgperf-replay".into())
            .spawn(replay)
            .map_err(Error::out_of_resources)?;
        Ok(Box::pin(stream))
    }
}

pub fn live_reader(
    schema: &std::sync::Arc<Schema>,
    filter: Option<BoundFilter>,
    limits: &crate::config::Limits,
) -> Result<(Subscriber, SampleStream), Error> {
    check_streamable(schema)?;
    filter
        .iter()
        .try_for_each(|bound| crate::plan::check_recorded_fields(&bound.filter, schema, true))?;
    let (subscriber, stream) =
        Subscriber::new(schema, filter, limits.stream_buffer.0 as usize, WhenFull::Drop);
    Ok((subscriber, Box::pin(stream)))
}

fn check_streamable(schema: &Schema) -> Result<(), Error> {
    let message = "a counting session takes no samples; stream it with --aggregates";
    (!schema.counting).then_some(()).ok_or_else(|| Cause::Precondition.at("name", message))
}

//! A session's samples from every host.

use cgperf_proto::{self as api, State};
use tonic::Streaming;

use super::feed::{Feed, Source};
use super::{Absence, Daemon, Fleet};
use crate::failure::Failure;

pub struct Arrival {
    pub message: api::StreamSamplesResponse,
    /// The connection was lost before it. Its `dropped` then has what was missed, if that is known.
    pub follows_break: bool,
}

struct Samples {
    request: api::StreamSamplesRequest,
    messages: Option<Streaming<api::StreamSamplesResponse>>,
    pending: Option<Arrival>,
    /// The session's start, and how many of its samples came before the stream or have been told of.
    accounted: (u64, u64),
}

fn progress(session: &api::Session) -> (u64, u64) {
    (session.start_unix_ns, session.accounting.as_ref().map_or(0, |it| it.samples))
}

impl Samples {
    async fn open(daemon: &Daemon, request: api::StreamSamplesRequest) -> Result<Self, Failure> {
        let mut messages = daemon.rpc().stream_samples(request.clone()).await?.into_inner();
        let message = messages.message().await?.unwrap_or_default();
        let session = message.session.clone().unwrap_or_default();
        // A replay starts with the first sample.
        let accounted = if session.state() == State::Running {
            progress(&session)
        } else {
            (session.start_unix_ns, message.dropped)
        };
        let request = api::StreamSamplesRequest { name: session.name, start: None, ..request };
        Ok(Self {
            request,
            messages: Some(messages),
            pending: Some(Arrival { message, follows_break: false }),
            accounted,
        })
    }
}

impl Source for Samples {
    type Item = Arrival;

    async fn next(&mut self) -> Result<Option<Arrival>, Failure> {
        let (None, Some(messages)) = (&self.pending, &mut self.messages) else {
            return Ok(self.pending.take());
        };
        let Some(message) = messages.message().await? else { return Ok(None) };
        self.accounted.1 +=
            message.dropped + message.batch.as_ref().map_or(0, |batch| batch.samples.len() as u64);
        Ok(Some(Arrival { message, follows_break: false }))
    }

    async fn resume(&mut self, daemon: &Daemon) -> Result<(), Failure> {
        let (mut session, before) = (daemon.get(&self.request.name).await?, self.accounted);
        self.messages = None;
        if session.state() == State::Running {
            *self = Self::open(daemon, self.request.clone()).await?;
            session =
                self.pending.take().and_then(|first| first.message.session).unwrap_or(session);
        }
        let (start, samples) = progress(&session);
        let is_known = start == before.0 && self.request.filter.trim().is_empty();
        let dropped = if is_known { samples.saturating_sub(before.1) } else { 0 };
        self.pending = Some(Arrival {
            message: api::StreamSamplesResponse { dropped, batch: None, session: Some(session) },
            follows_break: true,
        });
        Ok(())
    }
}

impl Fleet {
    /// With the session's name.
    pub async fn samples(
        &self,
        request: &api::StreamSamplesRequest,
    ) -> Result<(Feed<Arrival>, String), Failure> {
        let open = |daemon| async move {
            Samples::open(&daemon, request.clone()).await.map(|samples| (daemon, samples))
        };
        let sources =
            self.each(request.start.as_ref().map_or(Absence::IsNormal, Absence::of), open).await?;
        let name = sources
            .first()
            .map(|(_, (_, samples))| samples.request.name.clone())
            .unwrap_or_default();
        Ok((Feed::new(self, sources), name))
    }
}

//! Samples and tables on their way to clients.

mod code;
mod samples;
mod table;

use std::sync::Arc;

use cgperf_filter::Context;
use cgperf_proto as api;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::Status;

use samples::BatchEncoder;
pub use table::table_parts;

use crate::collect::BoundFilter;
use crate::digest::{NamedSample, Resolver, Sink};
use crate::schema::Schema;

const MESSAGE_BYTES: usize = 512 << 10;
/// What a message costs apart from its samples.
const OVERHEAD_BYTES: usize = 2048;

type Message = Result<api::StreamSamplesResponse, Status>;

/// What to do when the reader's queue is full.
pub enum WhenFull {
    Drop,
    Wait(Handle),
}

/// One reader of samples. Its queue is bounded in bytes, and nothing it does delays anyone else.
pub struct Subscriber {
    pub accounting: api::StreamAccounting,
    schema: Arc<Schema>,
    filter: Option<BoundFilter>,
    when_full: WhenFull,
    queue: mpsc::UnboundedSender<(Message, Option<OwnedSemaphorePermit>)>,
    room: Arc<Semaphore>,
    message_bytes: usize,
    encoder: BatchEncoder,
    /// Dropped, and the reader has not been told yet.
    untold: u64,
    /// The session's losses when the reader last heard of them.
    told_losses: u64,
}

fn losses(session: &api::Session) -> u64 {
    let of = |it: &api::Accounting| {
        it.lost.wrapping_add(it.source_lost).wrapping_add(it.pmu_throttled + it.aux_truncated)
    };
    session.accounting.as_ref().map_or(0, of)
}

impl Subscriber {
    pub fn new(
        schema: &Arc<Schema>,
        filter: Option<BoundFilter>,
        queue_bytes: usize,
        when_full: WhenFull,
    ) -> (Self, impl Stream<Item = Message> + use<>) {
        let (queue, queued) = mpsc::unbounded_channel();
        let subscriber = Self {
            accounting: api::StreamAccounting::default(),
            schema: schema.clone(),
            filter,
            when_full,
            queue,
            room: Arc::new(Semaphore::new(queue_bytes)),
            message_bytes: MESSAGE_BYTES.min(queue_bytes / 4),
            encoder: BatchEncoder::default(),
            untold: 0,
            told_losses: 0,
        };
        (subscriber, UnboundedReceiverStream::new(queued).map(|(message, _room)| message))
    }

    pub fn is_gone(&self) -> bool {
        self.queue.is_closed()
    }

    pub fn needs_credentials(&self) -> bool {
        self.filter.as_ref().is_some_and(|bound| bound.filter.needs_credentials())
    }

    /// Queues what has been encoded. False, and the samples count as dropped, if there is no room.
    fn send(&mut self, session: Option<&api::Session>) -> bool {
        let encoder = std::mem::take(&mut self.encoder);
        let samples = encoder.samples();
        // One sample can be larger than a small queue, and must still get through an empty one.
        let (room, bytes) = (
            self.room.clone(),
            (encoder.bytes() + OVERHEAD_BYTES).min(self.message_bytes * 4) as u32,
        );
        let permit = match &self.when_full {
            WhenFull::Drop => room.try_acquire_many_owned(bytes).ok(),
            WhenFull::Wait(runtime) => runtime.block_on(room.acquire_many_owned(bytes)).ok(),
        };
        if permit.is_none() {
            self.missed(samples);
            return false;
        }
        self.accounting.sent += samples;
        let batch = (samples > 0).then(|| encoder.finish(&self.schema));
        let message = api::StreamSamplesResponse {
            dropped: std::mem::take(&mut self.untold),
            batch,
            session: session.cloned(),
        };
        self.queue.send((Ok(message), permit)).is_ok()
    }

    pub fn flush(&mut self) {
        if self.encoder.samples() > 0 || self.untold > 0 {
            self.send(None);
        }
    }

    /// Sends the session if it has lost samples since the reader last heard.
    pub fn tell_of_losses(&mut self, session: &api::Session) {
        if losses(session) != self.told_losses && self.send(Some(session)) {
            self.told_losses = losses(session);
        }
    }

    /// For the first and the last message, which go whether or not there is room.
    pub fn announce(&mut self, session: &api::Session) {
        self.told_losses = losses(session);
        let message = api::StreamSamplesResponse {
            dropped: std::mem::take(&mut self.untold),
            batch: None,
            session: Some(session.clone()),
        };
        let _ = self.queue.send((Ok(message), None));
    }

    pub fn fail(self, status: Status) {
        let _ = self.queue.send((Err(status), None));
    }
}

impl Sink for Subscriber {
    fn is_open(&self) -> bool {
        true
    }

    fn sample(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver) {
        if let Some(bound) = &self.filter {
            let context = Context {
                credentials: named.credentials,
                within: bound.within(named.task.cgroup.as_ref()),
            };
            if !bound.filter.accepts(named.sample, context) {
                // With no user to compare, the reader cannot be told that it did not match.
                let undecided = named.credentials.is_none() && bound.filter.needs_credentials();
                return self.missed(undecided.into());
            }
        }
        let is_stalled = || {
            matches!(self.when_full, WhenFull::Drop)
                && self.room.available_permits() < self.message_bytes + 2 * OVERHEAD_BYTES
        };
        if self.encoder.samples() == 0 && is_stalled() {
            return self.missed(1);
        }
        self.encoder.add(named, &self.schema, resolver);
        if self.encoder.bytes() >= self.message_bytes {
            self.send(None);
        }
    }

    fn missed(&mut self, samples: u64) {
        self.untold += samples;
        self.accounting.dropped += samples;
    }
}

//! Samples and tables on their way to clients.

mod code;
mod queue;
mod samples;
mod table;

use std::sync::Arc;

use cgperf_filter::Context;
use cgperf_pipeline::gather::BoundFilter;
use cgperf_proto as api;
use tonic::Status;

pub use queue::{Queue, SampleStream};

use samples::BatchEncoder;
pub use table::table_parts;

use crate::budget::Share;
use cgperf_pipeline::Schema;
use cgperf_pipeline::{NamedSample, Resolver, Sink};

const MESSAGE_BYTES: usize = 512 << 10;
/// What a message costs apart from its samples.
const OVERHEAD_BYTES: usize = 2048;

/// An encoder counts what its messages use, and their vectors and the allocator add to that.
fn in_memory(encoded_bytes: usize) -> usize {
    encoded_bytes + encoded_bytes / 2 + OVERHEAD_BYTES
}

/// What to do when the reader's queue is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    Drop,
    Wait,
}

/// One reader of samples. Its queue is bounded in bytes, and nothing it does delays anyone else.
pub struct Subscriber {
    pub accounting: api::StreamAccounting,
    schema: Arc<Schema>,
    filter: Option<BoundFilter>,
    when_full: WhenFull,
    pub queue: Arc<Queue>,
    /// The queue had no room when last asked. It is not asked again for each sample.
    is_stalled: bool,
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

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.queue.close();
    }
}

impl Subscriber {
    pub fn new(
        schema: &Arc<Schema>,
        filter: Option<BoundFilter>,
        queue_bytes: usize,
        memory: Share,
        when_full: WhenFull,
    ) -> (Self, SampleStream) {
        let queue = Queue::new(queue_bytes, memory);
        let subscriber = Self {
            accounting: api::StreamAccounting::default(),
            schema: schema.clone(),
            filter,
            when_full,
            queue: queue.clone(),
            is_stalled: false,
            message_bytes: MESSAGE_BYTES.min(queue_bytes / 4),
            encoder: BatchEncoder::default(),
            untold: 0,
            told_losses: 0,
        };
        (subscriber, SampleStream(queue))
    }

    pub fn is_gone(&self) -> bool {
        !self.queue.has_reader()
    }

    pub fn needs_credentials(&self) -> bool {
        self.filter.as_ref().is_some_and(|bound| bound.filter.needs_credentials())
    }

    /// Queues what has been encoded. False, and the samples count as dropped, if there is no room.
    fn send(&mut self, session: Option<&api::Session>) -> bool {
        let encoder = std::mem::take(&mut self.encoder);
        let samples = encoder.samples();
        let bytes = in_memory(encoder.bytes());
        if self.when_full == WhenFull::Wait {
            self.queue.wait_until_it_fits(bytes);
        } else if !self.queue.fits(bytes) {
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
        self.queue.push(Ok(message), bytes);
        true
    }

    pub fn flush(&mut self) {
        self.is_stalled = false;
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
        self.queue.push(Ok(message), 0);
    }

    pub fn fail(self, status: Status) {
        self.queue.push(Err(status), 0);
    }
}

impl Sink for Subscriber {
    fn is_open(&self) -> bool {
        true
    }

    fn sample(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver) {
        if let Some(bound) = &self.filter {
            let context = Context {
                comm: Some(&named.task.comm),
                fields: self.schema.fields_of(Some(named.event)),
                credentials: named.origin.credentials,
                within: bound.within(named.task.cgroup.as_ref()),
            };
            if !bound.filter.accepts(named.sample, context) {
                // With no user to compare, the reader cannot be told that it did not match.
                let undecided =
                    named.origin.credentials.is_none() && bound.filter.needs_credentials();
                return self.missed(undecided.into());
            }
        }
        if self.when_full == WhenFull::Drop && self.encoder.samples() == 0 {
            // A reader that catches up in the middle of a long round is noticed soon enough.
            if !self.is_stalled || self.untold.is_multiple_of(256) {
                self.is_stalled = !self.queue.fits(in_memory(self.message_bytes) + OVERHEAD_BYTES);
            }
            if self.is_stalled {
                return self.missed(1);
            }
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

//! The messages that wait for one reader.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use cgperf_proto as api;
use parking_lot::{Condvar, Mutex};
use tonic::Status;

use crate::budget::Share;

pub type Message = Result<api::StreamSamplesResponse, Status>;

struct Queued {
    message: Message,
    bytes: usize,
}

struct State {
    messages: VecDeque<Queued>,
    memory: Share,
    /// How many messages the reader has taken.
    taken: u64,
    waker: Option<Waker>,
    has_writer: bool,
    has_reader: bool,
}

pub struct Queue {
    most_bytes: usize,
    state: Mutex<State>,
    has_room: Condvar,
}

impl State {
    /// A queue may hold no more than the budget has left, so readers that are stuck always leave room
    /// for those that are not. An empty one takes any message.
    fn fits(&self, bytes: usize, most_bytes: usize) -> bool {
        let wanted = self.memory.bytes() + bytes;
        self.memory.bytes() == 0 || wanted <= most_bytes && wanted <= self.memory.room()
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl Queue {
    /// For a reader of a session that has been removed.
    pub const PATIENCE: Duration = Duration::from_secs(5);

    pub fn new(most_bytes: usize, memory: Share) -> Arc<Self> {
        let state = State {
            messages: VecDeque::new(),
            memory,
            taken: 0,
            waker: None,
            has_writer: true,
            has_reader: true,
        };
        Arc::new(Self { most_bytes, state: Mutex::new(state), has_room: Condvar::new() })
    }

    pub fn has_reader(&self) -> bool {
        self.state.lock().has_reader
    }

    pub fn fits(&self, bytes: usize) -> bool {
        self.state.lock().fits(bytes, self.most_bytes)
    }

    pub fn wait_until_it_fits(&self, bytes: usize) {
        let mut state = self.state.lock();
        self.has_room
            .wait_while(&mut state, |it| it.has_reader && !it.fits(bytes, self.most_bytes));
    }

    /// Whether or not it fits.
    pub fn push(&self, message: Message, bytes: usize) {
        let mut state = self.state.lock();
        if state.has_reader {
            let total = state.memory.bytes() + bytes;
            state.memory.set(total);
            state.messages.push_back(Queued { message, bytes });
            state.wake();
        }
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.has_writer = false;
        state.wake();
    }

    /// Drops the samples that wait. The reader is told how many they were, before the last message.
    pub fn discard_samples(&self) {
        let mut state = self.state.lock();
        let mut dropped = 0;
        let mut kept = VecDeque::new();
        for Queued { message, .. } in std::mem::take(&mut state.messages) {
            let Ok(mut response) = message else {
                kept.push_back(Queued { message, bytes: 0 });
                continue;
            };
            dropped +=
                response.dropped + response.batch.take().map_or(0, |it| it.samples.len() as u64);
            if response.session.is_some() {
                response.dropped = std::mem::take(&mut dropped);
                kept.push_back(Queued { message: Ok(response), bytes: 0 });
            }
        }
        if dropped > 0 {
            kept.push_back(Queued {
                message: Ok(api::StreamSamplesResponse { dropped, ..Default::default() }),
                bytes: 0,
            });
        }
        state.messages = kept;
        state.memory.set(0);
    }

    /// Ends a replay, which would else wait with the session's files open.
    fn dismiss_writer(&self) {
        let mut state = self.state.lock();
        if state.has_writer {
            state.messages.push_back(Queued {
                message: Err(crate::error::Error::left_behind().into()),
                bytes: 0,
            });
            state.has_reader = false;
            self.has_room.notify_one();
        }
    }

    /// For the stream of a session that has been removed. A reader that keeps reading gets everything.
    pub async fn discard_once_stuck(queue: std::sync::Weak<Self>) {
        let mut last_seen = None;
        while let Some(queue) = queue.upgrade() {
            let taken = Some(queue.state.lock().taken);
            if taken == last_seen {
                queue.discard_samples();
                return queue.dismiss_writer();
            }
            last_seen = taken;
            drop(queue);
            tokio::time::sleep(Self::PATIENCE).await;
        }
    }
}

/// The reader's end.
pub struct SampleStream(pub(super) Arc<Queue>);

impl tokio_stream::Stream for SampleStream {
    type Item = Message;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Message>> {
        let mut state = self.0.state.lock();
        let Some(Queued { message, bytes }) = state.messages.pop_front() else {
            state.waker = Some(context.waker().clone());
            return if state.has_writer { Poll::Pending } else { Poll::Ready(None) };
        };
        let left = state.memory.bytes() - bytes;
        state.memory.set(left);
        state.taken += 1;
        self.0.has_room.notify_one();
        Poll::Ready(Some(message))
    }
}

impl Drop for SampleStream {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.has_reader = false;
        state.messages = VecDeque::new();
        state.memory.set(0);
        self.0.has_room.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use tokio_stream::StreamExt;

    use super::*;
    use crate::budget::{Budget, MemoryLimits, Priority, Use};

    const MIB: usize = 1 << 20;

    fn budget() -> Arc<Budget> {
        Budget::new(MemoryLimits { whole: 400 * MIB, sums: 0, symbols: 0, declared_sums: 0 })
    }

    fn of_samples(count: usize) -> Message {
        let batch =
            api::SampleBatch { samples: vec![api::Sample::default(); count], ..Default::default() };
        Ok(api::StreamSamplesResponse { batch: Some(batch), ..Default::default() })
    }

    #[test]
    fn stuck_readers_share_a_quarter_of_the_memory_and_leave_room_for_one_more() {
        let budget = budget();
        let queues: Vec<_> = (0..10)
            .map(|_| Queue::new(64 * MIB, budget.share(Use::Streams, Priority::Ordinary)))
            .collect();
        for _ in 0..64 {
            for queue in queues[..9].iter().filter(|queue| queue.fits(MIB)) {
                queue.push(of_samples(1), MIB);
            }
        }
        assert_eq!(budget.used(Use::Streams), 90 * MIB);
        queues[9].push(of_samples(1), MIB);
        assert!(queues[9].fits(MIB));
        drop(queues);
        assert_eq!(budget.used(Use::Streams), 0);
    }

    #[tokio::test]
    async fn a_reader_is_told_of_every_sample_that_was_discarded() {
        let budget = budget();
        let queue = Queue::new(64 * MIB, budget.share(Use::Streams, Priority::Ordinary));
        queue.push(of_samples(3), MIB);
        queue.push(of_samples(4), MIB);
        let last = api::StreamSamplesResponse {
            dropped: 5,
            batch: None,
            session: Some(Default::default()),
        };
        queue.push(Ok(last.clone()), 0);
        queue.close();
        queue.discard_samples();
        assert_eq!(budget.used(Use::Streams), 0);
        let rest: Vec<_> = SampleStream(queue).map(Result::unwrap).collect().await;
        assert_eq!(rest, [api::StreamSamplesResponse { dropped: 12, ..last }]);
    }
}

//! Everyone who wants to see a session's samples one by one.

pub mod history;
pub mod recording;
pub mod stream;

use std::sync::atomic::Ordering;

use cgperf_proto as api;

use crate::collect::SessionInput;
use crate::digest::{NamedSample, Resolver, Sink};
use crate::sinks::recording::Spool;
use crate::sinks::stream::Subscriber;

#[derive(Default)]
pub struct Sinks {
    pub subscribers: Vec<Subscriber>,
    pub spool: Option<Spool>,
    subscribed: u64,
    /// By streams that have closed.
    dropped_earlier: u64,
}

impl Sinks {
    pub fn with_spool(spool: Option<Spool>) -> Self {
        Self { spool, ..Self::default() }
    }

    pub fn subscribe(&mut self, mut subscriber: Subscriber) {
        self.subscribed += 1;
        subscriber.accounting.id = self.subscribed;
        self.subscribers.push(subscriber);
    }

    /// Tells the collectors what to keep of each sample.
    pub fn inform(&self, input: &SessionInput) {
        input.wants_points.store(self.is_open(), Ordering::Relaxed);
        input
            .wants_credentials
            .store(self.subscribers.iter().any(Subscriber::needs_credentials), Ordering::Relaxed);
    }

    /// Sends what has been encoded, and forgets readers that have left.
    pub fn flush_streams(&mut self) {
        let gone = self.subscribers.extract_if(.., |subscriber| subscriber.is_gone());
        self.dropped_earlier += gone.map(|subscriber| subscriber.accounting.dropped).sum::<u64>();
        self.subscribers.iter_mut().for_each(Subscriber::flush);
    }

    pub fn account(&self, accounting: &mut api::Accounting) {
        accounting.streams =
            self.subscribers.iter().map(|subscriber| subscriber.accounting).collect();
        accounting.stream_dropped = self.dropped_earlier
            + accounting.streams.iter().map(|stream| stream.dropped).sum::<u64>();
        accounting.spool_dropped = self.spool.as_ref().map_or(0, |spool| spool.dropped);
    }

    pub fn close_streams(&mut self, session: &api::Session) {
        for mut subscriber in self.subscribers.drain(..) {
            self.dropped_earlier += subscriber.accounting.dropped;
            subscriber.announce(session);
        }
    }
}

impl Sink for Sinks {
    fn is_open(&self) -> bool {
        self.spool.is_some() || !self.subscribers.is_empty()
    }

    fn sample(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver) {
        self.subscribers.iter_mut().for_each(|subscriber| subscriber.sample(named, resolver));
        self.spool.iter_mut().for_each(|spool| spool.sample(named, resolver));
    }

    fn missed(&mut self, samples: u64) {
        self.subscribers.iter_mut().for_each(|subscriber| subscriber.missed(samples));
        self.spool.iter_mut().for_each(|spool| spool.missed(samples));
    }
}

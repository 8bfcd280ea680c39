//! Where a session's samples go: streams and a recording see each one, and the history their sums.

pub mod history;
pub mod recording;
pub mod stream;

use std::sync::atomic::Ordering;

use cgperf_proto as api;

use crate::sinks::recording::Spool;
use crate::sinks::stream::Subscriber;
use cgperf_pipeline::gather::SessionInput;
use cgperf_pipeline::{NamedSample, Resolver, Sink};
use cgperf_profile::{Counter, Counters};

#[derive(Default)]
pub struct Sinks {
    pub subscribers: Vec<Subscriber>,
    pub spool: Option<Spool>,
    subscribed: u64,
    /// By streams that have closed.
    dropped_earlier: u64,
    /// What the spool had dropped when it closed, and why.
    closed_spool: (u64, Option<String>),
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
        input.wants_each_sample.store(self.is_open(), Ordering::Relaxed);
        input.wants_credentials.store(self.needs_credentials(), Ordering::Relaxed);
    }

    pub fn needs_credentials(&self) -> bool {
        self.subscribers.iter().any(Subscriber::needs_credentials)
    }

    /// Sends what has been encoded, and forgets readers that have left.
    pub fn flush_streams(&mut self) {
        let gone = self.subscribers.extract_if(.., |subscriber| subscriber.is_gone());
        self.dropped_earlier += gone.map(|subscriber| subscriber.accounting.dropped).sum::<u64>();
        self.subscribers.iter_mut().for_each(Subscriber::flush);
    }

    pub fn streams(&self) -> Vec<api::StreamAccounting> {
        self.subscribers.iter().map(|subscriber| subscriber.accounting).collect()
    }

    pub fn count(&self, counters: &mut Counters) {
        let of_open: u64 =
            self.subscribers.iter().map(|subscriber| subscriber.accounting.dropped).sum();
        counters[Counter::StreamDropped] = self.dropped_earlier + of_open;
        counters[Counter::SpoolDropped] =
            self.spool.as_ref().map_or(self.closed_spool.0, |spool| spool.dropped);
    }

    pub fn spool_trouble(&self) -> Option<&String> {
        self.spool.as_ref().map_or(&self.closed_spool.1, |spool| &spool.trouble).as_ref()
    }

    pub fn close_spool(&mut self) -> Option<recording::Kept> {
        let mut spool = self.spool.take()?;
        let kept = spool.kept();
        self.closed_spool = (spool.dropped, spool.trouble);
        Some(kept)
    }

    /// What they have dropped stays counted.
    pub fn take_subscribers(&mut self) -> Vec<Subscriber> {
        self.dropped_earlier +=
            self.subscribers.iter().map(|it| it.accounting.dropped).sum::<u64>();
        std::mem::take(&mut self.subscribers)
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

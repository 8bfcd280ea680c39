//! One sample with all that has been worked out about it, and those who want to see each.

use std::sync::Arc;

use cgperf_profile::Stack;
use cgperf_record::{RawRecord, Sample, Tid, Timestamp};

use crate::gather::BatchTask;
use crate::{DataPlace, EventLayout, ImageId, NamedTask, Resolver};

/// An amount of one of the session's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    /// An index into the schema's events.
    pub event: usize,
    pub value: u64,
}

pub struct NamedSample<'a> {
    pub raw: RawRecord<'a>,
    pub sample: &'a Sample<'a>,
    pub time: Timestamp,
    pub layout: &'a EventLayout,
    pub event: usize,
    pub task: &'a Arc<NamedTask>,
    /// Its thread, as the collector found it.
    pub origin: &'a BatchTask,
    pub image: ImageId,
    pub stack: &'a Stack,
    /// What each member of its group counted since the thread's previous sample, if that is known.
    pub counters: &'a [Count],
    pub data: DataPlace,
    /// For a wait: the thread that has the lock.
    pub holder: Option<Tid>,
}

impl NamedSample<'_> {
    /// What it adds to the sums.
    pub(crate) fn values(&self) -> impl Iterator<Item = Count> {
        let period = Count { event: self.event, value: self.sample.period.unwrap_or(1) };
        self.counters.iter().copied().chain((!self.layout.has_other_values()).then_some(period))
    }
}

/// Sees samples in time order.
pub trait Sink {
    fn is_open(&self) -> bool;
    fn sample(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver);
    /// Samples were kept that it will never be shown.
    fn missed(&mut self, samples: u64);
}

//! What particular sessions work out beyond plain sums.
//!
//! An analysis is one file with a type that has [`Analysis`] and [`Report`], and a line in [`for_schema`].
//! It owns its state, which is cloned when a reader still has the last snapshot.

mod branches;
mod group_deltas;
pub mod growth;
mod memory;
mod waits;

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Key, Profile, Query, Snapshot, Table};
use cgperf_record::{Tid, Timestamp};
use hashbrown::HashSet;

use crate::gather::{BatchTask, SchedulerEvent};
use crate::totals::{Row, Totals};
use crate::{Count, EventLayout, NamedSample, NamedTask, Resolver, Schema, Sink};

/// What an analysis is made from.
pub struct Setup<'a> {
    pub schema: &'a Arc<Schema>,
    /// The session's own, for counts that belong to no one thread.
    pub cgroup: Option<&'a CgroupPath>,
    /// The most that one profile may take.
    pub budget: usize,
}

/// Those that apply. The first to answer a query does.
pub fn for_schema(setup: &Setup<'_>) -> Vec<Box<dyn Analysis>> {
    let all = [
        group_deltas::GroupDeltas::new(setup).map(boxed),
        branches::Branches::new(setup).map(boxed),
        growth::Growth::new(setup).map(boxed),
        memory::Memory::new(setup).map(boxed),
        waits::Waits::new(setup).map(boxed),
    ];
    all.into_iter().flatten().collect()
}

fn boxed(analysis: impl Analysis + 'static) -> Box<dyn Analysis> {
    Box::new(analysis)
}

/// What an analysis may use while it works.
pub struct Context<'a> {
    pub schema: &'a Schema,
    pub totals: &'a mut Totals,
    pub resolver: &'a mut Resolver,
    pub sink: &'a mut dyn Sink,
}

/// A read of a group's counters.
pub struct GroupRead<'a> {
    pub cause: ReadCause,
    pub layout: &'a EventLayout,
    pub origin: &'a BatchTask,
    pub task: &'a Arc<NamedTask>,
    /// What each of the layout's reads rose by.
    pub deltas: &'a [u64],
    /// Records were lost since the previous read.
    pub after_loss: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadCause {
    /// A sample, which comes next.
    Sample,
    /// A sample that the filter rejected.
    RejectedSample,
    /// A context switch, a timer or an exit.
    NoSample,
}

/// What happens between samples, in time order with them.
pub enum Event<'a> {
    /// Threads that exited before `settled`, if that is given, have nothing more to come after this round.
    RoundBegins {
        settled: Option<Timestamp>,
    },
    GroupRead(GroupRead<'a>),
    Scheduler {
        tid: Tid,
        event: SchedulerEvent,
        time: Timestamp,
    },
    /// The sums are about to be read, and should hold all up to `time`. `members` are the target's
    /// threads, if they are known for that time.
    Checkpoint {
        time: Timestamp,
        members: Option<&'a HashSet<Tid>>,
    },
    Inspection(growth::Inspection<'a>),
    RoundEnds {
        has_lost_records: bool,
    },
    /// The session's events have been closed.
    Closed {
        time: Timestamp,
    },
}

/// Whether sinks get a sample at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    Now,
    /// The analysis sends it on itself.
    Later,
}

pub trait Analysis: Report + CloneAnalysis + Send + Sync {
    /// What it leaves in `counters` goes with the next sample.
    fn event(
        &mut self,
        _event: &Event<'_>,
        _counters: &mut Vec<Count>,
        _context: &mut Context<'_>,
    ) {
    }

    /// `row` is where the sample has been summed, unless the collector summed it.
    fn sample(
        &mut self,
        _named: &NamedSample<'_>,
        _row: Option<Row>,
        _context: &mut Context<'_>,
    ) -> Delivery {
        Delivery::Now
    }
}

/// What an analysis adds to reports. It overrides only what it has.
pub trait Report {
    /// Adds columns to the session's profile, before that has rows.
    fn prepare(&self, profile: Profile) -> Profile {
        profile
    }

    fn keys(&self) -> Vec<Key> {
        Vec::new()
    }

    /// `None` leaves the query to others.
    fn answer(
        &self,
        _totals: &Totals,
        _query: &Query,
        _since: Option<&mut Snapshot>,
    ) -> Option<Table> {
        None
    }

    /// What a reader of its answers should know.
    fn notes(&self) -> &[String] {
        &[]
    }

    /// Profiles of its own, which are then limited, renamed and emptied with the session's.
    fn profiles(&mut self) -> Vec<&mut Profile> {
        Vec::new()
    }

    /// All that it holds, its profiles included.
    fn bytes(&self) -> usize;

    /// Adds what waits for a sample that will not come. `counted` has the kernel's totals.
    fn settle(&mut self, _totals: &mut Totals, _counted: &[Option<u64>]) {}

    /// The part of an event's count that no sample carries.
    fn unattributed(&self, _totals: &Totals, _event: usize, _counted: Option<u64>) -> Option<u64> {
        None
    }
}

pub trait CloneAnalysis {
    fn cloned(&self) -> Box<dyn Analysis>;
}

impl<T: Analysis + Clone + 'static> CloneAnalysis for T {
    fn cloned(&self) -> Box<dyn Analysis> {
        Box::new(self.clone())
    }
}

impl Clone for Box<dyn Analysis> {
    fn clone(&self) -> Self {
        self.cloned()
    }
}

/// What was added after `since`, which is then brought up to date.
pub fn query_since(profile: &Profile, query: &Query, since: Option<&mut Snapshot>) -> Table {
    let before = since.map(|since| std::mem::replace(since, profile.snapshot()));
    profile.query(query, &before.unwrap_or_default())
}

//! One byte just beyond the end of a growing heap, watched until the heap has grown past it.
//!
//! Blocks that are soon freed write to it again and again, and then one that is kept does so last.

use cgperf_profile::RowId;
use cgperf_record::{Address, Pid, Timestamp};

use super::inspector::{Inspector, MAX_HITS};

/// The heap has left the byte behind when it has grown by so many pages without a write to it.
const QUIET_PAGES: u64 = 4;
/// A process that grows by this much elsewhere is not growing here.
const GROWTH_ELSEWHERE: u64 = 2 << 20;
const LONGEST_NS: u64 = 300_000_000_000;
/// Code that has written so often to one place reuses it, and what is kept there may be unwritten.
const REPEATED: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vote {
    /// With who touched a page nearby first.
    KeptBy {
        writer: RowId,
        toucher: RowId,
    },
    Unclear,
}

pub enum Progress {
    Waiting,
    /// Without a vote if nothing wrote to it.
    Over(Option<Vote>),
}

#[derive(Clone)]
pub struct Watch {
    pub pid: Pid,
    pub address: Address,
    toucher: RowId,
    began: Timestamp,
    /// Those of other processes too, since the kernel's limit is on all.
    hits: u32,
    /// Each with its number of writes, the latest last.
    writers: Vec<(RowId, u32)>,
    /// Where the heap ended after the last write.
    quiet_from: Option<Address>,
    /// When it was seen to have grown past.
    passed: Option<Timestamp>,
    /// The heap's end, and the process's size when that last moved.
    frontier: (Address, u64),
    is_spoilt: bool,
}

impl Watch {
    pub fn new(pid: Pid, address: Address, toucher: RowId, began: Timestamp, size: u64) -> Self {
        let (hits, writers, quiet_from, passed, is_spoilt) = Default::default();
        let frontier = (Address(0), size);
        Self {
            pid,
            address,
            toucher,
            began,
            hits,
            writers,
            quiet_from,
            passed,
            frontier,
            is_spoilt,
        }
    }

    pub fn note_write(&mut self, pid: Pid, writer: RowId) {
        self.hits += 1;
        if pid == self.pid {
            let earlier = self.writers.extract_if(.., |(row, _)| *row == writer).last();
            self.writers.push((writer, 1 + earlier.map_or(0, |(_, writes)| writes)));
            (self.quiet_from, self.passed) = (None, None);
        }
    }

    /// It ends without a vote.
    pub fn spoil(&mut self) {
        self.is_spoilt = true;
    }

    fn vote(&self) -> Option<Vote> {
        let &(writer, writes) = self.writers.last()?;
        let kept = Vote::KeptBy { writer, toucher: self.toucher };
        Some(if writes < REPEATED { kept } else { Vote::Unclear })
    }

    /// All writes before `complete` have been noted, and it is about `now`.
    pub fn review(&mut self, complete: Timestamp, now: Timestamp, by: &dyn Inspector) -> Progress {
        if self.is_spoilt {
            return Progress::Over(None);
        }
        if self.hits >= MAX_HITS.into() {
            return Progress::Over(self.vote().map(|_| Vote::Unclear));
        }
        if self.passed.is_some_and(|time| time <= complete) {
            return Progress::Over(self.vote());
        }
        let (frontier, size) = (by.frontier(self.pid, self.address), by.anonymous_bytes(self.pid));
        let Some(frontier) = frontier.filter(|_| size > 0) else { return Progress::Over(None) };
        if frontier > self.frontier.0 {
            self.frontier = (frontier, size);
        }
        if frontier > self.address {
            let from = *self.quiet_from.get_or_insert(frontier);
            if frontier.0 >= from.0 + QUIET_PAGES * by.page_bytes() {
                self.passed.get_or_insert(now);
            }
        }
        let is_idle =
            size > self.frontier.1 + GROWTH_ELSEWHERE || now.0 > self.began.0 + LONGEST_NS;
        if is_idle && self.passed.is_none() { Progress::Over(None) } else { Progress::Waiting }
    }
}

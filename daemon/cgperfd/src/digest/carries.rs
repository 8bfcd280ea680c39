//! What each thread has counted since its last sample, while it waits for the next.

use std::sync::Arc;

use cgperf_profile::{Labels, Stack};
use cgperf_record::{Tid, Timestamp};
use hashbrown::HashMap;

use super::NamedTask;
use super::ledger::Ledger;

pub const UNATTRIBUTED: &str = cgperf_profile::Frame::UNATTRIBUTED;
pub const FILTERED: &str = "[filtered]";

/// A thread and its time of birth, since tids are reused.
pub type ThreadKey = (Tid, Timestamp);

#[derive(Clone)]
pub struct Carry {
    pub task: Arc<NamedTask>,
    /// One for each of the session's events.
    pub values: Vec<u64>,
}

impl Carry {
    /// Adds the counts under a stack of one frame that says why they have no sample.
    pub fn book(&self, ledger: &mut Ledger, stack: &Stack) {
        for (event, &value) in self.values.iter().enumerate().filter(|(_, value)| **value != 0) {
            let account = ledger.account(event, &self.task, stack, None, Labels::default());
            ledger.add(account, 0, [(event, value)]);
        }
    }

    /// What undoes its booking.
    pub fn negated(&self) -> Self {
        Self {
            task: self.task.clone(),
            values: self.values.iter().map(|value| value.wrapping_neg()).collect(),
        }
    }
}

pub struct Carries {
    by_thread: HashMap<ThreadKey, Carry>,
    /// For each event, all that samples have carried, whether or not the filter kept them.
    pub claimed: Vec<u64>,
    pub unattributed: Stack,
}

impl Carries {
    pub fn new(events: usize) -> Self {
        Self {
            by_thread: HashMap::new(),
            claimed: vec![0; events],
            unattributed: Stack::placeholder(UNATTRIBUTED),
        }
    }

    pub fn add(
        &mut self,
        thread: ThreadKey,
        task: &Arc<NamedTask>,
        rises: impl Iterator<Item = (usize, u64)>,
    ) {
        let empty = || Carry { task: task.clone(), values: vec![0; self.claimed.len()] };
        let carry = self.by_thread.entry(thread).or_insert_with(empty);
        if !Arc::ptr_eq(&carry.task, task) {
            carry.task = task.clone();
        }
        rises
            .for_each(|(event, rise)| carry.values[event] = carry.values[event].wrapping_add(rise));
    }

    /// Moves what the thread carries into a sample's own `counts`.
    pub fn claim(&mut self, thread: ThreadKey, counts: &mut [(usize, u64)]) {
        let mut carry = self.by_thread.get_mut(&thread);
        for (event, count) in counts {
            *count = count.wrapping_add(
                carry.as_mut().map_or(0, |carry| std::mem::take(&mut carry.values[*event])),
            );
            self.claimed[*event] = self.claimed[*event].wrapping_add(*count);
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = ThreadKey> {
        self.by_thread.keys().copied()
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Carry> {
        self.by_thread.values()
    }

    /// Books the carries of threads for which no next sample is to come.
    pub fn abandon(&mut self, ledger: &mut Ledger, is_over: impl Fn(ThreadKey) -> bool) {
        self.by_thread
            .extract_if(|thread, _| is_over(*thread))
            .for_each(|(_, carry)| carry.book(ledger, &self.unattributed));
    }
}

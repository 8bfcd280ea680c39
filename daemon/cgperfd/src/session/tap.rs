//! A session's sums, interval by interval.

use std::collections::VecDeque;
use std::sync::Arc;

use cgperf_history::Starvations;
use cgperf_pipeline::Sums;
use cgperf_profile::{Query, Table, Value};
use cgperf_proto as api;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::worker::Command;
use super::{Session, describe_memory, describe_starvation};
use crate::budget::Share;
use crate::error::{Cause, Error};

/// What is held for a reader that has stalled, before it folds into `[other]`.
const MAX_PENDING_ROWS: usize = 100_000;

pub struct Interval {
    pub table: Table,
    /// With the times and the accounting of just this interval.
    pub within: api::Session,
    pub so_far: api::Session,
}

/// Sums as they were when the session forgot their rows.
struct Forgotten {
    generation: u64,
    sums: Arc<Sums>,
}

/// What the worker has for a tap.
#[derive(Default)]
struct Mailbox {
    forgotten: VecDeque<Forgotten>,
    starvation: Starvations,
}

/// Where the reader has got to.
struct Position {
    since: cgperf_profile::Snapshot,
    /// The session as it was when the interval began.
    before: api::Session,
    /// From rows that the session has forgotten.
    pending: Option<Table>,
    memory: Share,
}

/// One reader of intervals. Its queries never run on the worker.
pub struct Tap {
    query: Query,
    mailbox: Mutex<Mailbox>,
    position: Mutex<Position>,
    runtime: Handle,
}

impl Tap {
    pub(super) fn add_starvation(&self, rises: &Starvations) {
        self.mailbox.lock().starvation.merge(rises);
    }

    /// The rest of those rows is taken at once, so that a slow reader does not keep them all.
    pub(super) fn add_forgotten(self: &Arc<Self>, generation: u64, sums: &Arc<Sums>) {
        self.mailbox.lock().forgotten.push_back(Forgotten { generation, sums: sums.clone() });
        let tap = self.clone();
        self.runtime.spawn_blocking(move || tap.take_forgotten(&mut tap.position.lock(), u64::MAX));
    }

    fn take(&self, position: &mut Position, sums: &Sums) -> Table {
        let mut table = sums.query(&self.query, Some(&mut position.since));
        if let Some(pending) = position.pending.take() {
            table.merge(pending);
        }
        position.memory.set(position.since.bytes() + table.bytes());
        table
    }

    fn take_forgotten(&self, position: &mut Position, before_generation: u64) {
        loop {
            let next =
                self.mailbox.lock().forgotten.pop_front_if(|it| it.generation < before_generation);
            let Some(Forgotten { sums, .. }) = next else { return };
            let mut table = self.take(position, &sums);
            if table.rows.len() > MAX_PENDING_ROWS || position.memory.room() == 0 {
                table.remarks.folded = table.sum().samples;
                for row in &mut table.rows {
                    row.total = row.total.as_ref().map(|_| row.own.clone());
                }
                table.regroup(table.keys.clone(), |cells| {
                    Some(vec![Value::OTHER.into(); cells.len()])
                });
            }
            position.memory.set(table.bytes());
            position.pending = Some(table);
            position.since = Default::default();
        }
    }
}

impl Session {
    /// Unless `from_now`, the first interval begins at the session's own start if it can.
    pub fn tap(&self, query: Query, from_now: bool, memory: Share) -> Result<Arc<Tap>, Error> {
        if self.schema.is_of_growth() {
            let message = "`retained` is a level, which has no intervals; use `perfctl report` or `perfctl record`";
            return Err(Cause::Invalid.at("", message));
        }
        let position = Position {
            since: Default::default(),
            before: Default::default(),
            pending: None,
            memory,
        };
        let tap = Arc::new(Tap {
            query,
            mailbox: Mutex::default(),
            position: Mutex::new(position),
            runtime: Handle::current(),
        });
        let mut position = tap.position.lock();
        let snapshot =
            match self.ask(|reply| Command::AddTap(Arc::downgrade(&tap), reply), &|| true)? {
                Some(snapshot) => snapshot,
                None => self.last_words()?.snapshot,
            };
        if from_now || snapshot.keeps_only_open_window {
            tap.take(&mut position, &snapshot.sums);
            position.before = snapshot.status;
        } else {
            tap.add_starvation(&snapshot.starvation);
        }
        drop(position);
        Ok(tap)
    }

    pub fn next_interval(&self, tap: &Tap) -> Result<Interval, Error> {
        // Locked first, so that no later rows are taken before these.
        let position = &mut *tap.position.lock();
        let snapshot = self.snapshot(&|| true)?;
        let starvation = std::mem::take(&mut tap.mailbox.lock().starvation);
        tap.take_forgotten(position, snapshot.generation);
        let mut table = tap.take(position, &snapshot.sums);
        snapshot.finish_table(&mut table);

        let before = std::mem::replace(&mut position.before, snapshot.status.clone());
        let mut within = snapshot.status_for_table();
        within.start_unix_ns += before.elapsed_ns;
        within.elapsed_ns = within.elapsed_ns.saturating_sub(before.elapsed_ns);
        within.gaps.retain(|gap| !before.gaps.contains(gap));
        within.accounting.get_or_insert_default().subtract(&before.accounting.unwrap_or_default());
        let starvation = snapshot.starvation_for(&tap.query, &starvation);
        (within.cpu, within.memory) =
            (describe_starvation(&starvation), describe_memory(&starvation));
        Ok(Interval { table, within, so_far: snapshot.status })
    }
}

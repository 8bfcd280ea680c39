//! A batch in the worker's hands, whose tasks and rows are named when first needed.

use std::sync::Arc;

use cgperf_profile::Stack;
use cgperf_record::Timestamp;

use super::detail::DetailWords;
use super::ledger::Account;
use super::{ImageId, NamedTask, Resolver};
use crate::collect::batch::Batch;
use crate::schema::EventLayout;

/// A recording's clock can jump ahead, and must not pin a batch for good.
const MAX_ROUNDS_HELD: u32 = 8;
const MAX_ACCOUNTS_EXPECTED: usize = 1 << 12;

pub struct Held {
    pub batch: Batch,
    /// The points that have not had their turn, by index.
    pub waiting: Vec<u32>,
    rounds: u32,
    tasks: Vec<Option<(Arc<NamedTask>, ImageId)>>,
    stacks: Vec<Option<Stack>>,
    /// For rows whose samples all go to one account.
    pub accounts: Vec<Option<Account>>,
    /// For the others.
    pub detailed_accounts: hashbrown::HashMap<(u32, DetailWords), Account>,
}

impl Held {
    pub fn new(batch: Batch) -> Self {
        let (tasks, stacks, accounts, detailed_accounts) = Default::default();
        Self {
            waiting: (0..batch.points.len() as u32).collect(),
            batch,
            rounds: 0,
            tasks,
            stacks,
            accounts,
            detailed_accounts,
        }
    }

    /// Names do not outlast a round, since caches are swept in between.
    pub fn begin_round(&mut self) {
        self.rounds += 1;
        self.detailed_accounts.clear();
        self.tasks = vec![None; self.batch.tasks.len()];
        self.stacks = vec![None; self.batch.rows.len()];
        self.accounts = vec![None; self.batch.rows.len()];
    }

    /// Takes out the points up to `horizon`.
    pub fn release(&mut self, horizon: Timestamp, mut visit: impl FnMut(Timestamp, u32)) {
        let horizon = if self.rounds > MAX_ROUNDS_HELD { Timestamp::MAX } else { horizon };
        self.waiting.retain(|&point| {
            let time = self.batch.points[point as usize].time;
            if time <= horizon {
                visit(time, point);
            }
            time > horizon
        });
    }

    pub fn name_task(&mut self, task: u32, time: Timestamp, resolver: &mut Resolver) -> ImageId {
        let raw = &self.batch.tasks[task as usize];
        self.tasks[task as usize]
            .get_or_insert_with(|| (resolver.task(raw), resolver.image_of(&raw.task, time)))
            .1
    }

    pub fn name_sampled_tasks(&mut self, resolver: &mut Resolver) {
        for index in 0..self.batch.rows.len() {
            let row = &self.batch.rows[index];
            self.name_task(row.key.task, row.time, resolver);
        }
    }

    pub fn name_row(&mut self, index: u32, layout: &EventLayout, resolver: &mut Resolver) {
        if self.stacks[index as usize].is_none() {
            let row = self.batch.rows[index as usize].clone();
            let image = self.name_task(row.key.task, row.time, resolver);
            let chain = &self.batch.bytes[row.chain];
            let checked = layout
                .frame_pointer_limit
                .map(|limit| resolver.check_chain(image, chain, limit.into(), row.time));
            let chain = checked.as_deref().unwrap_or(chain);
            self.stacks[index as usize] =
                Some(resolver.stack(image, row.key.leaf, chain, row.time));
        }
    }

    pub fn remember_account(&mut self, key: (u32, DetailWords), account: Account) {
        if self.detailed_accounts.is_empty() {
            self.detailed_accounts.reserve(self.batch.points.len().min(MAX_ACCOUNTS_EXPECTED));
        }
        self.detailed_accounts.insert(key, account);
    }

    /// `None` before [`Self::name_task`].
    pub fn task(&self, task: u32) -> Option<&Arc<NamedTask>> {
        self.tasks[task as usize].as_ref().map(|(named, _)| named)
    }

    /// `None` before [`Self::name_row`].
    pub fn stack(&self, row: u32) -> Option<&Stack> {
        self.stacks[row as usize].as_ref()
    }
}

//! A batch in the worker's hands, whose tasks and rows are named when first needed.

use std::sync::Arc;

use cgperf_profile::Stack;
use cgperf_record::Timestamp;
use hashbrown::HashMap;

use crate::detail::DetailWords;
use crate::gather::Batch;
use crate::totals::Row;
use crate::{EventLayout, ImageId, NamedTask, Resolver};

/// A recording's clock can jump ahead, and must not pin a batch for good.
const MAX_ROUNDS_HELD: u32 = 8;

/// The place of a timed sample among all that are held.
#[derive(Clone, Copy)]
pub struct TimedRef {
    pub time: Timestamp,
    pub batch: u32,
    pub index: u32,
}

pub struct Held {
    pub batch: Batch,
    /// The timed samples that have not had their turn, by index.
    waiting: Vec<u32>,
    rounds: u32,
    tasks: Vec<Option<(Arc<NamedTask>, ImageId)>>,
    stacks: Vec<Option<Stack>>,
    /// The session's row for each of the batch's, where all of its samples go to one.
    pub rows: Vec<Option<Row>>,
    /// For the others.
    pub detailed_rows: HashMap<(u32, DetailWords), Row>,
}

impl Held {
    pub fn new(batch: Batch) -> Self {
        Self {
            waiting: (0..batch.timed.len() as u32).collect(),
            batch,
            rounds: 0,
            tasks: Vec::new(),
            stacks: Vec::new(),
            rows: Vec::new(),
            detailed_rows: HashMap::new(),
        }
    }

    /// Names do not outlast a round, since caches are swept in between.
    pub fn begin_round(&mut self) {
        self.rounds += 1;
        self.tasks = vec![None; self.batch.tasks.len()];
        self.stacks = vec![None; self.batch.rows.len()];
    }

    /// The session may have forgotten its rows since they were last used.
    pub fn forget_rows(&mut self) {
        self.detailed_rows.clear();
        self.rows = vec![None; self.batch.rows.len()];
    }

    pub fn is_done(&self) -> bool {
        let Batch { rows, overflow, counts, .. } = &self.batch;
        self.waiting.is_empty()
            && overflow.is_empty()
            && counts.is_empty()
            && rows.iter().all(|row| row.samples == 0)
    }

    /// Gives the timed samples up to `horizon` their turns. `batch` is its own number.
    pub fn release(&mut self, batch: u32, horizon: Timestamp, turns: &mut Vec<TimedRef>) {
        let horizon = if self.rounds > MAX_ROUNDS_HELD { Timestamp::MAX } else { horizon };
        self.waiting.retain(|&index| {
            let time = self.batch.timed[index as usize].time;
            if time <= horizon {
                turns.push(TimedRef { time, batch, index });
            }
            time > horizon
        });
    }

    pub fn name_task(&mut self, task: u32, time: Timestamp, resolver: &mut Resolver) -> ImageId {
        let raw = &self.batch.tasks[task as usize];
        let name = || (resolver.task(raw), resolver.image_of(&raw.task, time));
        self.tasks[task as usize].get_or_insert_with(name).1
    }

    pub fn name_sampled_tasks(&mut self, resolver: &mut Resolver) {
        for index in 0..self.batch.rows.len() {
            let row = &self.batch.rows[index];
            self.name_task(row.key.task, row.time, resolver);
        }
    }

    /// For the tasks that have been named.
    pub fn name_programs(&mut self, resolver: &mut Resolver) {
        for (raw, known) in self.batch.tasks.iter().zip(&mut self.tasks) {
            if let Some((named, _)) = known
                && let Some(with_program) = resolver.add_program(raw)
            {
                *named = with_program;
            }
        }
    }

    pub fn name_row(&mut self, index: u32, layout: &EventLayout, resolver: &mut Resolver) {
        if self.stacks[index as usize].is_some() {
            return;
        }
        let row = self.batch.rows[index as usize].clone();
        let image = self.name_task(row.key.task, row.time, resolver);
        let chain = &self.batch.bytes[row.chain];
        let checked = resolver.check(image, chain, layout, row.time);
        let chain = checked.as_deref().unwrap_or(chain);
        self.stacks[index as usize] = Some(resolver.stack(image, row.key.leaf, chain, row.time));
    }

    /// `None` before [`Self::name_task`].
    pub fn task(&self, task: u32) -> Option<&Arc<NamedTask>> {
        self.tasks[task as usize].as_ref().map(|(named, _)| named)
    }

    pub fn image(&self, task: u32) -> Option<ImageId> {
        self.tasks[task as usize].as_ref().map(|(_, image)| *image)
    }

    /// `None` before [`Self::name_row`].
    pub fn stack(&self, row: u32) -> Option<&Stack> {
        self.stacks[row as usize].as_ref()
    }
}

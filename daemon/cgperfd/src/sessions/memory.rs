//! Compares the budget's shares with what the process really has, and gives back what is free.

use std::sync::Arc;

use crate::budget::{Priority, Share, Use};
use crate::procfs;
use crate::session::Environment;

/// Less is not worth a walk over the heap.
const WORTH_RELEASING: usize = 2 << 20;
const TURNS_PER_REVIEW: u64 = 10;

pub struct MemoryWatch {
    env: Arc<Environment>,
    program: Share,
    /// The heap and the stacks before there was any session.
    at_start: usize,
    /// The least that no share has explained since memory was last given back.
    least_unexplained: usize,
    turns: u64,
}

impl MemoryWatch {
    pub fn new(env: &Arc<Environment>) -> Self {
        let mut watch = Self {
            env: env.clone(),
            program: env.budget.share(Use::Program, Priority::Declared),
            at_start: procfs::own_resident_memory().map_or(0, |it| it.anonymous as usize),
            least_unexplained: 0,
            turns: 0,
        };
        watch.reconcile();
        watch
    }

    /// Returns what no share explains.
    fn reconcile(&mut self) -> usize {
        let Some(resident) = procfs::own_resident_memory() else { return 0 };
        self.program.set(resident.in_files as usize + self.at_start);
        let budget = &self.env.budget;
        budget
            .reconcile((resident.in_files + resident.anonymous) as usize + budget.used(Use::Rings))
    }

    pub fn turn(&mut self) {
        self.turns += 1;
        let is_review = self.turns.is_multiple_of(TURNS_PER_REVIEW);
        if is_review {
            self.env.review_memory_limit();
        }
        self.env.loader.bytes();
        let unexplained = self.reconcile();
        self.least_unexplained = self.least_unexplained.min(unexplained);
        // A busy daemon would only fault it in again, so a little can wait.
        let worth_releasing =
            if is_review { WORTH_RELEASING } else { self.env.budget.limits().whole / 32 };
        if unexplained >= self.least_unexplained + worth_releasing {
            cgperf_kernel::release_free_memory();
            self.least_unexplained = self.reconcile();
        }
    }
}

//! A session's shares of the memory budget.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use cgperf_pipeline::gather::{Batch, InputOwner};
use cgperf_pipeline::{Aggregator, Sums};
use parking_lot::Mutex;

use super::Command;
use crate::budget::{Budget, Priority, Share, Use};

/// Fewer are not worth forgetting.
const FEW_NAMES_BYTES: usize = 2 << 20;

/// The collectors' view of the worker.
struct BatchOwner {
    commands: Sender<Command>,
    /// For the batches that they are filling.
    granted: Mutex<Share>,
}

impl InputOwner for BatchOwner {
    fn wake(&self) {
        let _ = self.commands.send(Command::Wake);
    }

    fn grant(&self, bytes: usize) -> bool {
        self.granted.lock().try_grow(bytes)
    }
}

pub struct Memory {
    /// The session keeps it after its worker has ended.
    pub sums: Arc<Mutex<Share>>,
    /// New rows fold, for want of memory that others have.
    pub is_short: bool,
    budget: Arc<Budget>,
    priority: Priority,
    batches: Share,
    names: Share,
    owner: Arc<BatchOwner>,
}

impl Memory {
    pub fn new(budget: &Arc<Budget>, priority: Priority, commands: Sender<Command>) -> Self {
        Self {
            sums: Arc::new(Mutex::new(budget.share(Use::Sums, priority))),
            is_short: false,
            budget: budget.clone(),
            priority,
            batches: budget.share(Use::Batches, priority),
            names: budget.share(Use::Names, priority),
            owner: Arc::new(BatchOwner {
                commands,
                granted: Mutex::new(budget.share(Use::Batches, priority)),
            }),
        }
    }

    pub fn batch_owner(&self) -> Arc<dyn InputOwner> {
        self.owner.clone()
    }

    pub fn take_batches(&mut self, batches: &[Batch]) {
        self.batches.set(self.batches.bytes() + batches.iter().map(Batch::size).sum::<usize>());
        self.owner.granted.lock().set(0);
    }

    /// Lets the sums grow by what there is room for now.
    pub fn limit(&mut self, sums: &mut Sums) {
        let mut share = self.sums.lock();
        share.set(sums.bytes());
        let below_largest = self.budget.limits().largest_sums().saturating_sub(share.bytes());
        self.is_short = sums.limit_growth(share.room().min(below_largest));
    }

    /// For the end of a round.
    pub fn account(&mut self, sums: &mut Sums, aggregator: &mut Aggregator) {
        self.limit(sums);
        self.batches.set(aggregator.batch_bytes());
        self.names.set(aggregator.resolver.bytes());
        if self.names.bytes() > FEW_NAMES_BYTES && self.names.room() == 0 {
            aggregator.resolver.forget_names();
            self.names.set(aggregator.resolver.bytes());
        }
    }

    pub fn shortage_note(&self) -> Option<String> {
        let limit = self.is_short.then(|| self.budget.limit_on_sums(self.priority))?;
        Some(format!(
            "New rows fold into [other], to keep within {limit}. Remove a session with `perfctl \
             rm`, or raise the limit."
        ))
    }
}

//! Tables read from files, within a byte budget.

use std::any::{Any, TypeId};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::CodeIdentity;

const ENTRY_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    Absent,
    TooLarge,
}

/// Filled outside the cache's lock, so that one large file delays only those who need it.
type Slot = Arc<OnceLock<Result<(Arc<dyn Any + Send + Sync>, AtomicUsize), Missing>>>;

#[derive(Default)]
pub struct Cache {
    pub budget: usize,
    entries: Mutex<HashMap<(CodeIdentity, TypeId), (Slot, Instant)>>,
}

fn size(slot: &Slot) -> usize {
    ENTRY_BYTES
        + slot
            .get()
            .and_then(|loaded| loaded.as_ref().ok())
            .map_or(0, |(_, bytes)| bytes.load(Relaxed))
}

impl Cache {
    pub fn new(budget: usize) -> Self {
        Self { budget, ..Self::default() }
    }

    /// `load` returns the table and its size.
    pub fn get<T: Any + Send + Sync>(
        &self,
        file: CodeIdentity,
        load: impl FnOnce() -> Result<(T, usize), Missing>,
    ) -> Result<Arc<T>, Missing> {
        let slot = {
            let mut entries = self.entries.lock();
            let (slot, used) = entries
                .entry((file, TypeId::of::<T>()))
                .or_insert_with(|| (Slot::default(), Instant::now()));
            *used = Instant::now();
            slot.clone()
        };
        let was_loaded = slot.get().is_some();
        let loaded =
            slot.get_or_init(|| load().map(|(table, bytes)| (Arc::new(table) as _, bytes.into())));
        if !was_loaded {
            self.keep_to_budget();
        }
        let (table, _) = loaded.as_ref().map_err(|missing| *missing)?;
        table.clone().downcast().map_err(|_| Missing::Absent)
    }

    /// For a table that reads more as it is used.
    pub fn resize<T: Any>(&self, file: CodeIdentity, bytes: usize) {
        let slot =
            self.entries.lock().get(&(file, TypeId::of::<T>())).map(|(slot, _)| slot.clone());
        if let Some(Ok((_, size))) = slot.as_ref().and_then(|slot| slot.get())
            && size.swap(bytes, Relaxed) != bytes
        {
            self.keep_to_budget();
        }
    }

    fn keep_to_budget(&self) {
        let mut entries = self.entries.lock();
        let mut by_use: Vec<_> =
            entries.iter().map(|(key, (slot, used))| (*used, key.clone(), size(slot))).collect();
        by_use.sort_by_key(|(used, ..)| std::cmp::Reverse(*used));
        let mut total = 0;
        for (newer, (_, key, size)) in by_use.into_iter().enumerate() {
            if newer > 0 && total + size > self.budget {
                entries.remove(&key);
            } else {
                total += size;
            }
        }
    }

    pub fn forget_unused_for(&self, time: Duration) {
        self.entries.lock().retain(|_, (_, used)| used.elapsed() < time);
    }

    pub fn bytes(&self) -> usize {
        self.entries.lock().values().map(|(slot, _)| size(slot)).sum()
    }
}

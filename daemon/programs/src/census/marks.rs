//! The table by which the daemon tells the program whom to copy.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use cgperf_kernel::bpf::{Map, SharedArray};
use cgperf_record::companion::mix;
use cgperf_record::{CgroupId, Pid};

const BUCKETS: usize = 1 << 14;
pub(super) const BUCKET_SHIFT: u32 = u64::BITS - BUCKETS.ilog2();
pub(super) const SLOTS: usize = 8;

/// It is the lowest bit of an entry, whose other bits are a key's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Skip = 0,
    Copy = 1,
}

/// A key that is marked for all of a process's threads in one cgroup, only ever with `Skip`.
pub fn process_key(pid: Pid, cgroup: CgroupId) -> u64 {
    mix([pid.0.into(), cgroup.0]) & !1
}

/// Only one thread may change it.
pub struct Marks(SharedArray);

impl Marks {
    pub(super) fn new() -> io::Result<Self> {
        SharedArray::new(SLOTS, BUCKETS).map(Self)
    }

    pub(super) fn map(&self) -> &Map {
        &self.0.map
    }

    fn slot_with(&self, key: u64, entry: u64) -> Option<&AtomicU64> {
        let bucket = self.0.entries().nth((key >> BUCKET_SHIFT) as usize)?;
        bucket.iter().find(|slot| slot.load(Ordering::Relaxed) & !1 == entry)
    }

    /// Returns whether there was room.
    pub fn set(&self, key: u64, mark: Mark) -> bool {
        let slot = self.slot_with(key, key).or_else(|| self.slot_with(key, 0));
        slot.inspect(|slot| slot.store(key | mark as u64, Ordering::Relaxed)).is_some()
    }

    pub fn remove(&self, key: u64) {
        self.slot_with(key, key).inspect(|slot| slot.store(0, Ordering::Relaxed));
    }
}

//! A class that is unloaded leaves its memory to another, whose methods can pass every check. So a
//! method is doubted if it was first seen after its sample, and classes were unloaded in between.

use std::sync::Arc;

use cgperf_record::Timestamp;
use hashbrown::HashMap;

use super::structs::Structs;
use crate::AppFrame;
use crate::memory::Reader;

const COUNTER: &[u8] = b"java.cls.unloadedClasses\0";
/// Where the count cannot be compared, a JVM that started or unloaded this lately may just have unloaded.
const LATELY_NS: u64 = 30_000_000_000;
const MAX_COUNTERS_BYTES: u64 = 256 << 10;
/// Offsets in the counters' prologue, and in each entry.
const FIRST_ENTRY: usize = 24;
const ENTRY_NAME: usize = 4;
const ENTRY_DATA: usize = 16;

#[derive(Default)]
pub(super) struct Unloading {
    /// The address of the JVM's count, which `-XX:-UsePerfData` does without.
    counter: Option<u64>,
    count: Option<u64>,
    loaded_at: Option<Timestamp>,
    /// When it was last found to have changed.
    noticed: Option<Timestamp>,
    /// It has exited, so what is known of its methods cannot be checked.
    doubts_all: bool,
    first_seen: HashMap<Arc<str>, Timestamp>,
}

/// Among those that `jstat` reads.
fn find_counter(structs: &Structs, reader: &Reader<'_>) -> Option<u64> {
    let start = structs.value("PerfMemory::_start", reader)?;
    let size = structs.value("PerfMemory::_top", reader)?.checked_sub(start)?;
    let counters = reader.bytes(start, size.min(MAX_COUNTERS_BYTES) as usize)?;
    let mut entry = counters.u32(FIRST_ENTRY)? as usize;
    loop {
        let name = counters.0.get(entry + counters.u32(entry + ENTRY_NAME)? as usize..)?;
        if name.starts_with(COUNTER) {
            return Some(start + entry as u64 + u64::from(counters.u32(entry + ENTRY_DATA)?));
        }
        entry += counters.u32(entry).filter(|&length| length > 0)? as usize;
    }
}

impl Unloading {
    pub fn new(structs: &Structs, loaded_at: Option<Timestamp>, reader: &Reader<'_>) -> Self {
        Self { counter: find_counter(structs, reader), loaded_at, ..Self::default() }
    }

    /// Call it after the methods have been read.
    pub fn update(&mut self, reader: &Reader<'_>, now: Timestamp) {
        let is_recent = |then: Timestamp| now.0.saturating_sub(then.0) < LATELY_NS;
        let count = self.counter.and_then(|counter| reader.word(counter, 0));
        self.doubts_all = reader.is_gone() && self.noticed.is_some_and(is_recent);
        let Some(count) = count else { return };
        let at_first = if self.loaded_at.is_some_and(is_recent) { 0 } else { count };
        if self.count.replace(count).unwrap_or(at_first) != count {
            self.noticed = Some(now);
        }
    }

    pub fn doubts(&mut self, frame: &AppFrame, sampled: Timestamp, now: Timestamp) -> bool {
        let first_seen = *self.first_seen.entry(frame.function.clone()).or_insert(now);
        self.doubts_all || first_seen > sampled && self.noticed > Some(sampled)
    }
}

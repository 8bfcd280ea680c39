//! The table that tells programs which processes have an interpreter, and how to walk it.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use cgperf_kernel::bpf::{Map, SharedArray};
use cgperf_record::companion::mix;
use cgperf_runtimes::Probe;
use parking_lot::Mutex;

use crate::emitter::ProbeField;
use crate::scratch::PROBE_WORDS;
use crate::{cpython, v8};

const BUCKETS: usize = 1024;
pub(crate) const BUCKET_SHIFT: u32 = u64::BITS - BUCKETS.ilog2();
/// A bucket has so many keys, and then their probes.
pub(crate) const SLOTS: usize = 8;

pub(crate) const KIND: ProbeField = ProbeField(0);
pub(crate) const PYTHON: u16 = 1;
const V8: u16 = 2;

pub(crate) const fn probe_word(slot: usize) -> usize {
    SLOTS + slot * PROBE_WORDS
}

/// Where the kernel put a program at its exec. Unlike a pid, that passes to a fork at once, ends
/// with the next exec, and is the same in every pid namespace.
#[derive(Clone, Copy, Debug)]
pub struct Lineage {
    pub start_stack: u64,
    pub start_code: u64,
    pub end_code: u64,
}

/// An address, and then 16-bit members.
fn words_of(probe: &Probe) -> [u64; PROBE_WORDS] {
    let (address, kind, members) = match probe {
        Probe::Python(probe) => (probe.interpreters, PYTHON, cpython::members(probe)),
        Probe::Node(probe) => (0, V8, v8::members(probe)),
    };
    let mut words = [0; PROBE_WORDS];
    words[0] = address;
    for (ProbeField(index), value) in members.into_iter().chain([(KIND, kind)]) {
        words[1 + index as usize / 4] |= u64::from(value) << (16 * (index % 4));
    }
    words
}

pub struct Interpreters {
    table: SharedArray,
    registered: Mutex<HashMap<(u64, Probe), Weak<Registration>>>,
}

/// It is in the table until this is dropped.
pub struct Registration {
    interpreters: Arc<Interpreters>,
    key: u64,
    slot: usize,
}

impl Interpreters {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            table: SharedArray::new(probe_word(SLOTS), BUCKETS)?,
            registered: Mutex::default(),
        })
    }

    pub(crate) fn map(&self) -> &Map {
        &self.table.map
    }

    fn bucket(&self, key: u64) -> &[AtomicU64] {
        self.table.entries().nth((key >> BUCKET_SHIFT) as usize).unwrap_or_default()
    }

    /// `None` if its bucket is full, which takes some thousands of interpreters.
    pub fn register(self: &Arc<Self>, lineage: Lineage, probe: Probe) -> Option<Arc<Registration>> {
        let key = mix([lineage.start_stack, lineage.start_code, lineage.end_code]) | 1;
        let mut registered = self.registered.lock();
        if let Some(known) = registered.get(&(key, probe)).and_then(Weak::upgrade) {
            return Some(known);
        }
        let bucket = self.bucket(key);
        let slot = bucket.iter().take(SLOTS).position(|key| key.load(Ordering::Acquire) == 0)?;
        for (place, word) in bucket[probe_word(slot)..].iter().zip(words_of(&probe)) {
            place.store(word, Ordering::Relaxed);
        }
        bucket[slot].store(key, Ordering::Release);
        let registration = Arc::new(Registration { interpreters: self.clone(), key, slot });
        if registered.len() == registered.capacity() {
            registered.retain(|_, known| known.strong_count() > 0);
        }
        registered.insert((key, probe), Arc::downgrade(&registration));
        Some(registration)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.interpreters.bucket(self.key)[self.slot].store(0, Ordering::Release);
    }
}

//! What a source's programs count on each CPU.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use cgperf_bpf::Register::{R1, R8};
use cgperf_bpf::{Arithmetic, Assembler};
use cgperf_kernel::bpf::{Map, SharedArray};
use cgperf_record::CpuId;

/// Indexes of words. The first two are bytes of companions, and the daemon writes the second.
pub(crate) const WRITTEN: usize = 0;
pub(crate) const DRAINED: usize = 1;
pub(crate) const UNWRITTEN: usize = 2;
pub(crate) const REJECTED: usize = 3;
/// One for each layout.
pub(crate) const RUNS: usize = 4;

/// So that no two CPUs share a cache line.
const WORDS_IN_A_LINE: usize = 8;

pub(crate) fn offset(word: usize) -> i16 {
    (8 * word) as i16
}

/// Adds one.
pub(crate) fn count(code: &mut Assembler, word: usize) {
    code.apply(Arithmetic::Move, R1, 1);
    code.add_atomically(R8, offset(word), R1);
}

pub struct Tallies(SharedArray);

impl Tallies {
    /// `cpus` is one more than the highest number that a CPU can have.
    pub fn new(layouts: usize, cpus: usize) -> io::Result<Self> {
        SharedArray::new((RUNS + layouts).next_multiple_of(WORDS_IN_A_LINE), cpus).map(Self)
    }

    pub(crate) fn map(&self) -> &Map {
        &self.0.map
    }

    fn total(&self, word: usize) -> u64 {
        self.0.entries().filter_map(|cpu| Some(cpu.get(word)?.load(Relaxed))).sum()
    }

    pub fn runs(&self, layout: usize) -> u64 {
        self.total(RUNS + layout)
    }

    /// By the filter.
    pub fn rejected(&self) -> u64 {
        self.total(REJECTED)
    }

    /// Records of companions that found their ring full. Its notices of loss count those too.
    pub fn unwritten(&self) -> u64 {
        self.total(UNWRITTEN)
    }

    /// Gives a ring's credit back, up to the position of its last companion.
    pub fn note_drained(&self, cpu: CpuId, position: u64) {
        if let Some(words) = self.0.entries().nth(cpu.0 as usize) {
            words[DRAINED].store(position, Relaxed);
        }
    }
}

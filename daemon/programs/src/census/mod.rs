//! A program that goes through all threads. It writes a few words of each, and for some that are off
//! the CPU, their registers and stacks too.
//!
//! ```text
//! each thread:  key, cgroup, tid, pid, state, size of the rest
//! the rest:     runs, thread pointer, stack's end, kernel frames' size, how much is valid,
//!               registers, kernel frames, stack bytes
//! ```

mod marks;
mod program;
mod records;
mod types;

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use cgperf_kernel::bpf::{ProgramKind, SharedArray, TaskIterator, load_program};
use cgperf_record::Pid;

pub use marks::{Mark, Marks, process_key};
pub use records::{HEADER_BYTES, KernelCopy, Sighting, ThreadState};
pub use types::CensusTypes;

/// Words that the daemon and the program share. The record that is being made follows them.
const CHANCE: usize = 0;
const COPIES_DISPLACED: usize = 1;
const BUSY_WITH: usize = 2;
const CONTROL_WORDS: usize = 4;

pub struct CensusProgram {
    types: CensusTypes,
    iterator: TaskIterator,
    shared: SharedArray,
    pub marks: Marks,
}

impl CensusProgram {
    /// `is_v2` says which hierarchy has perf events.
    pub fn load(types: CensusTypes, is_v2: bool) -> io::Result<Self> {
        let shared = SharedArray::new(CONTROL_WORDS + records::MAX_BYTES / 8, 1)?;
        let marks = Marks::new()?;
        let code = program::assemble(&types, is_v2, &shared.map, marks.map());
        let program = load_program(ProgramKind::Iterator(types.iterator), &code)?;
        Ok(Self { types, iterator: TaskIterator::new(&program)?, shared, marks })
    }

    fn word(&self, index: usize) -> Option<&AtomicU64> {
        self.shared.entries().next()?.get(index)
    }

    /// Each unmarked thread is copied with that chance. With `copies_displaced`, so is the running
    /// thread that the reader has taken the CPU from.
    pub fn begin_scan(&self, chance: f32, copies_displaced: bool) -> io::Result<File> {
        let threshold = (f64::from(chance) * 2_f64.powi(32)) as u64;
        for (index, value) in [(CHANCE, threshold), (COPIES_DISPLACED, copies_displaced.into())] {
            self.word(index).inspect(|word| word.store(value, Ordering::Relaxed));
        }
        self.iterator.open()
    }

    /// The process whose memory it is reading, which can take for ever.
    pub fn busy_with(&self) -> Option<Pid> {
        Some(Pid(self.word(BUSY_WITH)?.load(Ordering::Relaxed) as u32)).filter(|pid| pid.0 != 0)
    }

    /// `bytes` are those that follow a thread's header.
    pub fn parse_copy(&self, bytes: &[u8]) -> Option<KernelCopy> {
        KernelCopy::parse(bytes, &self.types.of_task.registers)
    }
}

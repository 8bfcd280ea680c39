//! Takes an interpreter's frames from a thread that is off the CPU, as the BPF programs do from one
//! that is sampled. They hold only if the thread has not run meanwhile, which the caller checks.

use std::ops::Range;

use cgperf_record::companion::CapturedFrame;

use crate::memory::{Reader, number_in};
use crate::{Memory, Probe};

pub struct BlockedThread<'a> {
    pub stack_pointer: u64,
    pub stack: &'a [u8],
    /// Its `pthread_self` is the lowest of its process's in this range.
    pub own_data: Range<u64>,
    /// Its stack may lie apart from its own data.
    pub is_main: bool,
}

impl BlockedThread<'_> {
    pub const MAX_FRAMES: usize = 1024;

    pub(crate) fn stack_word(&self, address: u64) -> Option<u64> {
        number_in(self.stack, address.checked_sub(self.stack_pointer)? as usize, 8)
    }

    /// Innermost first. `remembered` spares a search when the same thread is looked at again.
    pub fn frames(
        &self,
        probe: &Probe,
        memory: &dyn Memory,
        remembered: &mut u64,
    ) -> Vec<CapturedFrame> {
        let reader = &Reader::new(memory);
        match probe {
            Probe::Python(probe) => probe.frames_of(self, reader, remembered),
            Probe::Node(probe) => probe.frames_of(self, reader),
        }
    }
}

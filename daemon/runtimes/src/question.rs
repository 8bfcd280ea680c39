//! What a walker is asked about one sample, and what it answers.

use std::sync::Arc;

use cgperf_record::companion::CapturedFrame;
use cgperf_record::{Hint, Timestamp};
use cgperf_unwind::Position;

use crate::AppFrame;
use crate::memory::number_in;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeCode {
    Jit,
    /// CPython's.
    InterpreterLoop,
    /// Assembly without unwind rules, as V8's built-in functions are.
    Assembly,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct NativeFrame {
    pub position: Position,
    pub code: NativeCode,
}

#[derive(Clone, Debug, Default)]
pub struct Question {
    pub time: Timestamp,
    /// Innermost first. For a JVM they end with the first in its own code.
    pub natives: Vec<NativeFrame>,
    /// They reach the thread's start.
    pub is_whole: bool,
    pub captured: Vec<CapturedFrame>,
    pub stack_start: u64,
    /// As much of the copy as [`crate::Build::stack_bytes`] asks for.
    pub stack: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// An index into the question's natives.
    Native(usize),
    App(Arc<AppFrame>),
    /// Native frames are missing here.
    Gap,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Next {
    /// The stack ends as its native frames do.
    #[default]
    AsNative,
    /// Native frames go on from here.
    Resume(Position),
    /// The walker does not know the last native frame, which is not among its entries.
    Declined,
    Cut(Hint),
}

#[derive(Clone, Debug, Default)]
pub struct Answer {
    /// Innermost first.
    pub entries: Vec<Entry>,
    pub next: Next,
}

impl Question {
    pub(crate) fn stack_word(&self, address: u64) -> Option<u64> {
        number_in(&self.stack, address.checked_sub(self.stack_start)? as usize, 8)
    }

    /// The native frame that has this place on the stack, or else their number.
    pub(crate) fn owner_of(&self, address: u64) -> usize {
        let above = self.natives.iter().position(|native| native.position.stack > address);
        match above {
            Some(above) => above.saturating_sub(1),
            None => self.natives.len() - usize::from(self.is_whole && !self.natives.is_empty()),
        }
    }
}

/// Builds an answer from the inside out.
pub(crate) struct Interleaving {
    pub entries: Vec<Entry>,
    natives: usize,
    next_native: usize,
}

impl Interleaving {
    pub fn new(question: &Question) -> Self {
        let natives = question.natives.len();
        Self {
            entries: Vec::with_capacity(natives + question.captured.len()),
            natives,
            next_native: 0,
        }
    }

    /// Adds the native frames before `owner`, so that what comes next is what that one runs.
    pub fn go_to(&mut self, owner: usize) {
        self.entries.extend((self.next_native..owner).map(Entry::Native));
        self.next_native = self.next_native.max(owner);
        if owner == self.natives && self.next_native == owner {
            self.entries.push(Entry::Gap);
            self.next_native += 1;
        }
    }

    /// Leaves a native frame out, since the application's frames stand for it.
    pub fn replace(&mut self, native: usize) {
        self.go_to(native);
        self.next_native = self.next_native.max(native + 1);
    }

    pub fn finish(mut self) -> Answer {
        self.entries.extend((self.next_native..self.natives).map(Entry::Native));
        Answer { entries: self.entries, next: Next::AsNative }
    }
}

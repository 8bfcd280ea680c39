//! Finds the state of a thread that is off the CPU, and takes its frames.

use cgperf_record::Address;
use cgperf_record::companion::{CapturedFrame, stamp};

use super::Probe;
use crate::BlockedThread;
use crate::memory::{Bytes, Reader};

/// The members that every version has in the same place.
const STATE_PREVIOUS: usize = 0;
const STATE_NEXT: usize = 8;
const STATE_INTERPRETER: usize = 16;
/// In 3.11.
const CFRAME_FRAME: usize = 8;
const CFRAME_PREVIOUS: usize = 16;
const MAX_STATES: usize = 4096;

#[derive(Clone, Copy)]
struct ThreadState {
    address: u64,
    previous: u64,
    next: u64,
    interpreter: u64,
    thread_id: u64,
    /// Or its `_PyCFrame`.
    frame: u64,
}

impl Probe {
    fn state_at(&self, address: u64, reader: &Reader<'_>) -> Option<ThreadState> {
        (address != 0).then_some(())?;
        let state = reader.bytes(address, usize::from(self.thread_id) + 8)?;
        Some(ThreadState {
            address,
            previous: state.word(STATE_PREVIOUS)?,
            next: state.word(STATE_NEXT)?,
            interpreter: state.word(STATE_INTERPRETER)?,
            thread_id: state.word(self.thread_id.into())?,
            frame: state.word(self.thread_frame.into())?,
        })
    }

    /// A state that has been freed keeps its bytes, but its list no longer leads to it.
    fn is_listed(&self, state: &ThreadState, reader: &Reader<'_>) -> bool {
        let listed = match state.previous {
            0 => reader.word(state.interpreter, self.first_thread.into()),
            previous => reader.word(previous, STATE_NEXT),
        };
        listed == Some(state.address)
    }

    /// `None` for a state that runs nothing. A thread can have one in each interpreter.
    fn innermost_frame(&self, state: &ThreadState, reader: &Reader<'_>) -> Option<u64> {
        let frame = match self.cframe_style {
            0 => state.frame,
            1 => reader.word(state.frame, 0)?,
            _ => reader.word(state.frame, CFRAME_FRAME)?,
        };
        Some(frame).filter(|&frame| frame != 0)
    }

    /// The newest come first, so the main thread's is the last.
    fn all_states(&self, reader: &Reader<'_>) -> Vec<ThreadState> {
        let pointer =
            |object, member: u16| reader.word(object, member.into()).filter(|&it| it != 0);
        let interpreters = std::iter::successors(pointer(self.interpreters, 0), |&interpreter| {
            pointer(interpreter, self.next_interpreter)
        });
        let states = interpreters.take(MAX_STATES).flat_map(|interpreter| {
            let first = pointer(interpreter, self.first_thread);
            let first = first.and_then(|first| self.state_at(first, reader));
            std::iter::successors(first, |state| self.state_at(state.next, reader))
        });
        states.take(MAX_STATES).collect()
    }

    fn state_of(
        &self,
        thread: &BlockedThread<'_>,
        reader: &Reader<'_>,
        remembered: u64,
    ) -> Option<ThreadState> {
        let runs = |state: &ThreadState| self.innermost_frame(state, reader).is_some();
        let is_own =
            |state: &ThreadState| thread.own_data.contains(&state.thread_id) && runs(state);
        let known = self.state_at(remembered, reader);
        if let Some(known) = known.filter(|it| is_own(it) && self.is_listed(it, reader)) {
            return Some(known);
        }
        let states = self.all_states(reader);
        let own = states.iter().copied().filter(is_own).min_by_key(|state| state.thread_id);
        own.or(states.last().copied().filter(|_| thread.is_main))
    }

    /// `code` has the object's first bytes.
    pub(super) fn stamp_of(&self, code: &Bytes, reader: &Reader<'_>) -> Option<u32> {
        let file = usize::from(self.code_file);
        Some(stamp([
            code.u32(self.code_first_line.into())?.into(),
            code.word(file)?,
            code.word(self.code_lines.into())?,
            reader.word(code.word(file + 8)?, self.string_hash.into())?,
        ]))
    }

    /// With the address of the frame before it. `cframe` follows the calls from C, in 3.11.
    fn frame_at(
        &self,
        address: u64,
        cframe: &mut u64,
        reader: &Reader<'_>,
    ) -> Option<(CapturedFrame, u64)> {
        let bytes = reader.bytes(address, self.frame_bytes.into())?;
        let previous = bytes.word(self.frame_previous.into())?;
        let mut frame = CapturedFrame {
            // From 3.14 its low bits are tags.
            function: Address(bytes.word(self.frame_code.into())? & !7),
            position: bytes.word(self.frame_position.into())?,
            extra: bytes.u32(self.frame_copy.into()).unwrap_or(0),
            ..CapturedFrame::default()
        };
        if bytes.number(self.frame_mark.into(), 1)? >= self.entry_mark.into() {
            // From 3.12, a call from C has a frame of its own on the native stack.
            if self.cframe_style != 2 {
                let anchor = Address(address);
                return Some((CapturedFrame { function: Address(0), anchor, ..frame }, previous));
            }
            frame.anchor = Address(*cframe);
            *cframe = reader.word(*cframe, CFRAME_PREVIOUS)?;
        }
        let code = reader.bytes(frame.function.0, usize::from(self.code_lines) + 8)?;
        frame.stamp = self.stamp_of(&code, reader)?;
        Some((frame, previous))
    }

    pub(crate) fn frames_of(
        &self,
        thread: &BlockedThread<'_>,
        reader: &Reader<'_>,
        remembered: &mut u64,
    ) -> Vec<CapturedFrame> {
        let mut frames = Vec::new();
        let Some(state) = self.state_of(thread, reader, *remembered) else { return frames };
        *remembered = state.address;
        let (mut cframe, mut next) =
            (state.frame, self.innermost_frame(&state, reader).unwrap_or(0));
        while next != 0 && frames.len() < BlockedThread::MAX_FRAMES {
            // One that cannot be read becomes one that cannot be verified, and the last.
            let unread = CapturedFrame { function: Address(next), ..CapturedFrame::default() };
            let (frame, previous) = self.frame_at(next, &mut cframe, reader).unwrap_or((unread, 0));
            frames.push(frame);
            next = previous;
        }
        frames
    }
}

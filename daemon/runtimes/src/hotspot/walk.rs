//! From the first frame in a JVM's own code, through a stack copy, to the native code that called it.

use std::sync::Arc;

use cgperf_record::Hint;
use cgperf_unwind::Position;

use super::code_cache::Contents;
use super::{Machine, leaf};
use crate::cache::Batch;
use crate::memory::Reader;
use crate::{AppFrame, Language, Next, Question};

const MAX_FRAMES: usize = 2048;
/// Words below an interpreted frame's frame pointer.
const CALLERS_STACK: u64 = 1;
const METHOD: u64 = 3;
/// Which of these has the bytecode's address depends on the version and the architecture.
const BYTECODE: [u64; 3] = [8, 7, 9];

/// How a frame was arrived at, which says how much it must prove.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Arrival {
    /// From a callee that is no Java method. The compiler has no record of many such calls.
    FromRuntime,
    FromJava,
}

enum Step {
    To(Position, Arrival),
    End(Next),
}

pub(super) struct Walk<'a> {
    pub machine: &'a mut Machine,
    pub question: &'a Question,
    pub reader: &'a Reader<'a>,
    pub batch: Batch,
    pub frames: Vec<Arc<AppFrame>>,
}

const LOST: Next = Next::Cut(Hint::JavaFrame);
const BEYOND_COPY: Next = Next::Cut(Hint::ShortCopy);

impl Walk<'_> {
    fn slot(&self, at: &Position, words: u64) -> Option<u64> {
        let place = at.frame.checked_sub(8 * words).filter(|&place| place >= at.stack)?;
        self.question.stack_word(place)
    }

    /// It is verified by having an address within its method's bytecode.
    fn interpreted_frame(&mut self, at: &Position) -> Option<Arc<AppFrame>> {
        let address = self.slot(at, METHOD)?;
        let bytecode = self.machine.methods.get(address, self.reader, self.batch)?.bytecode.clone();
        let mut slots = BYTECODE.into_iter().filter_map(|words| self.slot(at, words));
        let index = match slots.find(|word| bytecode.contains(word)) {
            Some(word) => word - bytecode.start,
            None if bytecode.is_empty() => 0,
            None => return None,
        };
        self.machine.methods.frame(address, index as u32, false, self.reader, self.batch)
    }

    /// The interpreter moves a compiled caller's stack pointer, and keeps the true one.
    fn caller_of_interpreted(&self, at: &Position) -> Option<Position> {
        let caller = leaf::by_record(at.frame, self.question)?;
        Some(Position { stack: self.slot(at, CALLERS_STACK)?.max(caller.stack), ..caller })
    }

    /// Adds the frame that a call returns to.
    fn step(&mut self, at: &Position, arrival: Arrival) -> Step {
        let to = |caller: Option<Position>, arrival| match caller {
            Some(caller) if caller.stack > at.stack => Step::To(caller, arrival),
            Some(_) => Step::End(LOST),
            None => Step::End(BEYOND_COPY),
        };
        if at.instruction == self.machine.call_stub_return {
            let caller = leaf::by_record(at.frame, self.question).filter(|it| it.stack > at.stack);
            return Step::End(caller.map_or(LOST, Next::Resume));
        }
        if self.machine.interpreter.contains(&at.instruction) {
            let Some(frame) = self.interpreted_frame(at) else {
                let is_beyond = at.frame.wrapping_sub(at.stack) < 1 << 16
                    && self.question.stack_word(at.frame).is_none();
                return Step::End(if is_beyond { BEYOND_COPY } else { LOST });
            };
            self.frames.push(frame);
            return to(self.caller_of_interpreted(at), Arrival::FromJava);
        }
        let Machine { code, methods, .. } = &mut *self.machine;
        let Some(blob) = code.find(at.instruction, self.reader, self.batch) else {
            return Step::End(LOST);
        };
        let by_size = leaf::by_size(at, blob.frame_bytes, self.question);
        match &mut blob.contents {
            Contents::Stub(_) if arrival == Arrival::FromJava && blob.frame_bytes == 0 => {
                Step::End(LOST)
            }
            Contents::Stub(frame) => {
                self.frames.push(frame.clone());
                let caller = if blob.frame_bytes > 0 {
                    by_size
                } else {
                    leaf::by_record(at.frame, self.question)
                };
                to(caller, Arrival::FromRuntime)
            }
            Contents::Method(compiled) => {
                let mut address = Some(at.instruction);
                if compiled.deoptimisers.contains(&address) {
                    address = self.question.stack_word(at.stack.wrapping_add(compiled.original_pc));
                }
                let site = address
                    .and_then(|it| compiled.site(it, true, methods, self.reader, self.batch));
                match site {
                    Some(site) if site.is_exact || arrival == Arrival::FromRuntime => {
                        self.frames.extend_from_slice(&site.frames)
                    }
                    None if self.reader.is_gone() => self.frames.extend(compiled.own_frame()),
                    _ => return Step::End(LOST),
                }
                to(by_size, Arrival::FromJava)
            }
        }
    }

    /// Adds the frames from `at` on, each of which has been verified.
    fn follow(&mut self, mut at: Position, mut arrival: Arrival) -> Next {
        while self.frames.len() < MAX_FRAMES {
            match self.step(&at, arrival) {
                Step::To(caller, how) => (at, arrival) = (caller, how),
                Step::End(next) => return next,
            }
        }
        Next::Cut(Hint::DeepStack)
    }

    /// Adds the frames of interrupted code or of a stub, and returns where its caller may be.
    fn add_leaf(&mut self, at: &Position) -> Option<(Vec<Position>, Arrival)> {
        if self.machine.interpreter.contains(&at.instruction) {
            if let Some(frame) = self.interpreted_frame(at) {
                self.frames.push(frame);
                return Some((Vec::from_iter(self.caller_of_interpreted(at)), Arrival::FromJava));
            }
            self.frames.push(AppFrame::stub("Interpreter"));
            let mut callers = Vec::from_iter(self.caller_of_interpreted(at));
            callers.extend(leaf::of_stub(at, 0, self.question));
            return Some((callers, Arrival::FromJava));
        }
        let Machine { code, methods, .. } = &mut *self.machine;
        let blob = code.find(at.instruction, self.reader, self.batch)?;
        match &mut blob.contents {
            Contents::Stub(frame) => {
                self.frames.push(frame.clone());
                Some((leaf::of_stub(at, blob.frame_bytes, self.question), Arrival::FromRuntime))
            }
            Contents::Method(compiled) => {
                match compiled.site(at.instruction, false, methods, self.reader, self.batch) {
                    Some(site) => self.frames.extend_from_slice(&site.frames),
                    None if self.reader.is_gone() => self.frames.push(compiled.own_frame()?),
                    None => return None,
                }
                let is_in_prologue = at.instruction < compiled.body;
                let callers = leaf::of_method(
                    at,
                    blob.frame_bytes,
                    is_in_prologue,
                    self.question,
                    self.reader,
                );
                Some((callers, Arrival::FromJava))
            }
        }
    }

    fn is_in_stub(&mut self, at: &Position) -> bool {
        let Machine { code, interpreter, call_stub_return, .. } = &mut *self.machine;
        let is_other = interpreter.contains(&at.instruction) || at.instruction == *call_stub_return;
        !is_other
            && code
                .find(at.instruction, self.reader, self.batch)
                .is_some_and(|it| matches!(it.contents, Contents::Stub(_)))
    }

    pub fn run(&mut self, at: &Position) -> Next {
        if !self.machine.code.contains(at.instruction) {
            return Next::Declined;
        }
        if !at.is_interrupted && !self.is_in_stub(at) {
            return self.follow(*at, Arrival::FromRuntime);
        }
        let Some((callers, arrival)) = self.add_leaf(at) else {
            self.frames.push(AppFrame::unverified(Language::Java));
            return LOST;
        };
        // A wrong guess does not lead all the way out.
        let own = self.frames.len();
        for caller in callers.iter().filter(|it| it.stack >= at.stack) {
            match self.follow(*caller, arrival) {
                LOST => self.frames.truncate(own),
                BEYOND_COPY if self.frames.len() < own + 4 => self.frames.truncate(own),
                next => return next,
            }
        }
        // Native code calls some stubs too.
        let by_native =
            callers.iter().take(2).find(|it| !self.machine.code.contains(it.instruction));
        match (arrival, callers.first()) {
            (Arrival::FromRuntime, _) => by_native.map_or(LOST, |caller| Next::Resume(*caller)),
            // As far as the likeliest one leads.
            (Arrival::FromJava, Some(caller)) => self.follow(*caller, arrival),
            (Arrival::FromJava, None) => LOST,
        }
    }
}

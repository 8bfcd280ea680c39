//! V8, as Node 20 to 26 have it. The collector moves closures all the time, so a BPF program takes
//! each frame's `SharedFunctionInfo` at the sample. That seldom moves, and is read here.
//!
//! In a [`CapturedFrame`], `function` is that object, `anchor` the frame pointer, `position` where
//! the frame's compiled code resumes, and `extra` the interpreter's offset in the bytecode. One of
//! those two is 0.

mod blocked;
mod code;
mod functions;
mod heap;
mod layout;
mod positions;

use std::sync::Arc;

use cgperf_record::Timestamp;
use cgperf_record::companion::CapturedFrame;

use code::{CodeSpace, Kind, Seen};
use functions::{Function, Functions};
use heap::{Heap, Maps};
pub use layout::{Layout, Probe};

use crate::cache::Batch;
use crate::memory::Reader;
use crate::question::Interleaving;
use crate::{Answer, AppFrame, Entry, Language, NativeCode, Question};

pub(crate) const SYMBOLS: &[&str] = &["v8dbg_", "_ZN2v88internal7Version6major_E"];
/// Code without a frame has its return address among these.
pub(crate) const STACK_BYTES: usize = 128;
const MAX_INLINED_DEPTH: usize = 64;

pub(crate) struct Node {
    layout: Layout,
    maps: Maps,
    functions: Functions,
    code: CodeSpace,
}

/// An instruction in compiled code.
struct Place {
    seen: Seen,
    address: u64,
}

impl Place {
    fn function(&self) -> Option<&Arc<Function>> {
        match &self.seen.code.kind {
            Kind::Optimised { function, .. } => Some(function),
            Kind::Baseline | Kind::Stub => None,
        }
    }

    /// By its stamp, which a function keeps when it moves.
    fn is_of(&self, frame: &CapturedFrame) -> bool {
        self.function().is_some_and(|function| function.id.1 == frame.stamp)
    }
}

/// One question's way from its frames to its answer.
struct Walk<'a> {
    layout: &'a Layout,
    heap: Heap<'a>,
    functions: &'a mut Functions,
    code: &'a mut CodeSpace,
    batch: Batch,
}

impl Walk<'_> {
    fn find(&mut self, address: u64) -> Option<Place> {
        let seen =
            self.code.find(self.layout, address, self.functions, &mut self.heap, self.batch)?;
        Some(Place { seen, address })
    }

    /// `frame` is the one whose code is expected there.
    fn place_at(&mut self, address: u64, frame: Option<&CapturedFrame>) -> Option<Place> {
        let place = self.find(address)?;
        if place.function().is_none() || frame.is_some_and(|frame| place.is_of(frame)) {
            return Some(place);
        }
        self.code.confirm(self.layout, address, self.functions, &mut self.heap);
        self.find(address)
    }

    /// Where a frame's code called something that has made no frame of its own.
    fn place_of_call(&mut self, frame: &CapturedFrame, question: &Question) -> Option<Place> {
        let link = question.natives.first()?.position.link;
        let words = (question.stack_start..frame.anchor.0).step_by(8);
        link.into_iter().chain(words.map_while(|at| question.stack_word(at))).find_map(|word| {
            let address = word.wrapping_sub(1);
            let seen = self.code.known(self.layout, address, &mut self.heap, self.batch)?;
            Some(Place { seen, address }).filter(|place| place.is_of(frame))
        })
    }

    /// Adds the function of optimised code, after those that were inlined there.
    fn add_place(&mut self, place: &Place, entries: &mut Vec<Entry>) {
        let Kind::Optimised { function, positions, inlinings } = &place.seen.code.kind else {
            return entries.push(Entry::App(AppFrame::stub("[v8]")));
        };
        let offset = (place.address - place.seen.code.addresses.start) as u32;
        let mut position = positions.at(offset).unwrap_or_default();
        for _ in 0..MAX_INLINED_DEPTH {
            let Some(inlining) = position.inlining().and_then(|it| inlinings.get(it)) else {
                break;
            };
            let frame = match &inlining.function {
                Some(inlined) => self.functions.frame(inlined, position.character(), true),
                None => Some(AppFrame::unverified(Language::JavaScript)),
            };
            entries.extend(frame.map(Entry::App));
            position = inlining.call;
        }
        entries.extend(self.functions.frame(function, position.character(), false).map(Entry::App));
    }

    fn add_function(&mut self, frame: &CapturedFrame, is_compiled: bool, entries: &mut Vec<Entry>) {
        let function =
            self.functions.read(self.layout, frame.function.0, Some(frame.stamp), &mut self.heap);
        let Some(function) = function else {
            return entries.push(Entry::App(AppFrame::unverified(Language::JavaScript)));
        };
        // The interpreter counts from the pointer to the array.
        let offset = frame.extra.checked_sub((self.layout.bytecode_start as u32).wrapping_sub(1));
        let position =
            offset.filter(|_| !is_compiled).and_then(|it| function.bytecode_positions.at(it));
        let character = position.and_then(|position| position.character());
        entries.extend(self.functions.frame(&function, character, false).map(Entry::App));
    }

    /// Adds a native frame, or what stands for it, with the frames that were captured within it.
    fn add_native(
        &mut self,
        index: usize,
        captured: &[CapturedFrame],
        question: &Question,
        stack: &mut Interleaving,
    ) {
        let native = question.natives.get(index).filter(|it| it.code == NativeCode::Jit);
        let mut place =
            native.and_then(|native| self.place_at(native.position.for_lookup(), captured.first()));
        if native.is_some() && (place.is_some() || !captured.is_empty()) {
            stack.replace(index);
        } else if !captured.is_empty() {
            // A built-in function without a frame runs inside the frame of its caller.
            let is_callee = index == 0 && question.natives.len() > 1;
            stack.go_to(index + usize::from(is_callee));
        }
        // In its prologue or epilogue, code has its caller's frame pointer.
        let is_own = |place: &Place| captured.first().is_some_and(|frame| place.is_of(frame));
        let is_foreign = |place: &mut Place| match place.seen.code.kind {
            Kind::Optimised { .. } => !is_own(place) && (index == 0 || captured.is_empty()),
            Kind::Stub => true,
            Kind::Baseline => false,
        };
        if let Some(foreign) = place.take_if(is_foreign) {
            // No stamp vouches for it, and other code may have had its place.
            if foreign.function().is_none() || foreign.seen.was_there_at(question.time) {
                self.add_place(&foreign, &mut stack.entries);
            } else {
                stack.entries.push(Entry::App(AppFrame::unverified(Language::JavaScript)));
            }
        } else if place.is_some() && captured.is_empty() && index > 0 {
            stack.entries.push(Entry::App(AppFrame::unverified(Language::JavaScript)));
        }
        for frame in captured {
            let own = place.take().filter(|place| place.is_of(frame));
            match own.or_else(|| self.place_of_call(frame, question).filter(|_| index == 0)) {
                Some(place) => self.add_place(&place, &mut stack.entries),
                None => self.add_function(frame, native.is_some(), &mut stack.entries),
            }
        }
    }
}

impl Node {
    pub fn new(layout: Layout) -> Self {
        let (maps, functions, code) = Default::default();
        Self { layout, maps, functions, code }
    }

    pub fn bytes(&self) -> usize {
        self.functions.bytes + self.code.bytes
    }

    /// Call it before each batch.
    pub fn set_time(&mut self, now: Timestamp) {
        self.code.now = now;
    }

    fn walk<'a>(&'a mut self, reader: &'a Reader<'a>, batch: Batch) -> Walk<'a> {
        let Self { layout, maps, functions, code } = self;
        Walk { layout, heap: Heap { reader, maps }, functions, code, batch }
    }

    pub fn learn(&mut self, frame: &CapturedFrame, reader: &Reader<'_>, batch: Batch) {
        let mut walk = self.walk(reader, batch);
        walk.add_function(frame, true, &mut Vec::new());
        if frame.position != 0 {
            walk.place_at(frame.position, Some(frame));
        }
    }

    pub fn answer(&mut self, question: &Question, reader: &Reader<'_>, batch: Batch) -> Answer {
        let (mut walk, mut stack) = (self.walk(reader, batch), Interleaving::new(question));
        let mut rest = &question.captured[..];
        for index in 0..question.natives.len() {
            let is_within = |frame: &&CapturedFrame| question.owner_of(frame.anchor.0) <= index;
            let within;
            (within, rest) = rest.split_at(rest.iter().take_while(is_within).count());
            // A function in C++ can have saved registers that look like a frame of JavaScript.
            let is_of_v8 =
                question.natives.get(index).is_some_and(|it| it.code != NativeCode::Other);
            walk.add_native(index, if is_of_v8 { within } else { &[] }, question, &mut stack);
        }
        // Frame pointers have led further than the native frames do.
        if !rest.is_empty() {
            stack.go_to(question.natives.len());
            rest.iter().for_each(|frame| {
                walk.add_function(frame, frame.position != 0, &mut stack.entries)
            });
        }
        stack.finish()
    }
}

//! CPython 3.9 to 3.15. A BPF program takes the frames, and here their code objects are read.
//!
//! In a [`CapturedFrame`], `function` is the code object, `position` the instruction, and `extra`
//! the thread's copy of the bytecode. Each call of the interpreter from C leaves a structure on the
//! native stack. The outermost frame of that call has it as its `anchor`, and may have no function.

mod blocked;
mod code;
mod layout;
mod lines;

use std::sync::Arc;

use cgperf_record::companion::CapturedFrame;
use cgperf_record::{Address, SourceLine};
use hashbrown::HashMap;
use hashbrown::hash_map::Entry as Slot;

use code::Code;
pub use layout::{Layout, Probe};

use crate::memory::Reader;
use crate::question::Interleaving;
use crate::{Answer, AppFrame, Entry, Language, NativeCode, Question};

pub(crate) const SYMBOLS: &[&str] = &["_PyRuntime", "Py_Version"];

/// Whether a native function is the one that runs Python's own.
pub fn is_interpreter_loop(function: &str) -> bool {
    function.starts_with("_PyEval_EvalFrameDefault")
}

struct Function {
    code: Code,
    /// By their position.
    frames: HashMap<u64, Arc<AppFrame>>,
}

pub(crate) struct Python {
    layout: Layout,
    code_type: Option<u64>,
    /// By address and stamp, so an entry stays true after its object is freed.
    functions: HashMap<(Address, u32), Function>,
    pub bytes: usize,
}

impl Python {
    pub fn new(layout: Layout) -> Self {
        Self { layout, code_type: None, functions: HashMap::new(), bytes: 0 }
    }

    /// `None` for a frame that only the interpreter itself knows of.
    pub fn frame(&mut self, frame: &CapturedFrame, reader: &Reader<'_>) -> Option<Arc<AppFrame>> {
        if frame.function == Address(0) {
            return None;
        }
        let function = match self.functions.entry((frame.function, frame.stamp)) {
            Slot::Occupied(known) => known.into_mut(),
            Slot::Vacant(place) => {
                let Some(code) = self.layout.read_code(frame, &mut self.code_type, reader) else {
                    return Some(AppFrame::unverified(Language::Python));
                };
                self.bytes += 256 + code.name.len() + code.file.len() + code.lines.bytes();
                place.insert(Function { code, frames: HashMap::new() })
            }
        };
        let Function { code, frames } = function;
        // From 3.13, this stands between a class's `__init__` and its caller.
        if *code.file == *"__init__" {
            return None;
        }
        // Before 3.11 the rest of the word is another field.
        let position = if self.layout.minor <= 10 { frame.position << 32 } else { frame.position };
        let new = || {
            let line = self.layout.offset_of(frame, reader).and_then(|it| code.lines.at(it));
            let source = SourceLine {
                file: code.file.clone(),
                line: line.unwrap_or(0),
                function_line: code.first_line,
            };
            self.bytes += AppFrame::BYTES;
            AppFrame::new(Language::Python, code.name.clone(), Some(source), false)
        };
        Some(frames.entry(position).or_insert_with(new).clone())
    }

    /// Before 3.11 there are no anchors, and each frame has a call of the interpreter to itself.
    fn owners_by_counting(question: &Question) -> Vec<usize> {
        let natives = question.natives.iter().enumerate();
        let loops = natives.filter(|(_, it)| it.code == NativeCode::InterpreterLoop);
        let mut owners: Vec<_> = loops.map(|(index, _)| index).collect();
        let count = question.captured.len();
        if question.is_whole {
            // The innermost call may have yet to take up its frame.
            owners.drain(..owners.len().saturating_sub(count));
            owners.resize(count, owners.last().copied().unwrap_or(0));
        } else {
            owners.resize(count, question.natives.len());
        }
        owners
    }

    fn owners_by_anchors(question: &Question) -> Vec<usize> {
        let mut owners = Vec::with_capacity(question.captured.len());
        for call in question.captured.split_inclusive(|frame| frame.anchor != Address(0)) {
            let anchor = call.last().map(|frame| frame.anchor.0).filter(|&anchor| anchor != 0);
            let owner = anchor.map_or(0, |anchor| question.owner_of(anchor));
            owners.extend(call.iter().map(|_| owner));
        }
        owners
    }

    pub fn answer(&mut self, question: &Question, reader: &Reader<'_>) -> Answer {
        let owners = match self.layout.minor {
            ..=10 => Self::owners_by_counting(question),
            _ => Self::owners_by_anchors(question),
        };
        let mut stack = Interleaving::new(question);
        for (captured, owner) in question.captured.iter().zip(owners) {
            if let Some(frame) = self.frame(captured, reader) {
                stack.go_to(owner);
                stack.entries.push(Entry::App(frame));
            }
        }
        stack.finish()
    }
}

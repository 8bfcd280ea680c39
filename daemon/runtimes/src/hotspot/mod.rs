//! HotSpot 8 to 25. Its frames are walked in a stack copy, with what the JVM says of its code.

mod code_cache;
mod compiled;
mod leaf;
mod methods;
mod options;
mod stream;
mod structs;
mod unloading;
mod walk;

use std::ops::{Range, RangeInclusive};

use cgperf_record::{Hint, Timestamp};

use code_cache::CodeCache;
use methods::Methods;
pub use options::preserves_frame_pointer;
use structs::Structs;
pub use structs::Symbols;
use unloading::Unloading;
use walk::Walk;

use crate::cache::Batch;
use crate::memory::Reader;
use crate::{Answer, AppFrame, Entry, Language, Next, Question};

pub(crate) const SYMBOLS: &[&str] = &["gHotSpotVM"];
const VERSIONS: RangeInclusive<u64> = 8..=25;

/// What a running JVM has told of itself.
struct Machine {
    code: CodeCache,
    methods: Methods,
    unloading: Unloading,
    interpreter: Range<u64>,
    /// Where Java code returns to the stub through which C called it.
    call_stub_return: u64,
}

impl Machine {
    fn read(structs: &Structs, loaded_at: Option<Timestamp>, reader: &Reader<'_>) -> Option<Self> {
        let mut version = structs.value("Abstract_VM_Version::_vm_major_version", reader)?;
        // JDK 8 has HotSpot's own number, 25, and only one heap of code.
        if structs.field("CodeCache::_heap").is_some() {
            version = version.checked_sub(17)?;
        }
        let queue = structs.value("AbstractInterpreter::_code", reader)?;
        let start = structs.field("StubQueue::_stub_buffer")?.read(queue, reader)?;
        let size = structs.field("StubQueue::_buffer_limit")?.read(queue, reader)?;
        VERSIONS.contains(&version).then_some(Self {
            code: CodeCache::read(structs, reader)?,
            methods: Methods::new(methods::Layout::new(structs, version)?),
            unloading: Unloading::new(structs, loaded_at, reader),
            interpreter: start..start.checked_add(size)?,
            call_stub_return: structs.value("StubRoutines::_call_stub_return_address", reader)?,
        })
    }
}

pub(crate) struct Jvm {
    symbols: Symbols,
    bias: u64,
    loaded_at: Option<Timestamp>,
    machine: Option<Box<Machine>>,
    /// It may just have started, so it is tried again, ever more seldom.
    next_try: Batch,
}

impl Jvm {
    pub fn new(symbols: &Symbols, bias: u64, loaded_at: Option<Timestamp>) -> Self {
        Self { symbols: symbols.clone(), bias, loaded_at, machine: None, next_try: Batch(0) }
    }

    pub fn bytes(&self) -> usize {
        self.machine.as_ref().map_or(0, |machine| machine.code.bytes + machine.methods.bytes)
    }

    pub fn mark_doubtful(
        &mut self,
        questions: &[Question],
        answers: &mut [Answer],
        reader: &Reader<'_>,
        now: Timestamp,
    ) {
        let Some(Machine { unloading, .. }) = self.machine.as_deref_mut() else { return };
        unloading.update(reader, now);
        for (question, answer) in questions.iter().zip(answers) {
            for entry in &mut answer.entries {
                if let Entry::App(frame) = entry
                    && frame.language == Language::Java
                    && unloading.doubts(frame, question.time, now)
                {
                    *frame = AppFrame::unverified(Language::Java);
                }
            }
        }
    }

    pub fn answer(&mut self, question: &Question, reader: &Reader<'_>, batch: Batch) -> Answer {
        if self.machine.is_none() && batch.0 >= self.next_try.0 {
            self.next_try = Batch(batch.0 + 1 + batch.0 / 4);
            let structs = Structs::read(&self.symbols, self.bias, reader);
            self.machine = structs
                .and_then(|structs| Machine::read(&structs, self.loaded_at, reader))
                .map(Box::new);
        }
        let inner = question.natives.len().saturating_sub(1);
        let mut entries: Vec<_> = (0..inner).map(Entry::Native).collect();
        let (Some(machine), Some(first)) = (&mut self.machine, question.natives.last()) else {
            return Answer { entries, next: Next::Declined };
        };
        let mut walk = Walk { machine, question, reader, batch, frames: Vec::new() };
        let next = walk.run(&first.position);
        if walk.frames.is_empty() && next == Next::Cut(Hint::JavaFrame) {
            walk.frames.push(AppFrame::unverified(Language::Java));
        }
        entries.extend(walk.frames.into_iter().map(Entry::App));
        Answer { entries, next }
    }
}

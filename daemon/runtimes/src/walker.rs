//! The three runtimes behind one interface.

use cgperf_record::Timestamp;
use cgperf_record::companion::CapturedFrame;
use cgperf_symbols::Exports;

use crate::cache::Batch;
use crate::memory::Reader;
use crate::{Answer, Language, Memory, Question, Runtime, cpython, hotspot, v8};

/// Where one file of a runtime has things. It is the same for all of its processes.
#[derive(Clone, Debug)]
pub enum Build {
    Python(cpython::Layout),
    Jvm(hotspot::Symbols),
    Node(v8::Layout),
}

/// What a BPF program needs to take an interpreter's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Probe {
    Python(cpython::Probe),
    Node(v8::Probe),
}

impl Build {
    /// `None` for a version that is not known.
    pub fn new(runtime: Runtime, file_name: &str, exports: &Exports) -> Option<Self> {
        match runtime {
            Runtime::Python => cpython::Layout::new(file_name, exports).map(Self::Python),
            Runtime::Jvm => hotspot::Symbols::new(exports).map(Self::Jvm),
            Runtime::Node => v8::Layout::new(exports).map(Self::Node),
            Runtime::DotNet | Runtime::Ruby | Runtime::Php => None,
        }
    }

    /// `None` for one that is walked from the stack alone. `bias` is its file's in the process.
    pub fn probe(&self, bias: u64) -> Option<Probe> {
        match self {
            Self::Python(layout) => Some(Probe::Python(layout.probe_at(bias))),
            Self::Node(layout) => Some(Probe::Node(layout.probe)),
            Self::Jvm(_) => None,
        }
    }

    pub fn language(&self) -> Language {
        match self {
            Self::Python(_) => Language::Python,
            Self::Node(_) => Language::JavaScript,
            Self::Jvm(_) => Language::Java,
        }
    }

    /// How much of the stack copy its questions need.
    pub fn stack_bytes(&self) -> usize {
        match self {
            Self::Python(_) => 0,
            Self::Node(_) => v8::STACK_BYTES,
            Self::Jvm(_) => usize::MAX,
        }
    }
}

enum State {
    Python(cpython::Python),
    Jvm(hotspot::Jvm),
    Node(Box<v8::Node>),
}

/// What has been learnt of one process.
pub struct Walker {
    state: State,
    batch: Batch,
}

impl Walker {
    /// `loaded_at` is when the runtime's file was mapped, if that was seen.
    pub fn new(build: &Build, bias: u64, loaded_at: Option<Timestamp>) -> Self {
        let state = match build {
            Build::Python(layout) => State::Python(cpython::Python::new(*layout)),
            Build::Jvm(symbols) => State::Jvm(hotspot::Jvm::new(symbols, bias, loaded_at)),
            Build::Node(layout) => State::Node(v8::Node::new(*layout).into()),
        };
        Self { state, batch: Batch(0) }
    }

    fn begin_batch(&mut self, now: Timestamp) {
        self.batch.0 += 1;
        if let State::Node(node) = &mut self.state {
            node.set_time(now);
        }
    }

    /// Ask soon after the samples: within a second, compiled code is hardly ever replaced.
    pub fn answer(
        &mut self,
        questions: &[Question],
        memory: &dyn Memory,
        now: Timestamp,
    ) -> Vec<Answer> {
        let reader = &Reader::new(memory);
        self.begin_batch(now);
        let answer = |question| match &mut self.state {
            State::Python(python) => python.answer(question, reader),
            State::Jvm(jvm) => jvm.answer(question, reader, self.batch),
            State::Node(node) => node.answer(question, reader, self.batch),
        };
        let mut answers: Vec<_> = questions.iter().map(answer).collect();
        if let State::Jvm(jvm) = &mut self.state {
            jvm.mark_doubtful(questions, &mut answers, reader, now);
        }
        answers
    }

    /// Reads what questions about these frames will need, since the process may be gone by then.
    pub fn learn(&mut self, frames: &[CapturedFrame], memory: &dyn Memory, now: Timestamp) {
        let reader = &Reader::new(memory);
        self.begin_batch(now);
        for frame in frames {
            match &mut self.state {
                State::Python(python) => _ = python.frame(frame, reader),
                State::Node(node) => node.learn(frame, reader, self.batch),
                State::Jvm(_) => {}
            }
        }
    }

    /// At least what it takes in memory. It never falls, so start a new walker to have it back.
    pub fn bytes(&self) -> usize {
        match &self.state {
            State::Python(python) => python.bytes,
            State::Jvm(jvm) => jvm.bytes(),
            State::Node(node) => node.bytes(),
        }
    }
}

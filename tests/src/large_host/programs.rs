//! The made-up processes of a large host: their code, their stacks, and their interpreter.

use std::sync::Arc;

use cgperf_pipeline::{CodeLookup, Job, RuntimeSupport, RuntimeWalker, Threads, Visit};
use cgperf_process::{AddressSpace, Region};
use cgperf_record::companion::{self, CapturedFrame, HAS_INTERPRETER, mix};
use cgperf_record::{Address, CodeAddress, FileOffset, Pid, Tid};
use cgperf_runtimes::{Answer as WalkerAnswer, AppFrame, Entry, Language, Next, Probe, Question};
use cgperf_symbols::{Answer, Call, CfaRule, CodeName, FileKey, RegisterRule, Rules, Scope, Step};

use super::TimedThreads;

pub const PROGRAM: &str = "/srv/program";
pub const CODE: u64 = 0x40_0000;
const FUNCTION_BYTES: u64 = 0x100;
const FUNCTIONS: u64 = 500;
const NATIVE_DEPTH: u64 = 24;
const INTERPRETED_DEPTH: u64 = 8;
const PATHS: u64 = 1024;
const STACK: u64 = 0x7000_0000;
const FRAME_BYTES: u64 = 64;
// On x86-64: DWARF's numbers, and places in `pt_regs`.
const STACK_POINTER: u16 = 7;
const RETURN_ADDRESS: u16 = 16;
const SAVED_INSTRUCTION: usize = 16;
const SAVED_STACK_POINTER: usize = 19;

fn has_interpreter(pid: Pid) -> bool {
    pid.0.is_multiple_of(4)
}

/// Where one sample finds its thread. Functions have numbers, and are innermost first.
pub struct CallPath {
    interpreted: Vec<u64>,
    native: Vec<u64>,
}

impl CallPath {
    /// Paths branch more and more towards the leaf, as real ones do. All start in function 0.
    pub fn random(pid: Pid, random: &mut fastrand::Rng) -> Self {
        let path = random.u64(..PATHS);
        let function = |depth: u64, of: u64| {
            let branch = path >> (u64::from(PATHS.ilog2()) * (of - depth) / of);
            1 + (mix([pid.0.into(), depth, branch]) >> 32) % FUNCTIONS
        };
        let calls = |of: u64| (1..=of).rev().map(move |depth| function(depth, of));
        Self {
            interpreted: calls(INTERPRETED_DEPTH).filter(|_| has_interpreter(pid)).collect(),
            native: calls(NATIVE_DEPTH - 1).chain([0]).collect(),
        }
    }

    pub fn instruction(&self) -> u64 {
        address_in(self.native[0])
    }

    pub fn names(&self) -> Vec<String> {
        let interpreted = self.interpreted.iter().map(|number| format!("p{number}"));
        interpreted.chain(self.native.iter().map(|number| format!("f{number}"))).collect()
    }

    /// What a BPF program would copy.
    pub fn companion(&self, tid: Tid) -> Vec<u8> {
        let mut registers = [0; 21];
        (registers[SAVED_INSTRUCTION], registers[SAVED_STACK_POINTER]) =
            (self.instruction(), STACK);
        let mut stack = Vec::new();
        for &caller in &self.native[1..] {
            stack.resize(stack.len() + FRAME_BYTES as usize - 8, 0);
            stack.extend(address_in(caller).to_le_bytes());
        }
        let frame = |&number| CapturedFrame { function: Address(number), ..Default::default() };
        let frames: Vec<_> = self.interpreted.iter().map(frame).collect();
        companion::assemble(tid, HAS_INTERPRETER, &registers, &frames, &stack)
    }
}

fn address_in(function: u64) -> u64 {
    CODE + function * FUNCTION_BYTES + 8
}

struct Interpreter(Vec<Arc<AppFrame>>);

impl RuntimeWalker for Interpreter {
    fn language(&self) -> Language {
        Language::Python
    }

    fn stack_bytes(&self) -> usize {
        0
    }

    fn probe(&self) -> Option<Probe> {
        None
    }

    fn answer(&self, _: Tid, questions: &[Question]) -> Vec<WalkerAnswer> {
        let answer = |question: &Question| {
            let own = question.captured.iter().map(|it| self.0[it.function.0 as usize].clone());
            let natives = (0..question.natives.len()).map(Entry::Native);
            WalkerAnswer {
                entries: own.map(Entry::App).chain(natives).collect(),
                next: Next::AsNative,
            }
        };
        questions.iter().map(answer).collect()
    }
}

pub struct Programs {
    interpreter: Arc<Interpreter>,
    /// They stand for the daemon's I/O pool.
    threads: TimedThreads,
}

impl Programs {
    pub fn new(threads: TimedThreads) -> Self {
        let frame = |number| AppFrame::from_path(&format!("[python] p{number}")).unwrap();
        Self { interpreter: Interpreter((0..=FUNCTIONS).map(frame).collect()).into(), threads }
    }
}

impl CodeLookup for Programs {
    fn file_key(&self, _: &Arc<AddressSpace>, _: &Region) -> Option<FileKey> {
        Some(FileKey::Vdso(Scope::Live))
    }

    fn is_elf(&self, _: &Arc<AddressSpace>, _: &Region) -> Answer<bool> {
        Answer::whole(true)
    }

    fn name(&self, _: &Arc<AddressSpace>, _: &Region, at: Address, _: bool) -> Answer<CodeName> {
        let offset = at.0 - CODE;
        let mut name = CodeName::by_offset(PROGRAM, FileOffset(offset));
        let function = Some(format!("f{}", offset / FUNCTION_BYTES));
        name.calls.push(Call { function, source: None });
        Answer::whole(name)
    }

    fn step(&self, _: &Arc<AddressSpace>, _: &Region, code: CodeAddress) -> Answer<Step> {
        if code.for_lookup().0 < CODE + FUNCTION_BYTES {
            return Answer::whole(Step::Entry);
        }
        Answer::whole(Step::Rules(Arc::new(Rules {
            frame: CfaRule::Register(STACK_POINTER, FRAME_BYTES as i64),
            registers: vec![(RETURN_ADDRESS, RegisterRule::StoredAt(CfaRule::FromFrame(-8)))],
            return_address: RETURN_ADDRESS,
            is_signal_frame: false,
            is_start_up: false,
        })))
    }

    fn kernel_name(&self, _: Address) -> Answer<CodeName> {
        unreachable!("no sample is in the kernel")
    }

    fn runtime_of(&self, space: &Arc<AddressSpace>, _: bool) -> RuntimeSupport {
        if has_interpreter(space.pid) {
            RuntimeSupport::Known(self.interpreter.clone())
        } else {
            RuntimeSupport::Absent
        }
    }

    fn ask_walkers(&self, visits: Vec<Visit>, threads: usize) -> Vec<Option<Vec<WalkerAnswer>>> {
        let mut all: Vec<_> = visits.into_iter().map(|visit| (Some(visit), None)).collect();
        let share = all.len().div_ceil(threads);
        let mut jobs = Vec::<Job<'_>>::new();
        for some in all.chunks_mut(share) {
            jobs.push(Box::new(|| {
                some.iter_mut()
                    .for_each(|(visit, answers)| *answers = visit.take().map(Visit::answer));
            }));
        }
        self.threads.run(jobs);
        all.into_iter().map(|(_, answers)| answers).collect()
    }
}

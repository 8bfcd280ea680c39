//! What the resolver asks of whoever has the files.

use std::ops::Range;
use std::sync::Arc;

use cgperf_process::{AddressSpace, Region};
use cgperf_record::{Address, BuildId, CodeAddress, Hint, Pid, Tid};
use cgperf_runtimes::{Answer as WalkerAnswer, Language, Probe, Question, Runtime};
use cgperf_symbols::{Answer, CodeName, FileKey, Step, Variable};

/// No call waits for long. An answer that would have had to says so.
pub trait CodeLookup: Send + Sync {
    /// `None` for anonymous memory, and for a file that cannot be told from others.
    fn file_key(&self, space: &Arc<AddressSpace>, region: &Region) -> Option<FileKey>;

    /// Whether a file with an ELF header lies behind the mapping.
    fn is_elf(&self, space: &Arc<AddressSpace>, region: &Region) -> Answer<bool>;

    fn build_id_of(&self, _space: &Arc<AddressSpace>, _region: &Region) -> Answer<Option<BuildId>> {
        Answer::whole(None)
    }

    /// Without `lines`, inlined calls count as their callers.
    fn name(
        &self,
        space: &Arc<AddressSpace>,
        region: &Region,
        address: Address,
        lines: bool,
    ) -> Answer<CodeName>;

    fn step(&self, space: &Arc<AddressSpace>, region: &Region, code: CodeAddress) -> Answer<Step>;

    fn kernel_name(&self, address: Address) -> Answer<CodeName>;

    /// Changes when a module comes or goes.
    fn kernel_version(&self) -> u64 {
        0
    }

    /// What the call before a return address calls, if it says.
    fn callee(
        &self,
        _space: &Arc<AddressSpace>,
        _region: &Region,
        _return_address: Address,
    ) -> Option<Address> {
        None
    }

    /// `region` is the code of a file whose data may lie at `address`.
    fn variable(
        &self,
        _space: &Arc<AddressSpace>,
        _region: &Region,
        _address: Address,
    ) -> Option<Variable> {
        None
    }

    /// The region itself, unless it holds a copy of a file's code: then that file, as if mapped there.
    fn original_of(&self, _space: &Arc<AddressSpace>, region: Region, _address: Address) -> Region {
        region
    }

    fn jit_names(&self, _space: &Arc<AddressSpace>) -> Option<Arc<dyn JitNames>> {
        None
    }

    /// Without `may_search`, only as far as that is known already.
    fn runtime_of(&self, _space: &Arc<AddressSpace>, _may_search: bool) -> RuntimeSupport {
        RuntimeSupport::Absent
    }

    /// The answers of each walker, or `None` where its process has stalled. The work is worth `threads`.
    fn ask_walkers(&self, visits: Vec<Visit>, _threads: usize) -> Vec<Option<Vec<WalkerAnswer>>> {
        visits.into_iter().map(|visit| Some(visit.answer())).collect()
    }

    /// Some code that the runtime made has no name.
    fn ask_for_jit_names(&self, _space: &Arc<AddressSpace>, _runtime: Runtime) {}

    /// A copy of a stack stopped short of these addresses, since they had never been used.
    fn bring_in_stack(&self, _pid: Pid, _addresses: Range<u64>) {}

    /// In a pid namespace, the kernel gives every process outside it the number 0.
    fn has_own_pid_namespace(&self) -> bool {
        false
    }
}

/// Finds the application's frames in one process.
pub trait RuntimeWalker: Send + Sync {
    fn language(&self) -> Language;

    /// How much of the stack copy its questions need.
    fn stack_bytes(&self) -> usize;

    /// `None` for one that is walked from the stack alone.
    fn probe(&self) -> Option<Probe>;

    /// One for each. `thread` is one of the process's. It can block.
    fn answer(&self, thread: Tid, questions: &[Question]) -> Vec<WalkerAnswer>;
}

/// The questions for the walker of one process.
pub struct Visit {
    pub walker: Arc<dyn RuntimeWalker>,
    pub pid: Pid,
    pub thread: Tid,
    pub questions: Vec<Question>,
}

impl Visit {
    /// It can block.
    pub fn answer(self) -> Vec<WalkerAnswer> {
        // A walker bounds what it reads for one batch.
        const QUESTIONS_AT_ONCE: usize = 256;
        let batches = self.questions.chunks(QUESTIONS_AT_ONCE);
        batches.flat_map(|batch| self.walker.answer(self.thread, batch)).collect()
    }
}

#[derive(Clone, Default)]
pub enum RuntimeSupport {
    #[default]
    Absent,
    UnknownVersion,
    Known(Arc<dyn RuntimeWalker>),
}

impl RuntimeSupport {
    pub fn walker(&self) -> Option<&Arc<dyn RuntimeWalker>> {
        if let Self::Known(walker) = self { Some(walker) } else { None }
    }

    /// Why a runtime's functions have no names.
    pub(super) fn hint_for(&self, runtime: Runtime) -> Hint {
        if matches!(self, Self::UnknownVersion) { Hint::UnknownRuntime } else { runtime.hint() }
    }
}

/// The names that one process has given to the code it made.
pub trait JitNames: Send + Sync {
    /// Reads what has been added. The result changes when a name may have, and is 0 before the first.
    fn refresh(&self) -> u64;
    fn name(&self, address: Address) -> Option<Arc<str>>;
    /// Some were left out for want of memory.
    fn is_incomplete(&self) -> bool;
    /// One more refresh has all that there will be.
    fn has_ended(&self) -> bool;
}

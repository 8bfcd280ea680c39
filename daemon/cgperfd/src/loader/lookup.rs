//! Answers a session's questions about code, from live processes' files or from a recording's.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cgperf_pipeline::{CodeLookup, JitNames, RuntimeSupport, Visit};
use cgperf_process::{AddressSpace, Backing, Region};
use cgperf_record::{Address, BuildId, CodeAddress, Hint, Pid};
use cgperf_runtimes::{Answer as WalkerAnswer, Runtime};
use cgperf_symbols::{Answer, CodeName, FileKey, Scope, Shortfall, Step, Tables, Variable};

use super::{Loader, RecordedFiles, jvm};
use crate::io_pool::{self, Resource};
use crate::procfs;

pub struct Lookup {
    pub(super) loader: Arc<Loader>,
    /// Set for a recording, whose files are not found through /proc. It has a thread of its own, and
    /// no later chance at a name, so it reads them itself however long that takes.
    pub(super) recorded: Option<Arc<RecordedFiles>>,
    scope: Scope,
}

impl Drop for Lookup {
    fn drop(&mut self) {
        if self.recorded.is_some() {
            self.loader.store.forget(self.scope);
        }
        if self.loader.lookups.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.loader.forget_all();
        }
    }
}

impl Lookup {
    fn new(loader: &Arc<Loader>, recorded: Option<Arc<RecordedFiles>>, scope: Scope) -> Arc<Self> {
        loader.lookups.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { loader: loader.clone(), recorded, scope })
    }

    pub fn live(loader: &Arc<Loader>) -> Arc<Self> {
        Self::new(loader, None, Scope::Live)
    }

    pub fn recorded(loader: &Arc<Loader>, files: &Arc<RecordedFiles>) -> Arc<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self::new(
            loader,
            Some(files.clone()),
            Scope::Recording(MADE.fetch_add(1, Ordering::Relaxed)),
        )
    }

    fn key(&self, space: &Arc<AddressSpace>, backing: &Arc<Backing>) -> Result<FileKey, Shortfall> {
        match &self.recorded {
            Some(recorded) => {
                recorded.key(backing, self.scope, &self.loader.kernel).ok_or(Shortfall::Gone)
            }
            None => self.loader.live_key(space, backing),
        }
    }

    /// The value is `None` where there is no file, or `look_up` finds nothing in it.
    pub(super) fn with_tables<T>(
        &self,
        space: &Arc<AddressSpace>,
        backing: &Arc<Backing>,
        look_up: impl FnOnce(&Tables<'_>) -> Option<T>,
    ) -> Answer<Option<T>> {
        let answer = match self.key(space, backing) {
            Err(shortfall) => Answer::short(None, shortfall),
            Ok(key) => {
                let load = |need| match &self.recorded {
                    Some(recorded) => recorded.load(&self.loader.store, &key, need, backing),
                    None => self.loader.load_live(space, backing, &key, need),
                };
                let tables = Tables::new(&self.loader.store, &key, &load);
                Answer { value: look_up(&tables), shortfall: tables.shortfall() }
            }
        };
        // Asking again would change nothing for these.
        let is_final = backing.inode.is_none() && !backing.is_our_vdso() || self.recorded.is_some();
        if is_final && answer.shortfall == Some(Shortfall::Gone) {
            Answer::whole(answer.value)
        } else {
            answer
        }
    }

    pub fn build_id(&self, space: &Arc<AddressSpace>, backing: &Arc<Backing>) -> Option<BuildId> {
        let of_file = self.with_tables(space, backing, |tables| tables.build_id()).value;
        of_file.or_else(|| {
            let recorded = self.recorded.as_ref()?;
            recorded.build_id_of(backing).or_else(|| recorded.found_build_id(backing))
        })
    }

    /// For a recording that lacks the id, since its file may be rebuilt before that is asked for.
    pub fn remember_build_id(&self, space: &Arc<AddressSpace>, backing: &Arc<Backing>) {
        if let Some(recorded) =
            self.recorded.as_ref().filter(|it| it.build_id_of(backing).is_none())
            && let Some(id) = self.build_id(space, backing)
        {
            recorded.note_found_build_id(backing, id);
        }
    }

    /// Lets a later reading of the kept samples find a file that may have no path by then.
    pub fn lend(&self, space: &Arc<AddressSpace>, backing: &Arc<Backing>, to: &Arc<RecordedFiles>) {
        if let (None, Some(inode)) = (&self.recorded, backing.inode)
            && to.wants(inode)
            && let Ok(file) = self.loader.open_live(space, backing)
        {
            to.keep(inode, self.build_id(space, backing), file);
        }
    }

    /// For code that a runtime made.
    fn jit_step(&self, space: &AddressSpace) -> Answer<Step> {
        match self.recorded.is_none().then(|| jvm::keeps_frame_pointers(space)) {
            Some(Ok(Some(false))) => Answer::whole(Step::End(Hint::JvmFramePointer)),
            Some(Err(shortfall)) => Answer::short(Step::Late, shortfall),
            _ => Answer::whole(Step::FramePointer),
        }
    }
}

impl CodeLookup for Lookup {
    fn file_key(&self, space: &Arc<AddressSpace>, region: &Region) -> Option<FileKey> {
        self.key(space, &region.backing).ok()
    }

    fn is_elf(&self, space: &Arc<AddressSpace>, region: &Region) -> Answer<bool> {
        let answer = self.with_tables(space, &region.backing, |tables| Some(tables.is_elf()));
        Answer { value: answer.value == Some(true), shortfall: answer.shortfall }
    }

    fn build_id_of(&self, space: &Arc<AddressSpace>, region: &Region) -> Answer<Option<BuildId>> {
        self.with_tables(space, &region.backing, |tables| tables.build_id())
    }

    fn name(
        &self,
        space: &Arc<AddressSpace>,
        region: &Region,
        address: Address,
        lines: bool,
    ) -> Answer<CodeName> {
        let backing = &region.backing;
        let (path, offset) = (backing.path(), region.offset_of(address));
        let answer = self.with_tables(space, backing, |tables| tables.name(&path, offset, lines));
        let recorded = self.recorded.as_ref();
        let mut name = answer.value.unwrap_or_else(|| CodeName {
            hint: recorded.and_then(|recorded| recorded.hint_for_missing(backing)),
            ..CodeName::by_offset(&path, offset)
        });
        name.build_id = name.build_id.or_else(|| recorded?.build_id_of(backing));
        Answer { value: name, shortfall: answer.shortfall }
    }

    fn step(&self, space: &Arc<AddressSpace>, region: &Region, code: CodeAddress) -> Answer<Step> {
        let backing = &region.backing;
        let offset = region.offset_of(code.for_lookup());
        let answer = self
            .with_tables(space, backing, |tables| tables.step(offset, code, backing.is_our_vdso()));
        match answer.value {
            None if backing.may_hold_jit() && answer.late_hint().is_none() => self.jit_step(space),
            step => Answer { value: step.unwrap_or(Step::Unknown), shortfall: answer.shortfall },
        }
    }

    fn kernel_name(&self, address: Address) -> Answer<CodeName> {
        match &self.recorded {
            Some(recorded) => recorded.kernel_name(address, &self.loader.kernel),
            None => self.loader.kernel.name(address),
        }
    }

    fn kernel_version(&self) -> u64 {
        self.loader.kernel.version()
    }

    fn callee(
        &self,
        space: &Arc<AddressSpace>,
        region: &Region,
        return_address: Address,
    ) -> Option<Address> {
        let offset = region.offset_of(return_address);
        self.with_tables(space, &region.backing, |tables| tables.callee(offset, return_address))
            .value
    }

    fn variable(
        &self,
        space: &Arc<AddressSpace>,
        region: &Region,
        address: Address,
    ) -> Option<Variable> {
        self.with_tables(space, &region.backing, |tables| {
            tables.variable(region.offset_of(address))
        })
        .value
    }

    fn original_of(&self, space: &Arc<AddressSpace>, region: Region, address: Address) -> Region {
        self.as_original(space, region, address)
    }

    fn jit_names(&self, space: &Arc<AddressSpace>) -> Option<Arc<dyn JitNames>> {
        if self.recorded.is_some() {
            return None;
        }
        Some(self.loader.jit_files(space)?)
    }

    fn runtime_of(&self, space: &Arc<AddressSpace>, may_search: bool) -> RuntimeSupport {
        match self.recorded {
            Some(_) => RuntimeSupport::Absent,
            None => self.loader.holds.runtime_of(space, may_search),
        }
    }

    fn ask_walkers(&self, visits: Vec<Visit>, threads: usize) -> Vec<Option<Vec<WalkerAnswer>>> {
        let jobs =
            visits.into_iter().map(|visit| (Resource::Process(visit.pid), || visit.answer()));
        io_pool::call_each(jobs, threads).into_iter().map(Result::ok).collect()
    }

    fn ask_for_jit_names(&self, space: &Arc<AddressSpace>, runtime: Runtime) {
        if self.loader.attach_to_jvms
            && runtime == Runtime::Jvm
            && self.recorded.is_none()
            && let Some(files) = self.loader.jit_files(space)
        {
            jvm::ask_for_map(files);
        }
    }

    /// A large buffer on the stack often has a page that is never used, and would cut every copy short.
    fn bring_in_stack(&self, pid: Pid, addresses: Range<u64>) {
        if self.recorded.is_none() {
            let _ =
                io_pool::spawn(Resource::Process(pid), move || procfs::bring_in(pid, addresses));
        }
    }

    fn has_own_pid_namespace(&self) -> bool {
        self.recorded.is_none() && self.loader.has_own_pid_namespace
    }
}

//! The shared process table, filled in from /proc where no record has told.

use std::sync::Arc;

use cgperf_filter::Credentials;
use cgperf_record::{Pid, Tid, Timestamp};
use cgperf_symbols::Shortfall;
use parking_lot::{Mutex, MutexGuard};

use crate::{AddressSpace, Layer, Maps, ProcessTable, Task};

/// Of one process. The rest are read when they are sampled.
const MAX_THREADS_MET: usize = 4096;

/// What the host says of its processes now.
pub trait ProcFs: Send + Sync {
    /// The one question that a process can hold up, so the answer has a deadline.
    fn maps(&self, pid: Pid, tid: Tid) -> Result<Maps, Shortfall>;
    fn comm(&self, pid: Pid, tid: Tid) -> Option<Arc<str>>;
    fn threads(&self, pid: Pid) -> Vec<Tid>;
    fn credentials(&self, pid: Pid, tid: Tid) -> Option<Credentials>;
    /// Since when records have told of that layer's mappings.
    fn followed_since(&self, layer: Layer) -> Timestamp;
    /// Applies the records that wait, so that a change during a read is known. Returns the time.
    fn catch_up(&self) -> Timestamp;
}

#[derive(Clone, Default)]
pub struct Processes {
    table: Arc<Mutex<ProcessTable>>,
    /// `None` for a recording.
    procfs: Option<Arc<dyn ProcFs>>,
}

impl Processes {
    pub fn live(procfs: Arc<dyn ProcFs>) -> Self {
        Self { table: Arc::default(), procfs: Some(procfs) }
    }

    pub fn is_live(&self) -> bool {
        self.procfs.is_some()
    }

    pub fn table(&self) -> MutexGuard<'_, ProcessTable> {
        self.table.lock()
    }

    /// Reads the mappings that no record has told of, and returns whether there were such.
    pub fn complete(
        &self,
        space: &AddressSpace,
        tid: Tid,
        layer: Layer,
    ) -> Result<bool, Shortfall> {
        let Some(procfs) = &self.procfs else { return Ok(false) };
        let since = procfs.followed_since(layer);
        if !space.needs_procfs(layer, since) {
            return Ok(false);
        }
        let regions = procfs.maps(space.pid, tid)?.regions(layer);
        space.complete(layer, &regions, since, procfs.catch_up());
        Ok(true)
    }

    /// Reads the code and the threads' names of a process that is new to us, since a thread can be
    /// gone by the time that its own first sample is read.
    pub fn meet(&self, space: &AddressSpace, tid: Tid) -> Result<(), Shortfall> {
        let was_new = self.complete(space, tid, Layer::Code)?;
        let Some(procfs) = self.procfs.as_ref().filter(|_| was_new) else { return Ok(()) };
        let now = procfs.catch_up();
        for tid in procfs.threads(space.pid).into_iter().take(MAX_THREADS_MET) {
            let task = self.table().task(space.pid, tid, now);
            self.comm(&task);
        }
        Ok(())
    }

    /// `None` for a thread that no record has named, and that is gone or has changed since `task` was.
    pub fn comm(&self, task: &Task) -> Option<Arc<str>> {
        if let Some(comm) = task.thread.comm.get() {
            return Some(comm.clone());
        }
        let procfs = self.procfs.as_ref()?;
        let comm = procfs.comm(task.pid, task.tid)?;
        let now = procfs.catch_up();
        let current = self.table().task(task.pid, task.tid, now).thread;
        Arc::ptr_eq(&current, &task.thread).then(|| task.thread.comm.get_or_init(|| comm).clone())
    }

    /// As they are now, or as they last were, or as those of the thread's process are.
    pub fn credentials(&self, task: &Task) -> Option<Credentials> {
        let procfs = self.procfs.as_ref()?;
        let key = (task.tid, task.thread.born);
        let found = procfs
            .credentials(task.pid, task.tid)
            .or_else(|| self.table().credentials.get(&key).copied())
            .or_else(|| procfs.credentials(task.pid, Tid::leader_of(task.pid)))?;
        self.table().credentials.insert(key, found);
        Some(found)
    }
}

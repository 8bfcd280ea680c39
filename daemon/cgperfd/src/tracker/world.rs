//! What side-band records have said of processes and cgroups.

use std::sync::Arc;

use cgperf_filter::Credentials;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_record::{CgroupId, Record, Tid, Timestamp};
use cgperf_symbols::{Backing, Processes, Task, procfs};
use hashbrown::HashMap;

#[derive(Debug, Default)]
pub struct ProcessTable {
    pub processes: Processes,
    /// Each with the last time that it was known to exist.
    pub cgroups: HashMap<CgroupId, (CgroupPath, Timestamp)>,
    /// By thread and its birth, for when it is gone.
    credentials: HashMap<(Tid, Timestamp), Credentials>,
}

impl ProcessTable {
    /// Records must come in time order. Returns a file that should be opened while it still can be.
    pub fn apply(&mut self, record: &Record<'_>, time: Timestamp) -> Option<Arc<Backing>> {
        if let Record::Cgroup { id, path } = *record {
            self.cgroups.extend(CgroupPath::from_bytes(path).map(|path| (id, (path, time))));
        }
        self.processes.apply(record, time)
    }

    /// As they are now, or as they last were, or as those of the thread's process are.
    pub fn credentials(&mut self, task: &Task) -> Option<Credentials> {
        let read = |tid| {
            let status = procfs::status(tid).filter(|status| status.pid == task.pid)?;
            Some(Credentials { uid: status.uid, gid: status.gid })
        };
        let key = (task.tid, task.thread.born);
        let last = || self.credentials.get(&key).copied();
        let found = read(task.tid).or_else(last).or_else(|| read(Tid::leader_of(task.pid)))?;
        self.credentials.insert(key, found);
        Some(found)
    }

    pub fn forget_credentials(&mut self, horizon: Timestamp) {
        self.credentials.retain(|&(tid, born), _| !self.processes.has_exited(tid, born, horizon));
    }
}

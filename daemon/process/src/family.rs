//! A process, and those that descend from it.

use std::sync::Arc;

use cgperf_record::{Pid, TaskChange};
use hashbrown::HashSet;
use parking_lot::Mutex;

#[derive(Debug)]
pub struct Family {
    /// One that has exited stays until its pid is used again, since its samples may be unread.
    pids: Mutex<HashSet<Pid>>,
}

impl Family {
    pub fn of(root: Pid) -> Arc<Self> {
        Arc::new(Self { pids: Mutex::new([root].into()) })
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.pids.lock().contains(&pid)
    }

    pub fn members(&self) -> Vec<Pid> {
        self.pids.lock().iter().copied().collect()
    }

    pub fn forget(&self, pid: Pid) {
        self.pids.lock().remove(&pid);
    }

    pub fn hear_fork(&self, fork: &TaskChange) {
        let mut pids = self.pids.lock();
        if pids.contains(&fork.parent_pid) {
            pids.insert(fork.pid);
        } else {
            pids.remove(&fork.pid);
        }
    }
}

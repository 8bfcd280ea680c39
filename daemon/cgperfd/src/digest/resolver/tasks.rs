//! Names for threads.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Key, Labels, Text, Value};
use cgperf_record::{Pid, Tid};
use cgperf_symbols::Thread;

use super::{Resolver, UNKNOWN};
use crate::collect::batch::BatchTask;

/// Any thread outside our pid namespace.
const OUTSIDE: &str = "[outside]";

#[derive(Debug)]
pub struct NamedTask {
    pub pid: Option<Pid>,
    pub tid: Option<Tid>,
    pub comm: Text,
    pub cgroup: Option<CgroupPath>,
    pub labels: Labels,
}

impl NamedTask {
    fn new(pid: Option<Pid>, tid: Option<Tid>, comm: Text, cgroup: Option<CgroupPath>) -> Self {
        let labels = [
            pid.map(|pid| (Key::PID, Value::Number(pid.0.into()))),
            tid.map(|tid| (Key::TID, Value::Number(tid.0.into()))),
            Some((Key::COMM, Value::Text(comm.clone()))),
            cgroup.as_ref().map(|path| (Key::CGROUP, Value::Text(path.to_string().into()))),
        ];
        Self { pid, tid, comm, cgroup, labels: labels.into_iter().flatten().collect() }
    }

    /// For what belongs to no one thread.
    pub fn placeholder(name: &str, cgroup: Option<CgroupPath>) -> Self {
        Self::new(None, None, name.into(), cgroup)
    }
}

pub struct KnownTask {
    /// Keeps the address in its key from being reused.
    _thread: Arc<Thread>,
    named: Arc<NamedTask>,
    pub in_use: bool,
}

impl Resolver {
    pub fn task(&mut self, BatchTask { task, cgroup, .. }: &BatchTask) -> Arc<NamedTask> {
        let is_outside = self.is_outside(task.pid);
        let name = || {
            if is_outside {
                let named = Arc::new(NamedTask::placeholder(OUTSIDE, cgroup.clone()));
                return KnownTask { _thread: task.thread.clone(), named, in_use: true };
            }
            let tid = Some(task.tid).filter(|&tid| tid != Tid::RELEASED);
            let read = || self.tracker.as_ref()?.comm(task);
            let comm = task.thread.comm.get().cloned().or_else(read).unwrap_or_else(|| match tid {
                Some(Tid(0)) => "swapper".into(),
                Some(tid) => format!(":{tid}").into(),
                None => UNKNOWN.into(),
            });
            let pid = Some(task.pid).filter(|pid| pid.0 != Tid::RELEASED.0);
            let named = Arc::new(NamedTask::new(pid, tid, comm, cgroup.clone()));
            KnownTask { _thread: task.thread.clone(), named, in_use: true }
        };
        let known = self
            .tasks
            .entry((Arc::as_ptr(&task.thread).addr(), task.pid, cgroup.clone()))
            .or_insert_with(name);
        known.in_use = true;
        known.named.clone()
    }
}

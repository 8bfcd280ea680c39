//! Names for threads.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_process::Thread;
use cgperf_profile::{Key, Labels, Text, Value};
use cgperf_record::{Pid, Tid};

use super::{Resolver, UNKNOWN};
use crate::gather::BatchTask;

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

#[derive(PartialEq, Eq, Hash)]
pub struct TaskKey {
    /// Its address.
    thread: usize,
    pid: Pid,
    cgroup: Option<CgroupPath>,
}

pub struct KnownTask {
    /// Keeps the address in its key from being reused.
    _thread: Arc<Thread>,
    named: Arc<NamedTask>,
    pub in_use: bool,
}

impl Resolver {
    fn name_task(&self, BatchTask { task, cgroup, .. }: &BatchTask) -> NamedTask {
        if self.is_outside(task.pid) {
            return NamedTask::placeholder(OUTSIDE, cgroup.clone());
        }
        let pid = Some(task.pid).filter(|pid| pid.0 != Tid::RELEASED.0);
        let tid = Some(task.tid).filter(|&tid| tid != Tid::RELEASED);
        let comm = self.processes.comm(task).unwrap_or_else(|| match tid {
            Some(Tid(0)) => "swapper".into(),
            Some(tid) => format!(":{tid}").into(),
            None => UNKNOWN.into(),
        });
        NamedTask::new(pid, tid, comm, cgroup.clone())
    }

    pub(crate) fn task(&mut self, raw: &BatchTask) -> Arc<NamedTask> {
        let thread = &raw.task.thread;
        let key = TaskKey {
            thread: Arc::as_ptr(thread).addr(),
            pid: raw.task.pid,
            cgroup: raw.cgroup.clone(),
        };
        if let Some(known) = self.tasks.get_mut(&key) {
            known.in_use = true;
            return known.named.clone();
        }
        let named = Arc::new(self.name_task(raw));
        self.tasks
            .insert(key, KnownTask { _thread: thread.clone(), named: named.clone(), in_use: true });
        named
    }
}

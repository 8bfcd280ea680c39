//! Names for threads.

use std::sync::Arc;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_process::{SpaceId, Thread};
use cgperf_profile::{Key, Labels, Text, Value};
use cgperf_record::{Pid, Tid, WaitKind};
use hashbrown::HashSet;

use super::{MAX_IDLE_SWEEPS, Resolver, UNKNOWN};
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

    pub(crate) fn waiting(&self, kind: WaitKind) -> Self {
        let labels = self.labels.iter().cloned().chain([(Key::WAIT_KIND, kind.name().into())]);
        let Self { pid, tid, comm, cgroup, .. } = self;
        Self {
            pid: *pid,
            tid: *tid,
            comm: comm.clone(),
            cgroup: cgroup.clone(),
            labels: labels.collect(),
        }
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
    space: SpaceId,
    pid: Pid,
    cgroup: Option<CgroupPath>,
}

impl TaskKey {
    fn of(BatchTask { task, cgroup, .. }: &BatchTask) -> Self {
        let thread = Arc::as_ptr(&task.thread).addr();
        Self { thread, space: task.space.id, pid: task.pid, cgroup: cgroup.clone() }
    }
}

pub struct KnownTask {
    /// Keeps the address in its key from being reused.
    _thread: Arc<Thread>,
    named: Arc<NamedTask>,
    has_program: bool,
    /// Since its last sample.
    idle_sweeps: u32,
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
        let key = TaskKey::of(raw);
        if let Some(known) = self.tasks.get_mut(&key) {
            known.idle_sweeps = 0;
            return known.named.clone();
        }
        let named = Arc::new(self.name_task(raw));
        let _thread = raw.task.thread.clone();
        self.tasks.insert(
            key,
            KnownTask { _thread, named: named.clone(), has_program: false, idle_sweeps: 0 },
        );
        named
    }

    /// Call it once the images have been swept. An idle task stays only with its image.
    pub(super) fn sweep_tasks(&mut self) {
        let spaces: HashSet<_> = self.images.keys().map(|(space, _)| *space).collect();
        self.tasks.retain(|key, task| {
            task.idle_sweeps += 1;
            task.idle_sweeps == 1
                || task.idle_sweeps <= MAX_IDLE_SWEEPS && spaces.contains(&key.space)
        });
    }

    /// A task that has been named, with its program's labels if it has a program. That can take as long
    /// as reading the program's symbols.
    pub(crate) fn add_program(&mut self, raw: &BatchTask) -> Option<Arc<NamedTask>> {
        let known = self.tasks.get_mut(&TaskKey::of(raw))?;
        if !known.has_program {
            let region = raw.task.space.executable()?;
            let build_id = self.lookup.build_id_of(&raw.task.space, &region);
            known.has_program = build_id.late_hint().is_none();
            let name = region.backing.as_path().file_name()?.to_string_lossy();
            let program = [
                Some((Key::EXE, (*name).into())),
                build_id.value.map(|id| (Key::EXE_BUILD_ID, id.as_str().into())),
            ];
            let NamedTask { pid, tid, comm, cgroup, .. } = &*known.named;
            let mut named = NamedTask::new(*pid, *tid, comm.clone(), cgroup.clone());
            named.labels =
                named.labels.iter().cloned().chain(program.into_iter().flatten()).collect();
            known.named = Arc::new(named);
        }
        Some(known.named.clone())
    }
}

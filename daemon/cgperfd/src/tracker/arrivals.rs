//! Processes that are older than the tracker, which only /proc can tell of, and only while they live.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cgperf_kernel::cgroup::{Cgroup, MembershipWatch};
use cgperf_kernel::now;
use cgperf_record::{Pid, Tid};
use cgperf_symbols::{Backing, Layer, Task, procfs};
use rustix::event::epoll;

use super::Tracker;

/// How long one cgroup's processes may take. The rest are read when they are sampled.
const PRELOAD_TIME: Duration = Duration::from_millis(200);
/// Of one process. The rest are read when they are sampled.
const MAX_THREADS_MET: usize = 4096;

/// The sessions' own cgroups. Their descendants are too many to watch.
pub struct Arrivals {
    pub watch: MembershipWatch,
    cgroups: Vec<Weak<Cgroup>>,
}

impl Arrivals {
    /// `None` where the host has no inotify instance to spare.
    pub fn new(wakeups: &OwnedFd) -> Option<Self> {
        let watch = MembershipWatch::new().ok()?;
        epoll::add(wakeups, &watch, epoll::EventData::new_u64(0), epoll::EventFlags::IN).ok()?;
        Some(Self { watch, cgroups: Vec::new() })
    }
}

impl Tracker {
    /// Learns of the processes that are in the cgroup now, and of those that are moved into it.
    pub fn expect(&self, cgroup: &Arc<Cgroup>) {
        self.watch_arrivals(cgroup);
        self.preload(cgroup.processes());
    }

    pub fn watch_arrivals(&self, cgroup: &Arc<Cgroup>) {
        if let Some(Arrivals { watch, cgroups }) = &mut *self.arrivals.lock() {
            cgroups
                .retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(cgroup));
            cgroups.push(Arc::downgrade(cgroup));
            watch.watch(
                &self.hierarchy,
                cgroups.iter().filter_map(|cgroup| Some(cgroup.upgrade()?.path.clone())),
            );
        }
    }

    pub fn preload(&self, processes: Vec<Pid>) {
        let deadline = Instant::now() + PRELOAD_TIME;
        self.catch_up();
        for pid in processes {
            let leader = self.world.lock().processes.task(pid, Tid::leader_of(pid), now());
            let files = self.meet(&leader);
            files.iter().for_each(|file| self.symbolizer.open_early(file));
            // Checked last, so that a daemon that was held up still reads the one that just arrived.
            if !files.is_empty() && Instant::now() > deadline {
                break;
            }
        }
    }

    /// Reads the code and the threads' names of a process that is new to us, and returns its files.
    /// A thread can be gone by the time that its own first sample is read.
    pub fn meet(&self, task: &Task) -> Vec<Arc<Backing>> {
        let files = self.complete(&task.space, task.tid, Layer::Code);
        if !files.is_empty() {
            for tid in procfs::threads(task.pid).into_iter().take(MAX_THREADS_MET) {
                let thread = self.world.lock().processes.task(task.pid, tid, now());
                if thread.thread.comm.get().is_none() {
                    self.comm(&thread);
                }
            }
        }
        files
    }

    /// The name of a thread that no record has named, unless it has changed since `task` was.
    pub fn comm(&self, task: &Task) -> Option<Arc<str>> {
        let comm = procfs::comm(task.pid, task.tid)?;
        self.catch_up();
        let current = self.world.lock().processes.task(task.pid, task.tid, now()).thread;
        Arc::ptr_eq(&current, &task.thread).then(|| task.thread.comm.get_or_init(|| comm).clone())
    }
}

//! Processes that are in a cgroup before its session, or are moved into it. Their files, and the
//! mappings of those older than the tracker, can be had only while they live.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cgperf_kernel::cgroup::{Cgroup, MembershipWatch};
use cgperf_kernel::now;
use cgperf_record::{Pid, Tid};

use rustix::event::epoll;

use super::Tracker;

/// How long one cgroup's processes may take. The rest are read when they are sampled.
const PRELOAD_TIME: Duration = Duration::from_millis(200);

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
                &self.cgroups.hierarchy,
                cgroups.iter().filter_map(|cgroup| Some(cgroup.upgrade()?.path.clone())),
            );
        }
    }

    pub fn preload(&self, processes: Vec<Pid>) {
        let deadline = Instant::now() + PRELOAD_TIME;
        let judge = self.judge();
        self.catch_up();
        for pid in processes {
            let leader = Tid::leader_of(pid);
            let space = self.processes.table().task(pid, leader, now()).space;
            if self.holds.knows(&space) || !judge.is_profiled(pid) {
                continue;
            }
            match self.processes.meet(&space, leader) {
                Err(cgperf_symbols::Shortfall::Gone) => continue,
                // What stalls is read when a sample needs it.
                Err(_) => {}
                Ok(()) => _ = self.holds.open_all(&space),
            }
            // Checked last, so that a daemon that was held up still reads the one that just arrived.
            if Instant::now() > deadline {
                break;
            }
        }
    }
}

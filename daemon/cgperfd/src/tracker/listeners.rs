//! Those who need to hear of forks, exits and new cgroups.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use cgperf_process::Family;
use cgperf_record::{Record, TaskChange, Tid, Timestamp};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

const MAX_QUEUED_LINEAGE: usize = 1 << 18;

/// What `tasks` mode needs to know of who descends from whom.
#[derive(Clone, Copy, Debug)]
pub enum Lineage {
    Fork {
        parent: Tid,
        child: Tid,
        time: Timestamp,
    },
    Exit(Tid),
    /// The thread mapped or executed something, so it was not in the middle of a fork.
    Busy(Tid, Timestamp),
    /// Some of these are missing.
    Gap,
}

impl Lineage {
    pub(super) fn of(record: &Record<'_>, time: Timestamp) -> Option<Self> {
        match *record {
            Record::Fork(TaskChange { parent_tid, tid, .. }) => {
                Some(Self::Fork { parent: parent_tid, child: tid, time })
            }
            Record::Exit(TaskChange { tid, .. }) => Some(Self::Exit(tid)),
            Record::Mapping(mapping) => Some(Self::Busy(mapping.tid, time)),
            Record::Comm { tid, exec: true, .. } => Some(Self::Busy(tid, time)),
            _ => None,
        }
    }
}

pub type LineageQueue = Mutex<Vec<Lineage>>;

/// Each listens for as long as it keeps what it was given.
#[derive(Default)]
pub struct Listeners {
    lineage: Mutex<Vec<Weak<LineageQueue>>>,
    families: Mutex<Vec<Weak<Family>>>,
    cgroups: Mutex<Vec<Weak<OwnedFd>>>,
}

/// Also forgets those that have gone.
fn tell_each<T>(listeners: &Mutex<Vec<Weak<T>>>, tell: impl Fn(&T)) {
    listeners
        .lock()
        .retain(|listener| listener.upgrade().map(|listener| tell(&listener)).is_some());
}

impl Listeners {
    pub fn for_lineage(&self) -> Arc<LineageQueue> {
        let queue = Arc::default();
        self.lineage.lock().push(Arc::downgrade(&queue));
        queue
    }

    /// An eventfd that becomes readable when a cgroup is made.
    pub fn for_cgroups(&self) -> io::Result<Arc<OwnedFd>> {
        let listener = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        self.cgroups.lock().push(Arc::downgrade(&listener));
        Ok(listener)
    }

    /// The family gains each process that it starts, from the next record on.
    pub fn add_family(&self, family: &Arc<Family>) {
        let mut families = self.families.lock();
        families.retain(|known| known.as_ptr() != Arc::as_ptr(family));
        families.push(Arc::downgrade(family));
    }

    pub(super) fn tell_lineage(&self, news: &[Lineage]) {
        tell_each(&self.lineage, |queue| {
            let mut queue = queue.lock();
            queue.extend(news);
            if queue.len() > MAX_QUEUED_LINEAGE {
                *queue = vec![Lineage::Gap];
            }
        });
    }

    pub(super) fn tell_of_fork(&self, fork: &TaskChange) {
        tell_each(&self.families, |family| family.hear_fork(fork));
    }

    pub(super) fn tell_of_cgroup(&self) {
        tell_each(&self.cgroups, |listener| _ = rustix::io::write(listener, &1_u64.to_ne_bytes()));
    }
}

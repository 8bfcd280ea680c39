//! The tracker's two threads: one reads the side-band rings, and one does what may be slow.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{now, thread_exists};
use cgperf_record::{Pid, Timestamp};
use cgperf_symbols::{Backing, Symbolizer, procfs};
use rustix::event::{EventfdFlags, epoll, eventfd};

use super::Tracker;
use crate::collect::Collectors;

/// In a storm of forks, the rings are read no more often than this.
const WAKE_INTERVAL: Duration = Duration::from_millis(2);
const TIDY_INTERVAL: Duration = Duration::from_secs(2);
const TIDIES_PER_SCAN: u64 = 30;
const MAX_CHORES_WAITING: usize = 4096;

pub enum Chore {
    Open(Arc<Backing>),
    /// Something may have been moved into this cgroup.
    Preload(CgroupPath),
    BringIn(Pid, Range<u64>),
}

/// Dropping this ends the reader. The other thread ends with its channel.
pub struct Threads(Arc<OwnedFd>);

impl Drop for Threads {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

type Spawned = (Threads, SyncSender<Chore>, Sender<Weak<Tracker>>);

/// The threads begin once they are sent the tracker, and never keep it alive while they wait.
pub fn spawn(
    wakeups: OwnedFd,
    symbolizer: &Arc<Symbolizer>,
    collectors: &Arc<Collectors>,
) -> io::Result<Spawned> {
    let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
    epoll::add(&wakeups, &stop, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    let (to_do, chores) = mpsc::sync_channel(MAX_CHORES_WAITING);
    let (begin, begun) = mpsc::channel::<Weak<Tracker>>();
    let (begin_tidying, tidying_begun) = mpsc::channel();

    let (symbolizer, collectors) = (symbolizer.clone(), collectors.clone());
    thread::Builder::new().name("cgperf-tidy".into()).spawn(move || {
        if let Ok(tracker) = tidying_begun.recv() {
            do_chores(&tracker, &chores, &symbolizer, &collectors);
        }
        drop(symbolizer);
        cgperf_kernel::release_free_memory();
    })?;
    let threads = Threads(stop.clone());
    thread::Builder::new().name("cgperf-track".into()).spawn(move || {
        // Closing it would take it out of the epoll set before it had been noticed.
        let _stop = stop;
        let Ok(tracker) = begun.recv() else { return };
        let _ = begin_tidying.send(tracker.clone());
        let mut ready = Vec::with_capacity(64);
        while tracker.upgrade().map(|tracker| tracker.hear_news()).is_some() {
            thread::sleep(WAKE_INTERVAL);
            ready.clear();
            let _ = epoll::wait(&wakeups, rustix::buffer::spare_capacity(&mut ready), None);
        }
    })?;
    Ok((threads, to_do, begin))
}

fn do_chores(
    tracker: &Weak<Tracker>,
    chores: &Receiver<Chore>,
    symbolizer: &Symbolizer,
    collectors: &Collectors,
) {
    for round in 1_u64.. {
        let due = Instant::now() + TIDY_INTERVAL;
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            match chores.recv_timeout(left) {
                Ok(Chore::Open(backing)) => symbolizer.open_early(&backing),
                Ok(Chore::Preload(cgroup)) => tracker
                    .upgrade()
                    .iter()
                    .for_each(|it| it.preload(it.hierarchy.processes_in(&cgroup))),
                Ok(Chore::BringIn(pid, addresses)) => procfs::bring_in(pid, addresses),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        let Some(tracker) = tracker.upgrade() else { return };
        let thorough =
            tracker.had_gap.swap(false, Ordering::Relaxed) || round % TIDIES_PER_SCAN == 0;
        tracker.tidy(thorough, collectors);
    }
}

impl Tracker {
    /// A large buffer on the stack often has a page that is never used, and would cut every copy short.
    pub fn bring_in_stack(&self, pid: Pid, addresses: Range<u64>) {
        let _ = self.chores.try_send(Chore::BringIn(pid, addresses));
    }

    fn hear_news(&self) {
        self.catch_up();
        let stirred = self.arrivals.lock().as_ref().map(|arrivals| arrivals.watch.take_notices());
        stirred
            .into_iter()
            .flatten()
            .for_each(|cgroup| drop(self.chores.try_send(Chore::Preload(cgroup))));
    }

    fn tidy(&self, thorough: bool, collectors: &Collectors) {
        // A sample is stamped a little before it is published.
        const SLACK_NS: u64 = 100_000_000;
        if thorough {
            self.scan_cgroups();
            self.list_kernel_code(now());
        }
        let horizon = Timestamp(now().0.saturating_sub(SLACK_NS));
        collectors.tidy(horizon);
        let mut world = self.world.lock();
        world.processes.forget(horizon, now(), thorough, thread_exists);
        world.forget_credentials(horizon);
        drop(world);
        self.symbolizer.forget_unused();
        if self.symbolizer.kernel.notice_module_changes() {
            self.kernel_changes.fetch_add(1, Ordering::Relaxed);
        }
    }
}

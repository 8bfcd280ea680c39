//! The tracker's two threads: one reads the side-band rings, and one does what takes longer.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use cgperf_kernel::cgroup::CgroupPath;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};

use super::Tracker;
use crate::loader::EarlyOpener;

/// In a storm of forks, the rings are read no more often than this.
const WAKE_INTERVAL: Duration = Duration::from_millis(2);
/// A process whose files are held may exit outside the profiled cgroups.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
const TIDY_INTERVAL: Duration = Duration::from_secs(2);
const TIDIES_PER_SCAN: u64 = 30;
const MAX_ARRIVALS_WAITING: usize = 64;

/// Dropping this ends both.
pub struct Threads {
    stop: Arc<OwnedFd>,
    /// For cgroups into which something may have been moved.
    arrivals: SyncSender<CgroupPath>,
}

impl Drop for Threads {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
    }
}

/// What the threads will need, once there is a tracker.
pub struct Idle {
    wakeups: OwnedFd,
    stop: Arc<OwnedFd>,
    arrivals: Receiver<CgroupPath>,
}

pub fn prepare(wakeups: OwnedFd) -> io::Result<(Threads, Idle)> {
    let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
    epoll::add(&wakeups, &stop, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    let (sender, arrivals) = mpsc::sync_channel(MAX_ARRIVALS_WAITING);
    Ok((Threads { stop: stop.clone(), arrivals: sender }, Idle { wakeups, stop, arrivals }))
}

impl Idle {
    /// The threads never keep the tracker alive while they wait.
    pub fn start(self, tracker: &Arc<Tracker>) -> io::Result<()> {
        let Self { wakeups, stop, arrivals } = self;
        let own = Arc::downgrade(tracker);
        thread::Builder::new()
            .name("cgperf-tidy".into())
            .spawn(move || do_chores(&own, &arrivals))?;
        let own = Arc::downgrade(tracker);
        thread::Builder::new().name("cgperf-track".into()).spawn(move || {
            // Closing it would take it out of the epoll set before it had been noticed.
            let _stop = stop;
            listen(&own, &wakeups);
        })?;
        Ok(())
    }
}

fn listen(tracker: &Weak<Tracker>, wakeups: &OwnedFd) {
    let (mut ready, mut opener) = (Vec::with_capacity(64), EarlyOpener::default());
    while let Some(tracker) = tracker.upgrade() {
        let is_unfinished = tracker.open_new_files(&mut opener);
        let stirred =
            tracker.arrivals.lock().as_ref().map(|arrivals| arrivals.watch.take_notices());
        for cgroup in stirred.unwrap_or_default() {
            let _ = tracker.threads.arrivals.try_send(cgroup);
        }
        let longest = (!tracker.interests.is_host_wide()).then_some(LONGEST_SLEEP);
        let timeout = opener.time_left().or(longest).and_then(|it| Timespec::try_from(it).ok());
        drop(tracker);
        if is_unfinished || !ready.is_empty() {
            thread::sleep(WAKE_INTERVAL);
        }
        ready.clear();
        if !is_unfinished {
            let _ =
                epoll::wait(wakeups, rustix::buffer::spare_capacity(&mut ready), timeout.as_ref());
        }
    }
}

fn do_chores(tracker: &Weak<Tracker>, arrivals: &Receiver<CgroupPath>) {
    for round in 1_u64.. {
        let due = Instant::now() + TIDY_INTERVAL;
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            match (arrivals.recv_timeout(left), tracker.upgrade()) {
                (Err(RecvTimeoutError::Disconnected), _) | (_, None) => return,
                (Ok(cgroup), Some(tracker)) => {
                    tracker.preload(tracker.cgroups.hierarchy.processes_in(&cgroup))
                }
                (Err(RecvTimeoutError::Timeout), _) => {}
            }
        }
        let Some(tracker) = tracker.upgrade() else { return };
        tracker.tidy(round % TIDIES_PER_SCAN == 0);
    }
}

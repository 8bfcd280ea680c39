//! A thread that keeps a target covered with events as its threads and cgroups come and go.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cgperf_kernel::cgroup::MembershipWatch;
use cgperf_pipeline::gather::CgroupSelection;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::{Part, Target};
use crate::error::Error;
use crate::tracker::Tracker;

/// The longest that a thread which no notice tells of goes uncovered.
const SCAN_INTERVAL: Duration = Duration::from_millis(100);
const RESCAN_INTERVAL: Duration = Duration::from_millis(2);
/// How long a start waits for a target that forks without pause.
const SETTLING_TIME: Duration = Duration::from_secs(1);

pub trait Coverage: Send + 'static {
    /// Attaches to what is new, and returns how many threads that was.
    fn scan(&mut self) -> Result<u64, Error>;
    /// It needs to hear of each thread that is moved into the target.
    fn follows_threads(&self) -> bool;
    /// False while it should look again at once.
    fn is_settled(&self) -> bool;
}

#[derive(Default)]
pub struct Progress {
    pub late_threads: AtomicU64,
    /// Why some thread could not be covered, after which none is.
    pub failure: OnceLock<String>,
}

/// Follows the target until it is dropped.
pub struct Follower {
    pub progress: Arc<Progress>,
    stop: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

/// What tells that a target may have grown.
struct Notices {
    target: Target,
    tracker: Arc<Tracker>,
    /// Without inotify, whose instances are few, the scans still find every thread.
    moves: Option<MembershipWatch>,
    new_cgroups: Option<Arc<OwnedFd>>,
    labels_version: Option<u64>,
}

impl Notices {
    fn rearm(&mut self) {
        let (Some(watch), hierarchy) = (&mut self.moves, &self.target.reach.hierarchy) else {
            return;
        };
        watch.take_notices();
        watch.watch(
            hierarchy,
            self.target.cgroups().iter().flat_map(|top| hierarchy.subtree(&top.path)),
        );
    }

    /// Looks again at which cgroups have the target's labels, if that may have changed.
    fn rematch(&mut self) {
        let (Part::Named(matches), Some(listener)) = (&self.target.part, &self.new_cgroups) else {
            return;
        };
        let is_cgroup_new = rustix::io::read(listener, &mut [0; 8]).is_ok();
        if is_cgroup_new {
            matches.membership.catalog.read_logs();
        }
        let version = Some(matches.membership.version());
        let are_labels_new = std::mem::replace(&mut self.labels_version, version) != version;
        let is_one_gone = self.target.cgroups().iter().any(|top| top.is_removed());
        if (is_cgroup_new || are_labels_new || is_one_gone)
            && matches.refresh(&self.target.reach, &self.tracker)
        {
            self.target.cgroups().iter().for_each(|top| self.tracker.watch_arrivals(top));
            self.rearm();
        }
    }
}

impl Follower {
    /// Returns once what is there now is covered.
    pub fn start(
        mut coverage: impl Coverage,
        target: &Target,
        tracker: &Arc<Tracker>,
    ) -> Result<Self, Error> {
        let is_named = matches!(target.part, Part::Named(_));
        let mut notices = Notices {
            target: target.clone(),
            tracker: tracker.clone(),
            moves: (coverage.follows_threads() && target.task().is_none())
                .then(MembershipWatch::new)
                .and_then(Result::ok),
            new_cgroups: is_named
                .then(|| tracker.listeners.for_cgroups())
                .transpose()
                .map_err(Error::out_of_resources)?,
            labels_version: None,
        };
        notices.rearm();
        notices.rematch();
        let deadline = Instant::now() + SETTLING_TIME;
        while (coverage.scan()? > 0 || !coverage.is_settled()) && Instant::now() < deadline {
            thread::sleep(RESCAN_INTERVAL);
        }
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(Error::out_of_resources)?);
        let progress = Arc::<Progress>::default();
        let (own_stop, own_progress) = (stop.clone(), progress.clone());
        let run = move || {
            if let Err(error) = follow(coverage, notices, &own_stop, &own_progress) {
                let _ = own_progress.failure.set(error.message);
            }
        };
        let thread = thread::Builder::new()
            .name("cgperf-follow".into())
            .spawn(run)
            .map_err(Error::out_of_resources)?;
        Ok(Self { progress, stop, thread: Some(thread) })
    }
}

fn follow(
    mut coverage: impl Coverage,
    mut notices: Notices,
    stop: &OwnedFd,
    progress: &Progress,
) -> Result<(), Error> {
    let mut attached = 0;
    loop {
        let wait =
            if attached == 0 && coverage.is_settled() { SCAN_INTERVAL } else { RESCAN_INTERVAL };
        let others = notices
            .moves
            .iter()
            .map(AsFd::as_fd)
            .chain(notices.new_cgroups.iter().map(AsFd::as_fd));
        let mut ready: Vec<_> = [stop.as_fd()]
            .into_iter()
            .chain(others)
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let _ = poll(&mut ready, Timespec::try_from(wait).ok().as_ref());
        if !ready[0].revents().is_empty() {
            return Ok(());
        }
        let noticed = ready.iter().any(|notice| !notice.revents().is_empty());
        if noticed {
            notices.rearm();
        }
        notices.rematch();
        attached = coverage.scan()?;
        progress.late_threads.fetch_add(attached, Ordering::Relaxed);
        if noticed && attached == 0 {
            // The cgroup's owner could otherwise keep this thread busy by writing to its files.
            thread::sleep(RESCAN_INTERVAL);
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
        self.thread.take().map(JoinHandle::join);
    }
}

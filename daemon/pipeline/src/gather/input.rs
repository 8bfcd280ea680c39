//! What a session tells the collectors.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use cgperf_filter::Filter;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_process::{Family, Span};
use cgperf_record::{CgroupId, Tid, Timestamp};

/// A filter, with the cgroups that it names.
#[derive(Clone, Debug)]
pub struct BoundFilter {
    pub filter: Filter,
    pub cgroups: Vec<CgroupPath>,
}

impl BoundFilter {
    /// A bit for each of its cgroups that holds `path`.
    pub fn within(&self, path: Option<&CgroupPath>) -> u64 {
        let inside = |named: &CgroupPath| path.is_some_and(|path| named.contains(path));
        self.cgroups.iter().enumerate().map(|(bit, named)| u64::from(inside(named)) << bit).sum()
    }
}

/// Which samples of a source are a session's.
#[derive(Clone, Debug)]
pub enum Claim {
    /// The kernel has already chosen them.
    All,
    /// Those of a cgroup and its descendants. The others are some other session's.
    Share(CgroupPath, CgroupId),
    /// Likewise, but the others are from threads that left, and must be accounted for.
    UnlessForeign(CgroupPath, CgroupId),
}

/// The part of a source's samples that is one process's or thread's.
#[derive(Clone, Debug)]
pub enum TaskClaim {
    Process(Arc<Family>),
    Thread(Tid),
}

/// Narrows a claim to some of its cgroups.
pub trait CgroupSelection: Send + Sync {
    /// While this stays the same, so do the answers.
    fn version(&self) -> u64;
    /// `None` if that cannot be told yet.
    fn includes(&self, path: &CgroupPath) -> Option<bool>;
}

/// The session's side. Neither call may block.
pub trait InputOwner: Send + Sync {
    /// Asks it to take its batches early.
    fn wake(&self);
    /// Asks for more memory for a batch, until that is taken.
    fn grant(&self, bytes: usize) -> bool;
}

/// Where windows of history and their slots begin and end, on the samples' clock. No row spans two
/// windows.
pub struct WindowGrid {
    length_ns: u64,
    pub(crate) slot_ns: u64,
    phase_ns: AtomicU64,
}

impl WindowGrid {
    /// `slot` must divide `length`.
    pub fn new(length: Duration, slot: Duration) -> Self {
        let [length_ns, slot_ns] = [length, slot].map(|it| (it.as_nanos() as u64).max(1));
        Self { length_ns, slot_ns, phase_ns: AtomicU64::new(0) }
    }

    /// Some window ends at `boundary`.
    pub fn align(&self, boundary: Timestamp) {
        self.phase_ns.store(boundary.0 % self.length_ns, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn slot_start(&self, time: Timestamp) -> Timestamp {
        let ahead = self.length_ns - self.phase_ns.load(Ordering::Relaxed);
        Timestamp(time.0.saturating_sub(time.0.saturating_add(ahead) % self.slot_ns))
    }

    fn window_around(&self, time: Timestamp) -> Span {
        let phase = self.phase_ns.load(Ordering::Relaxed);
        let inside = (time.0 % self.length_ns + self.length_ns - phase) % self.length_ns;
        Span {
            from: Timestamp(time.0.saturating_sub(inside)),
            until: Timestamp(time.0.saturating_add(self.length_ns - inside)),
        }
    }
}

pub struct SessionInput {
    pub claim: Claim,
    pub selection: Option<Arc<dyn CgroupSelection>>,
    pub task: Option<TaskClaim>,
    pub filter: Option<BoundFilter>,
    pub windows: Option<Arc<WindowGrid>>,
    /// Someone wants to see each sample.
    pub wants_each_sample: AtomicBool,
    /// Some stream's filter asks about users.
    pub wants_credentials: AtomicBool,
    /// The most that one batch may hold.
    pub room: usize,
    /// Without one, a batch may take all of its room.
    pub owner: Option<Arc<dyn InputOwner>>,
}

impl SessionInput {
    /// For every sample of a source.
    pub fn all(room: usize) -> Self {
        Self {
            claim: Claim::All,
            selection: None,
            task: None,
            filter: None,
            windows: None,
            wants_each_sample: AtomicBool::new(false),
            wants_credentials: AtomicBool::new(false),
            room,
            owner: None,
        }
    }

    /// `None` if that cannot be told yet.
    pub fn wants_cgroup(&self, id: CgroupId, path: Option<&CgroupPath>) -> Option<bool> {
        let is_inside = match (&self.claim, path) {
            (Claim::All, _) => Some(true),
            // Another cgroup may have taken the path of one that was removed.
            (Claim::Share(top, top_id) | Claim::UnlessForeign(top, top_id), Some(path)) => {
                Some(id == *top_id || top != path && top.contains(path))
            }
            (_, None) => None,
        };
        match (is_inside, &self.selection, path) {
            (Some(true), Some(selection), Some(path)) => selection.includes(path),
            _ => is_inside,
        }
    }

    pub(super) fn window_around(&self, time: Timestamp) -> Span {
        match &self.windows {
            Some(grid) => grid.window_around(time),
            None => Span { from: Timestamp(0), until: Timestamp::MAX },
        }
    }
}

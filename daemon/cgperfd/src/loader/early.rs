//! Opens the files that profiled processes map before any sample asks, while they can still be reached.
//!
//! Most execs are of programs that have just run before. Their files are open already, so those mappings
//! wait and are seen to together. By then most of their processes have ended, and need no system call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cgperf_process::{AddressSpace, Backing};
use cgperf_record::{Pid, Tid};
use cgperf_symbols::Contents;
use hashbrown::HashMap;

use super::Holds;
use super::open::Opened;
use super::runtimes::may_have_walker;
use crate::io_pool::{self, Resource};

const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// Tells whether a process is profiled. It can block.
pub type IsProfiled = Arc<dyn Fn(Pid) -> bool + Send + Sync>;

struct NewFile {
    space: Arc<AddressSpace>,
    backing: Arc<Backing>,
    /// As another process has opened it.
    familiar: Option<Opened>,
}

type ByMount = HashMap<Resource, Vec<NewFile>>;

#[derive(Default)]
pub struct EarlyOpener {
    urgent: ByMount,
    waiting: ByMount,
    waiting_since: Option<Instant>,
}

fn has_ended(space: &AddressSpace) -> bool {
    space.is_superseded()
        || space.has_lost_leader()
            && !cgperf_kernel::thread_exists(space.pid, Tid::leader_of(space.pid))
}

impl Holds {
    /// It can block.
    fn open_each(&self, files: &[NewFile], is_profiled: &IsProfiled) {
        let mut is_unchanged = HashMap::new();
        for of_process in files.chunk_by(|a, b| a.space.id == b.space.id) {
            let space = &of_process[0].space;
            let (has_ended, mut is_wanted) = (has_ended(space), None);
            for NewFile { backing, familiar, .. } in of_process {
                if let Some(opened @ Opened { file, .. }) = familiar.as_ref().filter(|_| has_ended)
                    && *is_unchanged.entry(file.identity).or_insert_with(|| file.is_unchanged())
                {
                    backing.identity.get_or_init(|| file.identity);
                    self.hold(space, backing, opened, true);
                } else if *is_wanted
                    .get_or_insert_with(|| self.knows(space) || is_profiled(space.pid))
                {
                    self.open_early(space, backing);
                }
            }
        }
    }
}

impl EarlyOpener {
    pub fn add(&mut self, holds: &Holds, space: Arc<AddressSpace>, backing: Arc<Backing>) {
        let Some(mount) = backing.inode.map(Resource::mount_of) else { return };
        // An interpreter must be known from its first sample on.
        let familiar = holds.files.familiar(&backing).filter(|_| !may_have_walker(&backing));
        let list = if familiar.is_some() {
            self.waiting_since.get_or_insert_with(Instant::now);
            &mut self.waiting
        } else {
            &mut self.urgent
        };
        list.entry(mount).or_default().push(NewFile { space, backing, familiar });
    }

    /// `None` while no mapping waits.
    pub fn time_left(&self) -> Option<Duration> {
        self.waiting_since.map(|since| LONGEST_WAIT.saturating_sub(since.elapsed()))
    }

    /// Has the pool open the files that are due.
    pub fn start(&mut self, holds: &Arc<Holds>, is_profiled: impl Fn() -> IsProfiled) {
        if self.time_left().is_some_and(|left| left.is_zero()) {
            self.waiting_since = None;
            for (mount, files) in std::mem::take(&mut self.waiting) {
                self.urgent.entry(mount).or_default().extend(files);
            }
        }
        for (mount, files) in std::mem::take(&mut self.urgent) {
            let (holds, is_profiled) = (holds.clone(), is_profiled());
            // If it is refused, they are opened when a sample needs them.
            let _ = io_pool::spawn(mount, move || holds.open_each(&files, &is_profiled));
        }
    }
}

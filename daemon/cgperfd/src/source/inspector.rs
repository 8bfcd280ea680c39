//! Looks up the pages of a target's processes, and opens watchpoints, for a session that follows growth.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_pipeline::gather::CgroupSelection;
use cgperf_pipeline::{AnonymousPage, Inspector, MAX_HITS};
use cgperf_record::{Address, Pid, Tid};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{OwnerId, Part, Source, Target};
use crate::io_pool::{self, Resource};
use crate::procfs;

/// In an entry of `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const OF_FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
const FRAME: u64 = (1 << 55) - 1;
/// The end of a heap is looked for within so many reads, of so many pages each.
const FRONTIER_READS: u64 = 64;
const PAGES_IN_A_READ: usize = 256;
/// Opening a watchpoint interrupts every CPU. On average it rests so many times as long as that takes.
const REST_FACTOR: u32 = 100;
const BURST: std::time::Duration = std::time::Duration::from_secs(1);

fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

struct PageMap(File);

impl PageMap {
    fn open(pid: Pid) -> Option<Self> {
        File::open(procfs::path(Tid::leader_of(pid), "pagemap")?).ok().map(Self)
    }

    fn entries<const N: usize>(&self, first_page: u64) -> Option<[u64; N]> {
        let mut entries = [[0; 8]; N];
        self.0.read_exact_at(entries.as_flattened_mut(), first_page * 8).ok()?;
        Some(entries.map(u64::from_ne_bytes))
    }

    fn page_at(&self, address: Address) -> Option<AnonymousPage> {
        let [entry] = self.entries(address.0 / page_bytes())?;
        (entry & (PRESENT | OF_FILE) == PRESENT).then(|| AnonymousPage {
            physical: Some(entry & FRAME)
                .filter(|&it| it != 0)
                .and_then(|it| it.checked_mul(page_bytes())),
            is_exclusive: entry & EXCLUSIVE != 0,
        })
    }

    fn frontier(&self, from: Address) -> Option<Address> {
        (0..FRONTIER_READS).find_map(|read| {
            let first = from.0 / page_bytes() + read * PAGES_IN_A_READ as u64;
            let absent =
                self.entries::<PAGES_IN_A_READ>(first)?.iter().position(|it| it & PRESENT == 0)?;
            Some(Address((first + absent as u64) * page_bytes()))
        })
    }
}

struct Watches {
    open: HashMap<Address, OwnerId>,
    rests_until: Instant,
}

pub struct PageInspector {
    source: Arc<Source>,
    target: Target,
    watches: Mutex<Watches>,
}

impl PageInspector {
    pub fn new(source: &Arc<Source>, target: &Target) -> Self {
        let watches = Mutex::new(Watches { open: HashMap::new(), rests_until: Instant::now() });
        Self { source: source.clone(), target: target.clone(), watches }
    }

    fn pids(&self) -> Vec<Pid> {
        let (target, hierarchy) = (&self.target, &self.target.reach.hierarchy);
        match &target.part {
            Part::Process(_, family) => family.members(),
            Part::Thread(task) => vec![task.pid],
            _ => (target.cgroups().iter().flat_map(|top| hierarchy.subtree(&top.path)))
                .filter(|path| target.membership().is_none_or(|it| it.includes(path) == Some(true)))
                .flat_map(|path| hierarchy.processes_in(&path))
                .collect(),
        }
    }
}

impl Inspector for PageInspector {
    fn page_bytes(&self) -> u64 {
        page_bytes()
    }

    fn processes(&self) -> Vec<(Pid, u64)> {
        self.pids().into_iter().map(|pid| (pid, self.anonymous_bytes(pid))).collect()
    }

    fn anonymous_bytes(&self, pid: Pid) -> u64 {
        procfs::resident_memory(pid).map_or(0, |memory| memory.anonymous)
    }

    fn pages(&self, pid: Pid, starts: Vec<Address>) -> Option<Vec<Option<AnonymousPage>>> {
        let look_up = move || {
            let map = PageMap::open(pid);
            starts.into_iter().map(|start| map.as_ref()?.page_at(start)).collect()
        };
        io_pool::call(Resource::Process(pid), look_up).ok()
    }

    fn frontier(&self, pid: Pid, from: Address) -> Option<Address> {
        io_pool::call(Resource::Process(pid), move || PageMap::open(pid)?.frontier(from)).ok()?
    }

    fn watch(&self, address: Address, cgroup: Option<&CgroupPath>) -> bool {
        let (mut watches, began, tops) =
            (self.watches.lock(), Instant::now(), self.target.cgroups());
        let top = tops.iter().find(|top| cgroup.is_some_and(|it| top.path.contains(it)));
        let Some(top) = top.filter(|_| watches.rests_until < began + BURST) else { return false };
        let owner = self.source.watch(address, top, MAX_HITS);
        watches.rests_until = watches.rests_until.max(began) + began.elapsed() * REST_FACTOR;
        watches.open.extend(owner.map(|owner| (address, owner)));
        owner.is_some()
    }

    fn unwatch(&self, address: Address) {
        let owner = self.watches.lock().open.remove(&address);
        owner.into_iter().for_each(|owner| self.source.detach(owner));
    }
}

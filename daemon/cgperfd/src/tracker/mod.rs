//! Follows every process and cgroup of the host, for as long as some session runs.
//!
//! It is host-wide because a cgroup's own events say nothing of a process before it is moved in.

mod arrivals;
mod debuginfod;
mod family;
mod namespace;
mod sideband;
mod threads;
mod world;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Weak};

use cgperf_kernel::cgroup::{CgroupPath, Hierarchy};
use cgperf_kernel::{Host, now};
use cgperf_record::{Record, TaskChange, Tid, Timestamp};
use cgperf_symbols::{AddressSpace, Backing, Layer, Settings, Symbolizer, procfs};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, epoll, eventfd};

pub use family::Family;
use namespace::MountedPart;
pub use sideband::sideband_ring_bytes;
use sideband::{News, Sideband};
use threads::Chore;
pub use world::ProcessTable;

use crate::collect::Collectors;
use crate::config::Config;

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

pub type LineageQueue = Mutex<Vec<Lineage>>;
const MAX_QUEUED_LINEAGE: usize = 1 << 18;

pub struct Tracker {
    pub world: Arc<Mutex<ProcessTable>>,
    pub symbolizer: Arc<Symbolizer>,
    /// Counts the times that a module came or went.
    pub kernel_changes: AtomicU64,
    pub has_own_pid_namespace: bool,
    hierarchy: Hierarchy,
    mounted: MountedPart,
    sideband: Mutex<Sideband>,
    started: Timestamp,
    /// How many sessions want mappings of data, and since when they have been followed.
    data: Mutex<(usize, Timestamp)>,
    listeners: Mutex<Vec<Weak<LineageQueue>>>,
    families: Mutex<Vec<Weak<Family>>>,
    cgroup_listeners: Mutex<Vec<Weak<OwnedFd>>>,
    arrivals: Mutex<Option<arrivals::Arrivals>>,
    chores: SyncSender<Chore>,
    had_gap: AtomicBool,
    _threads: threads::Threads,
}

/// Mappings of data are followed until this is dropped.
pub struct DataLease(Arc<Tracker>);

impl Drop for DataLease {
    fn drop(&mut self) {
        let mut data = self.0.data.lock();
        data.0 -= 1;
        if data.0 == 0 {
            let _ = self.0.sideband.lock().follow_data(false);
        }
    }
}

impl Tracker {
    pub fn start(
        host: &Host,
        hierarchy: &Hierarchy,
        config: &Config,
        collectors: &Arc<Collectors>,
    ) -> io::Result<Arc<Self>> {
        let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let sideband = Sideband::open(&host.cpus, &wakeups)?;
        let open_files = (host.max_descriptors / 4).min(8192) as usize;
        let symbolizer = Arc::new(Symbolizer::new(Settings {
            memory: config.limits.symbol_memory.0 as usize,
            open_files,
            debug_server: debuginfod::server(config),
            attach_to_jvms: config.attach_to_jvms,
            recorded: None,
        }));
        let arrivals = Mutex::new(arrivals::Arrivals::new(&wakeups));
        let (threads, chores, begin) = threads::spawn(wakeups, &symbolizer, collectors)?;
        let tracker = Arc::new(Self {
            world: Arc::default(),
            symbolizer,
            kernel_changes: AtomicU64::new(0),
            has_own_pid_namespace: host.has_own_pid_namespace,
            hierarchy: hierarchy.clone(),
            mounted: MountedPart::new(hierarchy),
            families: Mutex::default(),
            cgroup_listeners: Mutex::default(),
            sideband: Mutex::new(sideband),
            started: now(),
            data: Mutex::default(),
            listeners: Mutex::default(),
            arrivals,
            chores,
            had_gap: AtomicBool::new(false),
            _threads: threads,
        });
        let _ = begin.send(Arc::downgrade(&tracker));
        tracker.scan_cgroups();
        tracker.list_kernel_code(Timestamp(0));
        Ok(tracker)
    }

    /// Brings the world up to this moment.
    pub fn catch_up(&self) {
        let mut sideband = self.sideband.lock();
        let (mut world, mut lineage) = (None, Vec::new());
        sideband.read(|news| {
            let world = world.get_or_insert_with(|| self.world.lock());
            match news {
                News::Record(Record::Cgroup { id, path }, time) => {
                    let path = CgroupPath::from_bytes(path)
                        .and_then(|path| self.mounted.path_of(&self.hierarchy, id, &path));
                    world.cgroups.extend(path.map(|path| (id, (path, time))));
                    self.announce_cgroup();
                }
                News::Record(record, time) => {
                    if let Record::Fork(fork) = &record
                        && fork.pid != fork.parent_pid
                    {
                        self.families
                            .lock()
                            .iter()
                            .filter_map(Weak::upgrade)
                            .for_each(|family| family.hear_fork(fork));
                    }

                    if let Some(backing) = world.apply(&record, time) {
                        // A file that misses its turn is opened when a sample needs it.
                        let _ = self.chores.try_send(Chore::Open(backing));
                    }
                    lineage.extend(Lineage::of(&record, time));
                }
                News::Gap(span) => {
                    world.processes.distrust(span);
                    world.processes.kernel_code.remove_all(span.from);
                    self.had_gap.store(true, Ordering::Relaxed);
                    lineage.push(Lineage::Gap);
                }
            }
        });
        drop(world);
        self.listeners.lock().retain(|listener| {
            let Some(queue) = listener.upgrade() else { return false };
            let mut queue = queue.lock();
            queue.extend(&lineage);
            if queue.len() > MAX_QUEUED_LINEAGE {
                *queue = vec![Lineage::Gap];
            }
            true
        });
    }

    pub fn lost(&self) -> u64 {
        self.sideband.lock().lost
    }

    pub fn listen(&self) -> Arc<LineageQueue> {
        let queue = Arc::default();
        self.listeners.lock().push(Arc::downgrade(&queue));
        queue
    }

    /// An eventfd that becomes readable when a cgroup is made.
    pub fn listen_for_cgroups(&self) -> io::Result<Arc<OwnedFd>> {
        let listener = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        self.cgroup_listeners.lock().push(Arc::downgrade(&listener));
        Ok(listener)
    }

    fn announce_cgroup(&self) {
        self.cgroup_listeners.lock().retain(|listener| {
            listener
                .upgrade()
                .inspect(|listener| _ = rustix::io::write(listener, &1_u64.to_ne_bytes()))
                .is_some()
        });
    }

    /// Adds the BPF programs that no record has told of, as if they were there from `since`.
    fn list_kernel_code(&self, since: Timestamp) {
        let programs = cgperf_kernel::bpf::loaded_code();
        self.catch_up();
        let known = &mut self.world.lock().processes.kernel_code;
        programs.into_iter().for_each(|code| known.add_listed(code.addresses, &code.name, since));
    }

    pub fn follow_data(self: &Arc<Self>) -> io::Result<DataLease> {
        let mut data = self.data.lock();
        if data.0 == 0 {
            self.sideband.lock().follow_data(true)?;
            data.1 = now();
        }
        data.0 += 1;
        Ok(DataLease(self.clone()))
    }

    /// Reads from /proc what no record has told, and returns the files that it found.
    pub fn complete(&self, space: &AddressSpace, tid: Tid, layer: Layer) -> Vec<Arc<Backing>> {
        let since = if layer == Layer::Code { self.started } else { self.data.lock().1 };
        if !space.needs_procfs(layer, since) {
            return Vec::new();
        }
        let Some(regions) = procfs::regions(space.pid, tid, layer) else { return Vec::new() };
        self.catch_up();
        space.complete(layer, &regions, since, now());
        regions
            .into_iter()
            .map(|region| region.backing)
            .filter(|backing| backing.is_file())
            .collect()
    }

    /// Removal is silent, and a creation record can be lost.
    fn scan_cgroups(&self) {
        const KEPT_AFTER_REMOVAL_NS: u64 = 10_000_000_000;
        let time = now();
        let paths = self.hierarchy.subtree(&CgroupPath::root());
        let found: Vec<_> = paths
            .into_iter()
            .filter_map(|path| Some((self.hierarchy.id_of(&path)?, path)))
            .collect();
        let cgroups = &mut self.world.lock().cgroups;
        let previous_scan = cgroups
            .values()
            .filter(|(path, _)| path.parent().is_none())
            .map(|(_, seen)| *seen)
            .max();
        cgroups.extend(found.into_iter().map(|(id, path)| (id, (path, time))));
        // One that the previous scan saw may have been removed only just now.
        let oldest = previous_scan.unwrap_or_default().0.saturating_sub(KEPT_AFTER_REMOVAL_NS);
        cgroups.retain(|_, (_, seen)| seen.0 >= oldest);
        self.announce_cgroup();
    }
}

impl Lineage {
    fn of(record: &Record<'_>, time: Timestamp) -> Option<Self> {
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

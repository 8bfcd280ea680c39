//! Follows every process and cgroup of the host, for as long as some session runs.
//!
//! The record of who mapped what is host-wide, because a cgroup's own events say nothing of a process
//! before it is moved in. But it is read lazily. Only what happens in profiled cgroups is heard at
//! once, and only their files are opened.

mod arrivals;
mod cgroups;
mod interests;
mod listeners;
mod sideband;
mod threads;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cgperf_filter::Credentials;
use cgperf_kernel::cgroup::Hierarchy;
use cgperf_kernel::{Host, now};
use cgperf_process::{Change, Layer, Maps, ProcFs, ProcessTable, Processes};
use cgperf_record::{Pid, Record, Tid, Timestamp};
use cgperf_symbols::Shortfall;
use parking_lot::Mutex;
use rustix::event::epoll;

use arrivals::Arrivals;
use cgroups::Cgroups;
use interests::Interests;
pub use interests::{Interest, InterestLease};
pub use listeners::{Lineage, LineageQueue, Listeners};
use sideband::{News, Sideband};

use crate::budget::{Budget, Priority, Share, Use};
use crate::loader::Holds;
use crate::procfs;

/// Rings whose samples must be read before the processes that they are of can be forgotten.
pub trait SampleRings: Send + Sync {
    fn read_until(&self, horizon: Timestamp);
}

/// How many sessions want mappings of data, and since when those have been followed.
#[derive(Default)]
struct DataMappings {
    leases: usize,
    since: Timestamp,
}

pub struct Tracker {
    pub processes: Processes,
    pub listeners: Listeners,
    cgroups: Cgroups,
    holds: Arc<Holds>,
    sideband: Mutex<Sideband>,
    interests: Interests,
    arrivals: Mutex<Option<Arrivals>>,
    sample_rings: Mutex<Vec<Weak<dyn SampleRings>>>,
    started: Timestamp,
    data: Mutex<DataMappings>,
    had_gap: AtomicBool,
    table_memory: Mutex<Share>,
    _ring_memory: Share,
    threads: threads::Threads,
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.holds.end_all();
    }
}

/// Mappings of data are followed until this is dropped.
pub struct DataLease(Arc<Tracker>);

impl Drop for DataLease {
    fn drop(&mut self) {
        let mut data = self.0.data.lock();
        data.leases -= 1;
        if data.leases == 0 {
            let _ = self.0.sideband.lock().follow_data(false);
        }
    }
}

/// The host's own /proc.
struct HostProcFs(Weak<Tracker>);

impl ProcFs for HostProcFs {
    fn maps(&self, pid: Pid, tid: Tid) -> Result<Maps, Shortfall> {
        // Without records, nothing would tell that the process has run another program since.
        self.0.upgrade().ok_or(Shortfall::Gone)?;
        procfs::maps(pid, tid)
    }

    fn comm(&self, pid: Pid, tid: Tid) -> Option<Arc<str>> {
        procfs::comm(pid, tid)
    }

    fn threads(&self, pid: Pid) -> Vec<Tid> {
        procfs::threads(pid)
    }

    fn credentials(&self, pid: Pid, tid: Tid) -> Option<Credentials> {
        let status = procfs::status(tid).filter(|status| status.pid == pid)?;
        Some(Credentials { uid: status.uid, gid: status.gid })
    }

    fn followed_since(&self, layer: Layer) -> Timestamp {
        match (self.0.upgrade(), layer) {
            (Some(tracker), Layer::Code) => tracker.started,
            (Some(tracker), Layer::Data) => tracker.data.lock().since,
            (None, _) => Timestamp(0),
        }
    }

    fn catch_up(&self) -> Timestamp {
        if let Some(tracker) = self.0.upgrade() {
            tracker.catch_up();
        }
        now()
    }
}

impl Tracker {
    pub fn start(
        host: &Host,
        hierarchy: &Hierarchy,
        holds: &Arc<Holds>,
        budget: &Arc<Budget>,
    ) -> io::Result<Arc<Self>> {
        let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let sideband = Sideband::open(&host.cpus, &wakeups)?;
        let interests = Interests::open(&host.cpus, &wakeups)?;
        let arrivals = Arrivals::new(&wakeups);
        let (threads, idle) = threads::prepare(wakeups)?;
        let mut ring_memory = budget.share(Use::Rings, Priority::Declared);
        ring_memory.set(crate::plan::tracker_ring_bytes(host) as usize);
        let tracker = Arc::new_cyclic(|own| Self {
            processes: Processes::live(Arc::new(HostProcFs(own.clone()))),
            listeners: Listeners::default(),
            cgroups: Cgroups::new(hierarchy),
            holds: holds.clone(),
            sideband: Mutex::new(sideband),
            interests,
            arrivals: Mutex::new(arrivals),
            sample_rings: Mutex::default(),
            started: now(),
            data: Mutex::default(),
            had_gap: AtomicBool::new(false),
            table_memory: Mutex::new(budget.share(Use::Processes, Priority::Declared)),
            _ring_memory: ring_memory,
            threads,
        });
        idle.start(&tracker)?;
        tracker.scan_cgroups();
        tracker.list_kernel_code(Timestamp(0));
        Ok(tracker)
    }

    /// Brings the process table up to this moment.
    pub fn catch_up(&self) {
        let mut sideband = self.sideband.lock();
        let mut table = None;
        let mut lineage = Vec::new();
        sideband.read(|news| {
            let table = table.get_or_insert_with(|| self.processes.table());
            match news {
                News::Record(record, time) => {
                    self.apply(table, &record, time);
                    lineage.extend(Lineage::of(&record, time));
                }
                News::Gap(span) => {
                    table.distrust(span);
                    self.had_gap.store(true, Ordering::Relaxed);
                    lineage.push(Lineage::Gap);
                }
            }
        });
        drop(table);
        self.listeners.tell_lineage(&lineage);
    }

    fn apply(&self, table: &mut ProcessTable, record: &Record<'_>, time: Timestamp) {
        match *record {
            Record::Cgroup { id, path } => {
                self.cgroups.add(table, id, path, time);
                return self.listeners.tell_of_cgroup();
            }
            Record::Fork(ref fork) if fork.pid != fork.parent_pid => {
                self.listeners.tell_of_fork(fork)
            }
            _ => {}
        }
        match table.apply(record, time) {
            Some(Change::MappedFile { space, backing }) => {
                self.interests.note_mapping(space, backing)
            }
            Some(Change::Forked { parent, child }) => self.holds.inherit(&parent, &child),
            Some(Change::MayHaveEnded(space)) => self.holds.may_have_ended(&space),
            None => {}
        }
    }

    pub fn lost(&self) -> u64 {
        self.sideband.lock().lost
    }

    pub fn add_sample_rings(&self, rings: Weak<dyn SampleRings>) {
        let mut all = self.sample_rings.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(rings);
    }

    pub fn follow_data(self: &Arc<Self>) -> io::Result<DataLease> {
        let mut data = self.data.lock();
        if data.leases == 0 {
            self.sideband.lock().follow_data(true)?;
            data.since = now();
        }
        data.leases += 1;
        Ok(DataLease(self.clone()))
    }

    /// Adds the BPF programs that no record has told of, as if they were there from `since`.
    fn list_kernel_code(&self, since: Timestamp) {
        let programs = cgperf_kernel::bpf::loaded_code();
        self.catch_up();
        let known = &mut self.processes.table().kernel_code;
        for code in programs {
            known.add_listed(code.addresses, &code.name, since);
        }
    }

    fn scan_cgroups(&self) {
        self.cgroups.scan(&self.processes);
        self.listeners.tell_of_cgroup();
    }

    /// Forgets what has ended. With `is_thorough` it also finds what no record has told of.
    fn tidy(&self, is_thorough: bool) {
        // A sample is stamped a little before it is published.
        const SLACK_NS: u64 = 100_000_000;
        let is_thorough = self.had_gap.swap(false, Ordering::Relaxed) || is_thorough;
        if is_thorough {
            self.scan_cgroups();
            self.list_kernel_code(now());
        }
        let horizon = Timestamp(now().0.saturating_sub(SLACK_NS));
        self.catch_up();
        let all_rings = self.sample_rings.lock().clone();
        for rings in all_rings.iter().filter_map(Weak::upgrade) {
            rings.read_until(horizon);
        }
        let mut table = self.processes.table();
        table.forget(horizon, now(), is_thorough, cgperf_kernel::thread_exists);
        self.table_memory.lock().set(table.bytes());
    }
}

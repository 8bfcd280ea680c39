//! Follows fork, exec, mmap and exit.

use std::sync::{Arc, OnceLock};

use cgperf_filter::Credentials;
use cgperf_kernel::cgroup::CgroupPath;
use cgperf_record::{CgroupId, Mapping, Pid, Record, TaskChange, Tid, Timestamp};
use hashbrown::{HashMap, HashSet};

use crate::history::History;
use crate::{AddressSpace, Backing, KernelCode, Layer, Region, Span};

/// A thread under one name.
#[derive(Debug, Default)]
pub struct Thread {
    /// Unset until a record or /proc supplies it.
    pub comm: OnceLock<Arc<str>>,
    /// 0 for a thread that was there before we looked. It tells apart two uses of one tid.
    pub born: Timestamp,
}

/// What a sample's pid and tid meant, and for how long they meant just that.
#[derive(Clone, Debug)]
pub struct Task {
    pub pid: Pid,
    pub tid: Tid,
    pub thread: Arc<Thread>,
    pub space: Arc<AddressSpace>,
    pub span: Span,
}

#[derive(Debug, Default)]
struct ThreadEntry {
    pid: Pid,
    names: History<Arc<Thread>>,
    exited: Option<Timestamp>,
}

#[derive(Debug, Default)]
struct ProcessEntry {
    images: History<Arc<AddressSpace>>,
    /// Found gone, at this time.
    ended: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub struct KnownCgroup {
    pub path: CgroupPath,
    /// The last time that it was known to exist.
    pub seen: Timestamp,
}

/// What a record meant, for whoever holds a process's files open.
pub enum Change {
    MappedFile {
        space: Arc<AddressSpace>,
        backing: Arc<Backing>,
    },
    Forked {
        parent: Arc<AddressSpace>,
        child: Arc<AddressSpace>,
    },
    /// Its process has run another program, or its main thread has exited.
    MayHaveEnded(Arc<AddressSpace>),
}

#[derive(Debug, Default)]
pub struct ProcessTable {
    pub kernel_code: KernelCode,
    pub cgroups: HashMap<CgroupId, KnownCgroup>,
    /// By thread and its birth, for when it is gone.
    pub(crate) credentials: HashMap<(Tid, Timestamp), Credentials>,
    processes: HashMap<Pid, ProcessEntry>,
    threads: HashMap<Tid, ThreadEntry>,
}

impl ProcessTable {
    /// Records must come in time order.
    pub fn apply(&mut self, record: &Record<'_>, time: Timestamp) -> Option<Change> {
        match *record {
            Record::Cgroup { id, path } => {
                self.cgroups
                    .insert(id, KnownCgroup { path: CgroupPath::from_bytes(path)?, seen: time });
            }
            // Every process outside our pid namespace has the number 0, so nothing can be known of any.
            Record::Mapping(Mapping { pid: Pid(0), .. })
            | Record::Comm { pid: Pid(0), .. }
            | Record::Fork(TaskChange { pid: Pid(0), .. })
            | Record::Exit(TaskChange { pid: Pid(0), .. }) => {}
            Record::KernelCode { start, is_removed: true, .. } => {
                self.kernel_code.remove(start, time)
            }
            Record::KernelCode { start, length, name, .. } => {
                self.kernel_code.add(
                    start.0..start.0.saturating_add(length.into()),
                    &String::from_utf8_lossy(name),
                    time,
                );
            }
            Record::Mapping(ref mapping) => {
                let region = Region::new(mapping, Some(time));
                let backing = region.backing.clone();
                let layer = if mapping.executable { Layer::Code } else { Layer::Data };
                let space = self.space_at(mapping.pid, time).0;
                space.map(layer, region);
                if mapping.executable && backing.is_file() {
                    return Some(Change::MappedFile { space: space.clone(), backing });
                }
            }
            Record::Comm { pid, tid, name, exec } => {
                let born = self.thread_at(pid, tid, time).0.born;
                let comm = Arc::<str>::from(String::from_utf8_lossy(name)).into();
                self.begin_thread(pid, tid, time, Thread { comm, born });
                if exec {
                    let previous = self.latest_space(pid);
                    self.begin_image(pid, time, Arc::new(AddressSpace::after_exec(pid, time)));
                    return previous.map(Change::MayHaveEnded);
                }
            }
            Record::Fork(TaskChange { pid, parent_pid, tid, parent_tid, .. }) => {
                let comm = self.thread_at(parent_pid, parent_tid, time).0.comm.clone();
                self.begin_thread(pid, tid, time, Thread { comm, born: time });
                if pid != parent_pid {
                    let parent = self.space_at(parent_pid, time).0.clone();
                    let child = Arc::new(parent.forked(pid));
                    self.begin_image(pid, time, child.clone());
                    return Some(Change::Forked { parent, child });
                }
            }
            Record::Exit(TaskChange { pid, tid, .. }) => {
                let entry = self.threads.entry(tid).or_default();
                entry.pid = pid;
                entry.exited = Some(time);
                if tid == Tid::leader_of(pid) {
                    let space = self.latest_space(pid)?;
                    space.lose_leader();
                    return Some(Change::MayHaveEnded(space));
                }
            }
            _ => {}
        }
        None
    }

    fn latest_space(&self, pid: Pid) -> Option<Arc<AddressSpace>> {
        self.processes.get(&pid)?.images.latest().cloned()
    }

    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        const THREAD_BYTES: usize = 256;
        let spaces = self.processes.values().filter_map(|entry| entry.images.latest());
        spaces.map(|space| space.bytes()).sum::<usize>()
            + self.threads.len() * THREAD_BYTES
            + self.threads.capacity() * size_of::<(Tid, ThreadEntry)>()
            + self.cgroups.len() * THREAD_BYTES
    }

    fn begin_image(&mut self, pid: Pid, time: Timestamp, space: Arc<AddressSpace>) {
        let entry = self.processes.entry(pid).or_default();
        // An exec within a gap can be read after the gap, and then /proc must tell of what came later.
        if entry.images.changes_after(time) {
            space.supersede();
        } else if let Some(previous) = entry.images.latest() {
            previous.supersede();
        }
        entry.images.set(time, space);
        entry.ended = None;
    }

    fn begin_thread(&mut self, pid: Pid, tid: Tid, time: Timestamp, thread: Thread) {
        let entry = self.threads.entry(tid).or_default();
        entry.names.set(time, Arc::new(thread));
        (entry.pid, entry.exited) = (pid, None);
    }

    fn space_at(&mut self, pid: Pid, time: Timestamp) -> (&Arc<AddressSpace>, Span) {
        let images = &mut self.processes.entry(pid).or_default().images;
        images.at(time, |superseded| Arc::new(AddressSpace::unknown(pid, superseded)))
    }

    fn thread_at(&mut self, pid: Pid, tid: Tid, time: Timestamp) -> (&Arc<Thread>, Span) {
        let entry = self
            .threads
            .entry(tid)
            .or_insert_with(|| ThreadEntry { pid, ..ThreadEntry::default() });
        entry.names.at(time, |_| Arc::default())
    }

    pub fn task(&mut self, pid: Pid, tid: Tid, time: Timestamp) -> Task {
        let (thread, named) = self.thread_at(pid, tid, time);
        let thread = thread.clone();
        let (space, image) = self.space_at(pid, time);
        let span = named.overlap(image).overlap(space.unchanged_around(time));
        let space = space.clone();
        Task {
            pid,
            tid,
            thread,
            space,
            span: span.overlap(self.kernel_code.unchanged_around(time)),
        }
    }

    pub fn process_of(&self, tid: Tid) -> Option<Pid> {
        let as_leader = || Some(Pid(tid.0)).filter(|pid| self.processes.contains_key(pid));
        self.threads.get(&tid).map(|entry| entry.pid).or_else(as_leader)
    }

    pub fn born(&mut self, pid: Pid, tid: Tid, time: Timestamp) -> Timestamp {
        self.thread_at(pid, tid, time).0.born
    }

    /// Whether the thread born at `born` had exited by `time`, or is no longer remembered.
    pub fn has_exited(&self, tid: Tid, born: Timestamp, time: Timestamp) -> bool {
        self.threads.get(&tid).is_none_or(|entry| {
            let reused = |thread: &Arc<Thread>| thread.born > born && thread.born < time;
            entry.exited.is_some_and(|exited| exited < time)
                || entry.names.latest().is_some_and(reused)
        })
    }

    /// Whether a fork record announced the thread that now has this id.
    pub fn saw_birth(&self, tid: Tid) -> bool {
        let entry = self.threads.get(&tid).filter(|entry| entry.exited.is_none());
        entry.and_then(|entry| entry.names.latest()).is_some_and(|thread| thread.born.0 > 0)
    }

    /// [`Self::forget`] for a recording, where only its records can say who is alive.
    pub fn forget_exited(&mut self, horizon: Timestamp, now: Timestamp) {
        let living = self.threads.values().filter(|entry| entry.exited.is_none());
        let living: HashSet<Pid> = living.map(|entry| entry.pid).collect();
        let seen: HashSet<Pid> = self.threads.values().map(|entry| entry.pid).collect();
        self.forget(horizon, now, false, |pid, _| living.contains(&pid) || !seen.contains(&pid));
    }

    /// Side-band records were lost in `gap`, so anything may have changed. Samples in the gap get
    /// no names rather than wrong ones, and those after it get theirs from /proc.
    pub fn distrust(&mut self, gap: Span) {
        self.kernel_code.remove_all(gap.from);
        for (&pid, entry) in &mut self.processes {
            entry.images.latest().inspect(|previous| previous.supersede());
            entry.images.set(gap.from, Arc::new(AddressSpace::unknown(pid, true)));
            entry.images.set(gap.until, Arc::new(AddressSpace::unknown(pid, false)));
        }
        for entry in self.threads.values_mut() {
            let born = entry.names.latest().map_or(gap.from, |thread| thread.born);
            entry.names.set(gap.from, Arc::new(Thread { born, ..Thread::default() }));
        }
    }

    /// Forgets what ended before `horizon`, by which time every earlier sample has been read.
    /// `exists` is asked about processes whose main thread has exited, or with `check_all` about
    /// every task, which finds those whose exit record was lost.
    pub fn forget(
        &mut self,
        horizon: Timestamp,
        now: Timestamp,
        check_all: bool,
        exists: impl Fn(Pid, Tid) -> bool,
    ) {
        self.processes.retain(|&pid, entry| {
            let leader = self.threads.get(&Tid::leader_of(pid));
            let suspect = check_all || leader.is_none_or(|leader| leader.exited.is_some());
            if entry.ended.is_none() && suspect && !exists(pid, Tid::leader_of(pid)) {
                entry.ended = Some(now);
            }
            entry.images.forget_before(horizon);
            entry.ended.is_none_or(|time| time >= horizon)
        });
        self.threads.retain(|&tid, entry| {
            if check_all && entry.exited.is_none() && !exists(entry.pid, tid) {
                entry.exited = Some(now);
            }
            entry.names.forget_before(horizon);
            // A thread is still sampled for a moment after its exit record.
            entry.exited.is_none_or(|time| time.0.saturating_add(1_000_000_000) >= horizon.0)
        });
        let mut credentials = std::mem::take(&mut self.credentials);
        credentials.retain(|&(tid, born), _| !self.has_exited(tid, born, horizon));
        self.credentials = credentials;
        // A storm of forks must not leave its tables behind.
        self.processes.shrink_to(4 * self.processes.len());
        self.threads.shrink_to(4 * self.threads.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exec_that_is_read_after_its_gap_leaves_the_process_to_be_read_from_proc() {
        let (mut table, pid) = (ProcessTable::default(), Pid(7));
        table.task(pid, Tid(7), Timestamp(1));
        table.distrust(Span { from: Timestamp(10), until: Timestamp(20) });
        table.begin_image(pid, Timestamp(15), Arc::new(AddressSpace::unknown(pid, false)));
        let is_superseded =
            [16, 21].map(|time| table.task(pid, Tid(7), Timestamp(time)).space.is_superseded());
        assert_eq!(is_superseded, [true, false]);
    }
}

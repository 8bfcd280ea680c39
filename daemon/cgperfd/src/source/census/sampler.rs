//! Makes samples of what a scan has found, and hands them to the session.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{Awaited, SystemCall, now, read_memory, set_real_time};
use cgperf_pipeline::gather::{SchedulerEvent, TaskClaim};
use cgperf_process::SpaceId;
use cgperf_programs::Depth;
use cgperf_programs::census::{KernelCopy, Mark, Sighting, ThreadState, process_key};
use cgperf_record::census::{CensusSample, Evidence, Weight};
use cgperf_record::companion::{self, FRAMES_ARE_CUT, HAS_INTERPRETER, LACKS_REGISTERS};
use cgperf_record::{CgroupId, Pid, Tid, Timestamp, WaitKind};
use cgperf_runtimes::{BlockedThread, Memory, Probe};
use hashbrown::HashMap;
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use super::holders::Holders;
use super::roll::Interest;
use super::{Setup, Shift};
use crate::procfs::{self, SchedulerStats};

/// A cgroup's labels can change, so whether a process is profiled is asked again after this.
const VERDICT_LIFE: Duration = Duration::from_secs(5);
/// /proc does not say where a stack ends, and not all have an unreadable page above them.
const UNBOUNDED_STACK_BYTES: usize = 32 << 10;
const USUAL_STACK_LIMIT: u64 = 8 << 20;
/// `pthread_self` is the thread pointer on x86-64, and a little below it on arm64.
const THREAD_ID_BELOW_POINTER: u64 = 4096;
const MAX_PENDING_BYTES: usize = 256 << 10;
const MAX_REMEMBERED_THREADS: usize = 1 << 14;

struct Process {
    is_wanted: bool,
    judged: Instant,
    /// The address space that has been looked through for a runtime.
    searched: Option<SpaceId>,
}

pub struct CopiedThread {
    pub is_whole: bool,
    pub call: Option<SystemCall>,
    pub runs: u64,
    pub holder: Option<Tid>,
    kind: WaitKind,
    kernel_frames: Vec<u64>,
    instruction: Option<u64>,
    companion: Option<Vec<u8>>,
}

enum Pending {
    Event(Tid, SchedulerEvent, Timestamp),
    Sample { record: Vec<u8>, companion: Option<Vec<u8>> },
}

struct ThreadMemory(Tid);

impl Memory for ThreadMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        (read_memory(self.0, address, into) == into.len()).then_some(())
    }

    fn is_gone(&self) -> bool {
        false
    }
}

impl Setup {
    /// One that cannot be told yet is wanted, so that its samples are counted as undecided.
    pub(super) fn wants_cgroup(&self, id: CgroupId, path: Option<&CgroupPath>) -> bool {
        let is_within =
            |tops: &Vec<CgroupPath>| path.is_some_and(|it| tops.iter().any(|top| top.contains(it)));
        self.tops.as_ref().is_none_or(is_within) && self.input.wants_cgroup(id, path) != Some(false)
    }

    fn wants_process(&self, Sighting { pid, cgroup, .. }: &Sighting) -> bool {
        self.tracker.catch_up();
        let path = self.tracker.processes.table().cgroups.get(cgroup).map(|it| it.path.clone());
        let has_task = match &self.input.task {
            None => true,
            Some(TaskClaim::Process(family)) => family.contains(*pid),
            Some(TaskClaim::Thread(tid)) => cgperf_kernel::thread_exists(*pid, *tid),
        };
        has_task && self.wants_cgroup(*cgroup, path.as_ref())
    }
}

/// Only what is cached is asked for, so a file system that has stalled does not hold this up.
fn kind_of_descriptor(tid: Tid, descriptor: u32) -> Option<WaitKind> {
    let path = procfs::path(tid, format_args!("fd/{descriptor}"))?;
    let found = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
    match FileType::from_raw_mode(found.stx_mode.into()) {
        FileType::Socket => Some(WaitKind::Network),
        FileType::Fifo => Some(WaitKind::Pipe),
        // Descriptors such as an eventfd's pass for regular files, of no size.
        FileType::RegularFile if found.stx_size > 0 => Some(WaitKind::Disk),
        FileType::BlockDevice => Some(WaitKind::Disk),
        _ => None,
    }
}

fn kind_of_call(tid: Tid, call: SystemCall) -> WaitKind {
    match call.awaited() {
        Awaited::Kind(kind) => kind,
        Awaited::Descriptor(descriptor) => {
            kind_of_descriptor(tid, descriptor).unwrap_or(WaitKind::Other)
        }
        Awaited::Futex { .. } => WaitKind::Condition,
        Awaited::FileLock | Awaited::PriorityFutex { .. } => WaitKind::Lock,
    }
}

fn kind_of_state(state: ThreadState) -> Option<WaitKind> {
    match state {
        ThreadState::Running | ThreadState::Runnable => Some(WaitKind::RunQueue),
        ThreadState::Throttled => Some(WaitKind::Throttled),
        ThreadState::InMemoryStall => Some(WaitKind::Memory),
        ThreadState::InIoWait => Some(WaitKind::Disk),
        ThreadState::Blocked => None,
    }
}

pub struct Sampler<'a> {
    shift: &'a Shift,
    setup: &'a Setup,
    processes: HashMap<(Pid, CgroupId), Process>,
    swept: Instant,
    /// The state that each thread of an interpreter last had.
    thread_states: HashMap<Tid, u64>,
    holders: Holders,
    pending: Vec<Pending>,
    pending_bytes: usize,
}

impl<'a> Sampler<'a> {
    pub fn new(shift: &'a Shift) -> Self {
        let (processes, thread_states, holders, pending, pending_bytes) = Default::default();
        let (setup, swept) = (&*shift.setup, Instant::now());
        Self { shift, setup, processes, swept, thread_states, holders, pending, pending_bytes }
    }

    pub fn interest_in(&mut self, sighting: &Sighting) -> Interest {
        let (key, is_avoided) = ((sighting.pid, sighting.cgroup), self.shift.avoids(sighting.pid));
        let known = self.processes.get(&key);
        let is_wanted = match known.filter(|it| it.judged.elapsed() < VERDICT_LIFE) {
            Some(known) => known.is_wanted,
            None => {
                let (is_wanted, searched) =
                    (self.setup.wants_process(sighting), known.and_then(|it| it.searched));
                self.processes.insert(key, Process { is_wanted, judged: Instant::now(), searched });
                match self.shift.program.as_ref().map(|program| &program.marks) {
                    Some(marks) if is_wanted && !is_avoided => {
                        marks.remove(process_key(key.0, key.1))
                    }
                    Some(marks) => _ = marks.set(process_key(key.0, key.1), Mark::Skip),
                    None => {}
                }
                is_wanted
            }
        };
        match &self.setup.input.task {
            _ if !is_wanted => Interest::Ignored,
            Some(TaskClaim::Thread(tid)) if *tid != sighting.tid => Interest::Ignored,
            // /proc's scanner must still find out whether it is running.
            _ if is_avoided && self.shift.program.is_some() => Interest::WithoutCopies,
            _ => Interest::WithCopies,
        }
    }

    /// A thread may never run again, so its interpreter must be known before its first sample.
    fn probe_for(&mut self, sighting: &Sighting) -> Option<Probe> {
        let Setup { tracker, holds, .. } = self.setup;
        let space = tracker.processes.table().task(sighting.pid, sighting.tid, now()).space;
        let process = self.processes.get_mut(&(sighting.pid, sighting.cgroup))?;
        if process.searched != Some(space.id) {
            // This can take milliseconds, for which no other thread should have to wait.
            let _ = set_real_time(false);
            self.shift.note_progress(VERDICT_LIFE);
            process.searched = tracker.processes.meet(&space, sighting.tid).ok().map(|()| space.id);
            holds.runtime_of(&space, true);
            self.shift.note_progress(Duration::ZERO);
            let _ = set_real_time(true);
        }
        holds.runtime_of(&space, false).walker()?.probe()
    }

    /// Adds what the program has left of the stack, or all of it without one.
    fn extend_stack(&self, tid: Tid, stack_pointer: u64, copy: &mut KernelCopy) -> bool {
        let had = copy.stack.len();
        let wanted = match copy.stack_end {
            _ if self.setup.types.is_none() && self.setup.plan.is_dump => Depth::FULL.bytes,
            _ if self.setup.types.is_none() => UNBOUNDED_STACK_BYTES,
            Some(end) => (end.saturating_sub(stack_pointer) as usize).min(Depth::FULL.bytes),
            None => had,
        };
        if wanted <= had {
            return false;
        }
        copy.stack.resize(wanted, 0);
        let read = read_memory(tid, stack_pointer.wrapping_add(had as u64), &mut copy.stack[had..]);
        copy.stack.truncate(had + read);
        true
    }

    /// The second is whether it has all that there is to have.
    fn companion_of(
        &mut self,
        sighting: &Sighting,
        copy: &mut KernelCopy,
    ) -> Option<(Vec<u8>, bool)> {
        let (tid, has_bpf) = (sighting.tid, self.setup.types.is_some());
        let stack_pointer = *copy.registers.get(self.setup.architecture?.saved_stack_pointer())?;
        let sure_bytes = Some(copy.stack.len()).filter(|&bytes| bytes > 0 || !has_bpf)?;
        let probe = self.probe_for(sighting);
        let is_late = self.extend_stack(tid, stack_pointer, copy) || probe.is_some();
        let (mut flags, mut frames) = (if has_bpf { 0 } else { LACKS_REGISTERS }, Vec::new());
        if let Some(probe) = &probe {
            let own_data = match copy.stack.len() {
                _ if has_bpf => {
                    copy.thread_pointer.saturating_sub(THREAD_ID_BELOW_POINTER)
                        ..copy.thread_pointer.saturating_add(1)
                }
                UNBOUNDED_STACK_BYTES.. => {
                    stack_pointer..stack_pointer.saturating_add(USUAL_STACK_LIMIT)
                }
                bytes => stack_pointer..stack_pointer.saturating_add(bytes as u64),
            };
            let is_main = !has_bpf && tid == Tid::leader_of(sighting.pid);
            let thread = BlockedThread { stack_pointer, stack: &copy.stack, own_data, is_main };
            frames = thread.frames(
                probe,
                &ThreadMemory(tid),
                self.thread_states.entry(tid).or_default(),
            );
        }
        let has_run = is_late && SchedulerStats::runs_of(tid) != Some(copy.runs);
        if has_run {
            copy.stack.truncate(sure_bytes);
            frames.clear();
        } else if probe.is_some() {
            flags |= HAS_INTERPRETER;
            flags |= if frames.len() == BlockedThread::MAX_FRAMES { FRAMES_ARE_CUT } else { 0 };
        }
        let assemble = || companion::assemble(tid, flags, &copy.registers, &frames, &copy.stack);
        (!copy.stack.is_empty()).then(|| (assemble(), !has_run))
    }

    pub fn holder_for(&mut self, sighting: &Sighting, call: SystemCall) -> Option<Tid> {
        // The list of file locks can be long, and reading it holds up all who take one.
        let awaited = Some(call.awaited())
            .filter(|it| self.setup.plan.is_dump || *it != Awaited::FileLock)?;
        self.holders.of(sighting.pid, sighting.tid, awaited)
    }

    /// Reads the rest of what there is to know, at once, since the thread may soon wake.
    pub fn complete(&mut self, sighting: &Sighting, mut copy: KernelCopy) -> CopiedThread {
        let plan = &self.setup.plan;
        self.shift.busy_with.store(sighting.pid.0, Ordering::Relaxed);
        let call = copy.call.filter(|_| sighting.state == ThreadState::Blocked);
        let holder =
            call.filter(|_| plan.finds_holders).and_then(|call| self.holder_for(sighting, call));
        let companion = plan.has_stacks.then(|| self.companion_of(sighting, &mut copy)).flatten();
        let kind = call.map_or(WaitKind::Other, |call| kind_of_call(sighting.tid, call));
        self.shift.busy_with.store(0, Ordering::Relaxed);
        let instruction =
            self.setup.architecture.and_then(|cpu| copy.registers.get(cpu.saved_instruction()));
        CopiedThread {
            is_whole: companion.as_ref().is_some_and(|(_, is_whole)| *is_whole),
            call,
            runs: copy.runs,
            holder,
            kind,
            instruction: instruction.copied().filter(|_| plan.has_stacks),
            kernel_frames: if plan.has_stacks { copy.kernel_frames } else { Vec::new() },
            companion: companion.map(|(bytes, _)| bytes),
        }
    }

    fn add_sample(&mut self, sample: &CensusSample<'_>, companion: Option<Vec<u8>>) {
        let record = sample.to_record();
        self.pending_bytes += record.len() + companion.as_ref().map_or(0, Vec::len);
        self.pending.push(Pending::Sample { record, companion });
        if self.pending_bytes > MAX_PENDING_BYTES {
            self.flush();
        }
    }

    pub fn add_wait(
        &mut self,
        sighting: &Sighting,
        thread: Option<CopiedThread>,
        weight: Weight,
        time: Timestamp,
    ) {
        let Sighting { pid, tid, cgroup, state, .. } = *sighting;
        let of_call = thread.as_ref().map_or(WaitKind::Other, |it| it.kind);
        let evidence = Evidence {
            kind: kind_of_state(state).unwrap_or(of_call),
            is_certain: state != ThreadState::Blocked || of_call == WaitKind::Lock,
            holder: thread.as_ref().and_then(|it| it.holder),
            weight,
            ended_after_ns: None,
        };
        let (kernel_frames, instruction, companion) =
            thread.map(|it| (it.kernel_frames, it.instruction, it.companion)).unwrap_or_default();
        let sample = CensusSample {
            pid,
            tid,
            cgroup,
            time,
            kernel_frames: &kernel_frames,
            instruction,
            evidence,
        };
        self.add_sample(&sample, companion);
    }

    pub fn add_past_wait(&mut self, sighting: &Sighting, kind: WaitKind, nanoseconds: u64) {
        let Sighting { pid, tid, cgroup, .. } = *sighting;
        let (weight, ended_after_ns) = (Weight::ONE, Some(nanoseconds));
        let evidence = Evidence { kind, is_certain: true, holder: None, weight, ended_after_ns };
        let sample = CensusSample {
            pid,
            tid,
            cgroup,
            time: now(),
            kernel_frames: &[],
            instruction: None,
            evidence,
        };
        self.add_sample(&sample, None);
    }

    pub fn tell(&mut self, tid: Tid, event: SchedulerEvent, time: Timestamp) {
        self.pending.push(Pending::Event(tid, event, time));
    }

    /// Forgets the processes that have had no new wait for a while.
    fn sweep(&mut self) {
        self.swept = Instant::now();
        let is_old = |_: &_, process: &mut Process| process.judged.elapsed() > 12 * VERDICT_LIFE;
        for ((pid, cgroup), _) in self.processes.extract_if(is_old) {
            let program = self.shift.program.as_ref().filter(|_| !self.shift.avoids(pid));
            program.inspect(|program| program.marks.remove(process_key(pid, cgroup)));
        }
        if self.thread_states.len() > MAX_REMEMBERED_THREADS {
            self.thread_states.clear();
        }
    }

    pub fn flush(&mut self) {
        self.setup.tracker.catch_up();
        let mut router = self.shift.router.lock();
        if *self.shift.is_over.lock() {
            self.pending.clear();
        }
        router.begin_drain();
        for pending in self.pending.drain(..) {
            match pending {
                Pending::Event(tid, event, time) => router.scheduler_event(tid, event, time),
                Pending::Sample { record, companion } => router.census_sample(&record, companion),
            }
        }
        router.end_drain();
        drop(router);
        self.pending_bytes = 0;
        if self.swept.elapsed() > VERDICT_LIFE {
            self.sweep();
        }
    }
}

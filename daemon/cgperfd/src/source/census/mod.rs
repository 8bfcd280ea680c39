//! Finds out what each thread is waiting for, once or some times a second.
//!
//! A scanner lists the threads and copies some, with BPF or from /proc. What it finds becomes samples,
//! which go to a batch as those of a ring do.
//!
//! Reading a process's memory can take for ever. So the census has a thread of its own, and when that
//! is stuck, another takes over which leaves that process's memory alone.

mod holders;
mod once;
mod pace;
mod proc_scanner;
mod repeated;
mod roll;
mod sampler;
mod scanner;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_kernel::{CpuList, now};
use cgperf_pipeline::gather::{Batch, Router, SchedulerEvent, SessionInput};
use cgperf_programs::census::{CensusProgram, CensusTypes};
use cgperf_record::{Pid, Tid};
use cgperf_unwind::Architecture;
use hashbrown::HashSet;
use indexmap::IndexMap;
use parking_lot::{Condvar, Mutex};

pub use once::Findings;

use super::Target;
use crate::loader::Holds;
use crate::plan::CensusPlan;
use crate::tracker::Tracker;

/// A thread that makes no progress for this long is stuck.
const PATIENCE: Duration = Duration::from_secs(2);
/// Beyond these, no further process's memory is read.
const MAX_STUCK_THREADS: usize = 8;
/// For how long a note says that something holds now.
const NOTE_TIME: Duration = Duration::from_secs(3);

/// What all threads of one census work with.
pub struct Setup {
    pub plan: CensusPlan,
    /// `None` without BPF.
    pub types: Option<CensusTypes>,
    pub architecture: Option<&'static Architecture>,
    /// Those that it may take from a running thread for a moment.
    pub cpus: CpuList,
    pub target: Target,
    /// Where the input claims all that it is given: the cgroups whose subtrees are meant.
    pub tops: Option<Vec<CgroupPath>>,
    pub input: Arc<SessionInput>,
    pub tracker: Arc<Tracker>,
    pub holds: Arc<Holds>,
}

/// What one thread of a census shares with the session.
struct Shift {
    setup: Arc<Setup>,
    router: Arc<Mutex<Router>>,
    notes: Arc<Notes>,
    program: Option<CensusProgram>,
    /// Processes whose memory is not to be read. `None` for all.
    avoided: Option<HashSet<Pid>>,
    /// When it will next have made progress, on the samples' clock.
    due_ns: AtomicU64,
    /// The process that it is reading outside its program, or 0.
    busy_with: AtomicU32,
    /// The worker has lost some of what it was told.
    must_forget: AtomicBool,
    is_over: Mutex<bool>,
    has_ended: Condvar,
    findings: Mutex<Findings>,
}

/// Each with when it last held.
#[derive(Default)]
struct Notes(Mutex<IndexMap<String, Instant>>);

impl Notes {
    fn add(&self, note: impl Into<String>) {
        self.0.lock().insert(note.into(), Instant::now());
    }
}

impl Shift {
    fn note_progress(&self, next_in: Duration) {
        self.due_ns.store(now().0 + next_in.as_nanos() as u64, Ordering::Relaxed);
    }

    fn end(&self) {
        *self.is_over.lock() = true;
        self.has_ended.notify_all();
    }

    /// Returns whether it is over.
    fn wait_for_end(&self, most: Duration) -> bool {
        let mut is_over = self.is_over.lock();
        self.has_ended.wait_while_for(&mut is_over, |is_over| !*is_over, most);
        *is_over
    }

    fn avoids(&self, pid: Pid) -> bool {
        self.avoided.as_ref().is_none_or(|pids| pids.contains(&pid))
    }

    fn start(self) -> io::Result<Arc<Self>> {
        self.note_progress(Duration::ZERO);
        let shift = Arc::new(self);
        let own = shift.clone();
        let work = move || {
            if cgperf_kernel::set_real_time(true).is_err() && own.setup.plan.pacing.is_some() {
                own.notes.add(
                    "Short waits may come out half too high, since the census may not run ahead of \
                     other threads. Grant the daemon CAP_SYS_NICE and real-time scheduling.",
                );
            }
            match own.setup.plan.pacing {
                Some(pacing) => repeated::run(&own, pacing),
                None => *own.findings.lock() = once::run(&own),
            }
            own.end();
        };
        std::thread::Builder::new().name("cgperf-census".into()).spawn(work)?;
        Ok(shift)
    }
}

pub struct Census {
    shift: Arc<Shift>,
    /// Earlier ones, with the process that each is stuck on.
    stuck: Vec<(std::sync::Weak<Shift>, Option<Pid>)>,
    /// The progress that was overdue, and since when it has been seen to be.
    overdue: Option<(u64, Instant)>,
}

impl Drop for Census {
    fn drop(&mut self) {
        self.stop();
    }
}

fn new_shift(
    setup: &Arc<Setup>,
    router: &Arc<Mutex<Router>>,
    notes: &Arc<Notes>,
    avoided: Option<HashSet<Pid>>,
) -> io::Result<Arc<Shift>> {
    let is_v2 = setup.target.reach.hierarchy.mount().is_v2();
    let shift = Shift {
        setup: setup.clone(),
        router: router.clone(),
        notes: notes.clone(),
        program: setup.types.map(|types| CensusProgram::load(types, is_v2)).transpose()?,
        avoided,
        due_ns: AtomicU64::default(),
        busy_with: AtomicU32::default(),
        must_forget: AtomicBool::default(),
        is_over: Mutex::default(),
        has_ended: Condvar::new(),
        findings: Mutex::default(),
    };
    shift.start()
}

impl Census {
    /// One that is taken once has been when this returns.
    pub fn start(setup: Setup, mut router: Router) -> io::Result<Self> {
        router.join(setup.input.clone());
        let (setup, router) = (Arc::new(setup), Arc::new(Mutex::new(router)));
        let shift = new_shift(&setup, &router, &Arc::default(), Some(HashSet::new()))?;
        let mut census = Self { shift, stuck: Vec::new(), overdue: None };
        while setup.plan.pacing.is_none() && !census.shift.wait_for_end(PATIENCE / 8) {
            census.replace_if_stuck()?;
        }
        Ok(census)
    }

    /// It is looked at twice, so that it is not blamed for a time in which the whole daemon was stopped.
    fn is_stuck(&mut self) -> bool {
        let due = self.shift.due_ns.load(Ordering::Relaxed);
        self.overdue.take_if(|(known, _)| *known != due);
        if now().0 < due || *self.shift.is_over.lock() {
            return false;
        }
        self.overdue.get_or_insert((due, Instant::now())).1.elapsed() >= PATIENCE
    }

    fn replace_if_stuck(&mut self) -> io::Result<()> {
        let is_stuck = self.is_stuck();
        let has_recovered =
            self.stuck.extract_if(.., |(shift, _)| shift.strong_count() == 0).count() > 0;
        let old = self.shift.clone();
        if is_stuck && self.stuck.len() > MAX_STUCK_THREADS {
            return Err(io::ErrorKind::TimedOut.into());
        }
        if is_stuck {
            let own = Some(Pid(old.busy_with.load(Ordering::Relaxed))).filter(|pid| pid.0 != 0);
            let pid = own.or(old.program.as_ref().and_then(CensusProgram::busy_with));
            tracing::warn!(
                process = pid.map(|pid| pid.0),
                "the census is stuck, and starts afresh"
            );
            self.stuck.push((Arc::downgrade(&old), pid));
        } else if !has_recovered || old.setup.plan.pacing.is_none() || *old.is_over.lock() {
            return Ok(());
        }
        let pids = self.stuck.iter().filter_map(|(_, pid)| *pid).collect();
        let avoided = (self.stuck.len() < MAX_STUCK_THREADS).then_some(pids);
        // No thread adds to the batch once its shift is over.
        let mut router = old.router.lock();
        self.shift = new_shift(&old.setup, &old.router, &old.notes, avoided)?;
        old.end();
        router.scheduler_event(Tid(0), SchedulerEvent::CensusForgets, now());
        Ok(())
    }

    /// Swaps its batch for an empty one.
    pub fn take(&mut self, spare: Batch) -> Batch {
        let notes = self.shift.notes.clone();
        if let Err(error) = self.replace_if_stuck() {
            notes.add(format!("Some time is missing, in which the census was stuck: {error}."));
        }
        if !self.stuck.is_empty() {
            notes.add(
                "Some time, and the stacks of some process, are missing, since reading its memory \
                 has stalled. The daemon's log names it.",
            );
        }
        let batch = self.shift.router.lock().take(&self.shift.setup.input, spare);
        if batch.is_incomplete() {
            self.shift.must_forget.store(true, Ordering::Relaxed);
            notes.add("Some waits are missing for want of memory. Raise limits.memory.");
        }
        batch
    }

    pub fn stop(&self) {
        let _router = self.shift.router.lock();
        self.shift.end();
    }

    /// With `is_now`, only those that hold at present.
    pub fn notes(&self, is_now: bool) -> Vec<String> {
        let notes = self.shift.notes.0.lock();
        let holding = notes.iter().filter(|(_, time)| !is_now || time.elapsed() < NOTE_TIME);
        holding.map(|(note, _)| note.clone()).collect()
    }

    /// Of one that was taken once.
    pub fn findings(&self) -> Findings {
        std::mem::take(&mut self.shift.findings.lock())
    }
}

//! A census that is taken once: for `perfctl threads`, and for the threads that sleep when `off-cpu` starts.

use std::time::Duration;

use cgperf_kernel::{SystemCall, now};
use cgperf_programs::census::{KernelCopy, Mark, Sighting, ThreadState};
use cgperf_record::census::Weight;
use cgperf_record::{Tid, Timestamp, WaitKind};
use hashbrown::{HashMap, HashSet};

use super::Shift;
use super::roll::Interest;
use super::sampler::{CopiedThread, Sampler};
use super::scanner::{Observer, Scanner};
use crate::procfs::SchedulerStats;

/// Threads that wake just as they are copied, or that move to another CPU, are tried again.
const MAX_TRIES: usize = 3;
/// A wait for a lock that outlasts this can be part of a deadlock.
const CONFIRMATION_TIME: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Findings {
    /// They have samples too, whose kind means nothing.
    pub running: HashSet<Tid>,
    /// Those that waited for one holder, without running, while all others were looked at.
    pub lasting_waiters: HashSet<Tid>,
}

struct Waiter {
    sighting: Sighting,
    call: SystemCall,
    runs: u64,
    holder: Tid,
}

struct Taker<'a> {
    shift: &'a Shift,
    sampler: Sampler<'a>,
    /// `None` while it only finds out which threads are profiled.
    began: Option<Timestamp>,
    done: HashSet<Tid>,
    /// The best that there is of threads whose copy is not whole.
    unfinished: HashMap<Tid, (Sighting, Option<CopiedThread>)>,
    waiters: Vec<Waiter>,
    findings: Findings,
}

impl Taker<'_> {
    fn add(&mut self, sighting: &Sighting, thread: Option<CopiedThread>) {
        self.done.insert(sighting.tid);
        self.findings
            .running
            .extend((sighting.state == ThreadState::Running).then_some(sighting.tid));
        if let Some(&CopiedThread { call: Some(call), runs, holder: Some(holder), .. }) =
            thread.as_ref()
        {
            self.waiters.push(Waiter { sighting: *sighting, call, runs, holder });
        }
        // `off-cpu` has its events open by then, so each return after that time is seen.
        self.sampler.add_wait(sighting, thread, Weight::ONE, self.began.unwrap_or_else(now));
    }

    fn confirm_waiters(&mut self) {
        let holders: HashSet<_> = self.waiters.iter().map(|it| it.holder).collect();
        if !self.waiters.iter().any(|it| holders.contains(&it.sighting.tid)) {
            return;
        }
        std::thread::sleep(CONFIRMATION_TIME);
        for Waiter { sighting, call, runs, holder } in &self.waiters {
            self.shift.note_progress(Duration::ZERO);
            let is_unchanged = self.sampler.holder_for(sighting, *call) == Some(*holder)
                && SchedulerStats::runs_of(sighting.tid) == Some(*runs);
            self.findings.lasting_waiters.extend(is_unchanged.then_some(sighting.tid));
        }
    }
}

impl Observer for Taker<'_> {
    fn wants_copy(&mut self, sighting: &Sighting) -> bool {
        self.began.is_some() && !self.done.contains(&sighting.tid)
    }

    fn observe(&mut self, sighting: &Sighting, copy: Option<KernelCopy>) {
        let interest = self.sampler.interest_in(sighting);
        let is_shown = self.shift.setup.plan.is_dump || sighting.state != ThreadState::Running;
        if interest == Interest::Ignored || !is_shown || !self.wants_copy(sighting) {
            return;
        }
        let thread = copy.map(|copy| self.sampler.complete(sighting, copy));
        let is_whole = thread.as_ref().is_some_and(|it| it.is_whole);
        if is_whole || interest == Interest::WithoutCopies || !self.shift.setup.plan.is_dump {
            self.unfinished.remove(&sighting.tid);
            self.shift.program.iter().for_each(|it| _ = it.marks.set(sighting.key, Mark::Skip));
            self.add(sighting, thread);
        } else {
            self.unfinished.insert(sighting.tid, (*sighting, thread));
        }
    }

    fn observe_past(&mut self, _: &Sighting, _: WaitKind, _: u64) {}
}

pub fn run(shift: &Shift) -> Findings {
    let (done, unfinished, waiters, findings) = Default::default();
    let mut taker = Taker {
        shift,
        sampler: Sampler::new(shift),
        began: None,
        done,
        unfinished,
        waiters,
        findings,
    };
    let (mut scanner, is_dump) = (Scanner::new(shift), shift.setup.plan.is_dump);
    let mut outcome = scanner.scan(0.0, false, &mut taker);
    taker.began = Some(now());
    outcome = outcome.and(scanner.scan(1.0, is_dump, &mut taker));

    // The registers of a running thread can be read only while the census has its CPU.
    let cpus: Vec<_> = shift.setup.cpus.iter().collect();
    let turns = if shift.program.is_some() { cpus.len() } else { 1 };
    for &cpu in cpus.iter().cycle().take(MAX_TRIES * turns) {
        if taker.unfinished.is_empty() {
            break;
        }
        if cgperf_kernel::run_only_on(cpu).is_ok() {
            outcome = outcome.and(scanner.scan(1.0, true, &mut taker));
        }
    }
    for (sighting, thread) in std::mem::take(&mut taker.unfinished).into_values() {
        taker.add(&sighting, thread);
    }
    taker.sampler.flush();
    taker.confirm_waiters();
    if let Err(error) = outcome {
        shift.notes.add(format!("Some threads are missing, since the census failed: {error}."));
    }
    taker.findings
}

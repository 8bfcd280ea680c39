//! The census of a session with the event `wait`.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use cgperf_kernel::{now, thread_cpu_time};
use cgperf_pipeline::gather::SchedulerEvent;
use cgperf_programs::census::{KernelCopy, Sighting};
use cgperf_record::{Tid, Timestamp, WaitKind};

use super::Shift;
use super::pace::Pace;
use super::roll::{Copied, Interest, Roll};
use super::sampler::Sampler;
use super::scanner::{Observer, Scanner};
use crate::plan::Pacing;

/// What a scan finds holds until the next is due at the latest, and then for this long.
const GRACE: Duration = Duration::from_secs(1);

struct Taker<'a> {
    roll: Roll<'a>,
    sampler: Sampler<'a>,
}

impl Observer for Taker<'_> {
    fn wants_copy(&mut self, sighting: &Sighting) -> bool {
        self.roll.wants_copy(sighting)
    }

    fn observe(&mut self, sighting: &Sighting, copy: Option<KernelCopy>) {
        let is_wanted =
            copy.is_some() && self.sampler.interest_in(sighting) == Interest::WithCopies;
        let thread = copy.filter(|_| is_wanted).map(|copy| self.sampler.complete(sighting, copy));
        let copied = match &thread {
            Some(thread) if thread.is_whole => Copied::All,
            Some(_) => Copied::Part,
            None => Copied::Nothing,
        };
        let change = self.roll.note(sighting, copied, || self.sampler.interest_in(sighting));
        if change.has_ended {
            self.sampler.tell(sighting.tid, SchedulerEvent::Returned, now());
        }
        if change.has_stayed {
            self.sampler.tell(sighting.tid, SchedulerEvent::Stayed, now());
        }
        if let Some(weight) = change.begins {
            self.sampler.add_wait(sighting, thread, weight, now());
        }
    }

    fn observe_past(&mut self, sighting: &Sighting, kind: WaitKind, nanoseconds: u64) {
        self.sampler.add_past_wait(sighting, kind, nanoseconds);
    }
}

impl Taker<'_> {
    fn scan(&mut self, scanner: &mut Scanner<'_>, chance: f32) -> std::io::Result<()> {
        self.roll.begin_scan(now(), chance);
        // After an error, the threads that were not reached have no wait until the next scan.
        let outcome = scanner.scan(chance, false, self);
        for tid in self.roll.end_scan() {
            self.sampler.tell(tid, SchedulerEvent::Returned, now());
        }
        self.sampler.flush();
        outcome
    }

    /// Forgets all, and finds out which threads are profiled, without copying any.
    fn start_afresh(&mut self, scanner: &mut Scanner<'_>) -> std::io::Result<()> {
        // No thread has been seen since the last scan ended.
        self.roll.end_scan();
        self.sampler.tell(Tid(0), SchedulerEvent::CensusForgets, now());
        self.scan(scanner, 0.0)
    }
}

pub fn run(shift: &Shift, pacing: Pacing) {
    let marks = shift.program.as_ref().map(|program| &program.marks);
    let mut taker =
        Taker { roll: Roll::new(marks, fastrand::Rng::new()), sampler: Sampler::new(shift) };
    let (mut scanner, mut pace) = (Scanner::new(shift), Pace::new(pacing));
    let (mut period_end, mut holds_until) = (Instant::now(), Timestamp::MAX);
    shift.must_forget.store(true, Ordering::Relaxed);
    loop {
        // While the worker is behind, what the last scan has found holds for longer.
        if shift.router.lock().largest_batch() < shift.setup.input.room / 4 {
            let is_afresh = shift.must_forget.swap(false, Ordering::Relaxed);
            let prepared = if is_afresh { taker.start_afresh(&mut scanner) } else { Ok(()) };
            let (began, cpu_time) = (now(), thread_cpu_time());
            // The rate may be halved before the next.
            let holds = pace.period() * 3 + GRACE;
            if began > holds_until {
                shift.notes.add("Some time is missing, in which the census was held up.");
            }
            holds_until = Timestamp(began.0 + holds.as_nanos() as u64);
            taker.sampler.tell(
                Tid(0),
                SchedulerEvent::Census { holds_ms: holds.as_millis() as u32 },
                began,
            );
            if let Err(error) = prepared.and(taker.scan(&mut scanner, pace.chance())) {
                shift
                    .notes
                    .add(format!("Some time is missing, in which the census failed: {error}."));
            }
            pace.note_scan(thread_cpu_time().saturating_sub(cpu_time), taker.roll.new_waits);
        }
        if pace.slowdown > 1 {
            shift.notes.add(
                "With so many threads, the census is taken less often to keep within its budget. \
                 Times stay right, and are less precise.",
            );
        }
        // A fixed offset could keep step with the workload's own timers.
        let period_start = period_end.max(Instant::now());
        period_end = period_start + pace.period();
        let next = period_start + pace.period().mul_f32(fastrand::f32());
        let rest = next.saturating_duration_since(Instant::now());
        shift.note_progress(rest);
        if shift.wait_for_end(rest) {
            return;
        }
    }
}

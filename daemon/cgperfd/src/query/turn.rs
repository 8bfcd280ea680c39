//! Lets queries share the daemon. Each starts at once. One that turns out to be large waits for one of
//! a few places, so that a small one never waits for it. One whose client has gone stops.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use parking_lot::{Condvar, Mutex};

use crate::budget::{Budget, Priority, Share, Use};
use crate::error::{Cause, Error};

/// The CPU time after which a query is large.
const SMALL_TIME: Duration = Duration::from_millis(50);
const LARGE_AT_ONCE: usize = 2;
const MAX_WAITING: usize = 64;
/// A query gets this much whether or not there is room.
const SMALL_BYTES: usize = 1 << 20;
const LONGEST_WAIT_FOR_MEMORY: Duration = Duration::from_secs(30);
/// How often one that waits looks at whether it is still wanted.
const WAIT_STEP: Duration = Duration::from_millis(20);

#[derive(Default)]
struct State {
    large: usize,
    /// The tickets of those that wait for a place, oldest first.
    waiting: Vec<u64>,
    next_ticket: u64,
    /// Held by queries that wait, and so cannot give it back soon.
    idle_bytes: usize,
    /// One query, and no more, may have memory for which there is no room.
    is_overdrawn: bool,
}

pub struct Scheduler {
    budget: Arc<Budget>,
    state: Mutex<State>,
    has_changed: Condvar,
}

impl Scheduler {
    pub fn new(budget: &Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            budget: budget.clone(),
            state: Mutex::default(),
            has_changed: Condvar::new(),
        })
    }
}

struct Progress {
    is_large: bool,
    /// Others may be waiting for it to end, so it needs no place.
    has_overdrawn: bool,
    memory: Share,
    /// Once there is one, whatever the query has summed is incomplete.
    failure: Option<Error>,
}

/// One query's part. It belongs to the thread that made it.
pub struct Turn {
    scheduler: Arc<Scheduler>,
    is_cancelled: Arc<AtomicBool>,
    cpu_time_at_start: Duration,
    progress: Mutex<Progress>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.scheduler.state.lock();
        let progress = self.progress.get_mut();
        progress.memory.set(0);
        state.large -= usize::from(progress.is_large);
        state.is_overdrawn &= !progress.has_overdrawn;
        self.scheduler.has_changed.notify_all();
    }
}

impl Turn {
    pub fn new(scheduler: &Arc<Scheduler>, is_cancelled: Arc<AtomicBool>) -> Self {
        let memory = scheduler.budget.share(Use::Queries, Priority::Ordinary);
        Self {
            scheduler: scheduler.clone(),
            is_cancelled,
            cpu_time_at_start: cgperf_kernel::thread_cpu_time(),
            progress: Mutex::new(Progress {
                is_large: false,
                has_overdrawn: false,
                memory,
                failure: None,
            }),
        }
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    /// Whether all that the query has done so far is whole, and still wanted.
    pub fn outcome(&self) -> Result<(), Error> {
        if self.is_cancelled() {
            return Err(Cause::Unavailable.at("", "the query was cancelled"));
        }
        self.progress.lock().failure.clone().map_or(Ok(()), Err)
    }

    pub fn fail(&self, error: Error) {
        self.progress.lock().failure.get_or_insert(error);
    }

    /// To be asked between any two steps of work. It may wait.
    pub fn proceeds(&self) -> bool {
        let is_small =
            matches!(*self.progress.lock(), Progress { is_large: false, has_overdrawn: false, .. });
        let spent = || cgperf_kernel::thread_cpu_time().saturating_sub(self.cpu_time_at_start);
        if is_small && self.outcome().is_ok() && spent() > SMALL_TIME {
            self.become_large();
        }
        self.outcome().is_ok()
    }

    fn become_large(&self) {
        let Scheduler { state, has_changed, .. } = &*self.scheduler;
        let held = self.progress.lock().memory.bytes();
        let mut state = state.lock();
        if state.waiting.len() >= MAX_WAITING {
            return self.fail(Cause::Limit.at(
                "",
                format!(
                    "{MAX_WAITING} large queries are waiting already; try again later, or ask for \
                     a shorter range"
                ),
            ));
        }
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        state.waiting.push(ticket);
        state.idle_bytes += held;
        while !self.is_cancelled() {
            if state.large < LARGE_AT_ONCE && state.waiting[0] == ticket {
                state.large += 1;
                self.progress.lock().is_large = true;
                break;
            }
            has_changed.wait_for(&mut state, WAIT_STEP);
        }
        state.idle_bytes -= held;
        state.waiting.retain(|other| *other != ticket);
        has_changed.notify_all();
    }

    /// Says that the query is about to have `bytes` in all. It waits for room, or fails the query.
    pub fn reserve(&self, bytes: usize) {
        self.reserve_within(bytes, LONGEST_WAIT_FOR_MEMORY);
    }

    fn reserve_within(&self, bytes: usize, time: Duration) {
        let Scheduler { budget, state, has_changed } = &*self.scheduler;
        let deadline = Instant::now() + time;
        let mut state = state.lock();
        while self.outcome().is_ok() {
            let mut progress = self.progress.lock();
            let held = progress.memory.bytes();
            if bytes <= held || progress.memory.try_grow(bytes - held) {
                return;
            }
            // Waiting would not help where no other query is about to let go of much.
            let of_others = budget.used(Use::Queries).saturating_sub(held + state.idle_bytes);
            if bytes > SMALL_BYTES
                && !state.is_overdrawn
                && of_others <= budget.limits().cap(Use::Queries) / 8
            {
                state.is_overdrawn = true;
                progress.has_overdrawn = true;
            }
            if bytes <= SMALL_BYTES || progress.has_overdrawn {
                return progress.memory.set(bytes);
            }
            drop(progress);
            if Instant::now() >= deadline {
                let limit = ByteSize(budget.limits().whole as u64);
                return self.fail(Cause::Limit.at(
                    "",
                    format!(
                        "other queries have all that they may of limits.memory, which is {limit}; \
                         try again later, or raise the limit"
                    ),
                ));
            }
            state.idle_bytes += held;
            has_changed.wait_for(&mut state, WAIT_STEP);
            state.idle_bytes -= held;
        }
    }

    /// For an answer that stays in memory until its client has read it.
    pub fn hand_over(&self, bytes: usize) -> Share {
        let mut answer = self.scheduler.budget.share(Use::Queries, Priority::Ordinary);
        answer.set(bytes);
        self.progress.lock().memory.set(0);
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::MemoryLimits;

    const MIB: usize = 1 << 20;

    /// Queries may have 100 MiB of it.
    fn scheduler() -> Arc<Scheduler> {
        Scheduler::new(&Budget::new(MemoryLimits {
            whole: 400 * MIB,
            sums: MIB,
            symbols: MIB,
            declared_sums: 0,
        }))
    }

    fn turn(scheduler: &Arc<Scheduler>) -> Turn {
        Turn::new(scheduler, Arc::default())
    }

    fn wait_for_a_waiter(scheduler: &Scheduler) {
        while scheduler.state.lock().waiting.is_empty() {
            std::thread::yield_now();
        }
    }

    #[test]
    fn a_third_large_query_waits_for_a_place_and_a_small_one_does_not() {
        let scheduler = scheduler();
        let [first, second, third] = [(); 3].map(|()| turn(&scheduler));
        first.become_large();
        second.become_large();
        std::thread::scope(|scope| {
            scope.spawn(|| third.become_large());
            wait_for_a_waiter(&scheduler);
            assert!(turn(&scheduler).proceeds());
            assert!(!third.progress.lock().is_large);
            drop(first);
        });
        assert!(third.progress.lock().is_large);
        assert_eq!(scheduler.state.lock().large, 2);
    }

    #[test]
    fn a_cancelled_query_stops_waiting_and_gives_no_answer() {
        let scheduler = scheduler();
        let [first, second, third] = [(); 3].map(|()| turn(&scheduler));
        first.become_large();
        second.become_large();
        std::thread::scope(|scope| {
            scope.spawn(|| third.become_large());
            wait_for_a_waiter(&scheduler);
            third.is_cancelled.store(true, Ordering::Relaxed);
        });
        assert!(!third.proceeds() && third.outcome().is_err());
        assert!(scheduler.state.lock().waiting.is_empty());
    }

    #[test]
    fn only_one_query_at_a_time_may_exceed_the_part_for_queries() {
        let scheduler = scheduler();
        let [first, second] = [(); 2].map(|()| turn(&scheduler));
        first.reserve_within(101 * MIB, Duration::ZERO);
        // As if it were waiting.
        scheduler.state.lock().idle_bytes = 101 * MIB;
        second.reserve_within(101 * MIB, Duration::ZERO);
        assert_eq!((first.outcome().is_ok(), second.outcome().is_ok()), (true, false));
    }

    #[test]
    fn unread_answers_keep_out_large_queries_but_not_small_ones() {
        let scheduler = scheduler();
        let unread = turn(&scheduler).hand_over(100 * MIB);
        let fits = |bytes| {
            let turn = turn(&scheduler);
            turn.reserve_within(bytes, Duration::ZERO);
            turn.outcome().is_ok()
        };
        assert_eq!((fits(MIB), fits(MIB + 1)), (true, false));
        drop(unread);
        // Alone, it may have more than all queries together, or some sums could never be read.
        assert!(fits(101 * MIB));
        assert_eq!(scheduler.budget.used(Use::Queries), 0);
    }
}

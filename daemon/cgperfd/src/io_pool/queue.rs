//! The jobs that depend on one resource, and when the next may start.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Job;

const JOBS_AT_ONCE: usize = 4;
/// With those that are stuck.
const MAX_RUNNING: usize = 32;
const MAX_WAITING: usize = 1024;
/// A slow resource may keep callers waiting for a fifth of the time, after a burst of this many
/// times its patience.
const BURST: u32 = 4;
const COST_OF_WAITING: u32 = 5;

struct Running {
    job: Arc<Job>,
    since: Instant,
}

pub struct Queue {
    patience: Duration,
    waiting: VecDeque<Arc<Job>>,
    running: Vec<Running>,
    last_finished: Instant,
    /// When the waiting that it has caused so far will have been made up for.
    even_at: Instant,
}

impl Queue {
    pub fn new(patience: Duration, now: Instant) -> Self {
        Self {
            patience,
            waiting: VecDeque::new(),
            running: Vec::new(),
            last_finished: now,
            even_at: now,
        }
    }

    pub fn is_full(&self) -> bool {
        self.waiting.len() >= MAX_WAITING
    }

    pub fn is_forgettable(&self, now: Instant) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && self.even_at <= now
    }

    pub fn push(&mut self, job: Arc<Job>) {
        self.waiting.push_back(job);
    }

    pub fn find(&self, tag: u64) -> Option<Arc<Job>> {
        let mut jobs = self.running.iter().map(|running| &running.job).chain(&self.waiting);
        jobs.find(|job| job.tag == Some(tag)).cloned()
    }

    pub fn is_waiting(&self, job: &Arc<Job>) -> bool {
        self.waiting.iter().rev().any(|it| Arc::ptr_eq(it, job))
    }

    /// The caller must have its own reference, since dropping a job can come back to the pool.
    pub fn withdraw(&mut self, job: &Arc<Job>) {
        self.waiting.retain(|it| !Arc::ptr_eq(it, job));
    }

    pub fn running(&self) -> Vec<Arc<Job>> {
        self.running.iter().map(|running| running.job.clone()).collect()
    }

    pub fn overdue(&self, now: Instant) -> usize {
        self.running.iter().filter(|it| now - it.since >= self.patience).count()
    }

    /// Nothing has started lately, so what waits would wait in vain.
    pub fn is_stuck(&self, now: Instant) -> bool {
        self.overdue(now) == self.running.len()
    }

    /// A job that later ones have overtaken is stuck on something of its own, and takes no place.
    /// When all places are stuck, one more job is tried ever more seldom, to find that out.
    fn has_place(&self, now: Instant) -> bool {
        let holds_place =
            |it: &&Running| it.since >= self.last_finished || now - it.since < self.patience;
        let taken = self.running.iter().filter(holds_place).count();
        let Some(extra) = taken.checked_sub(JOBS_AT_ONCE) else {
            return self.running.len() < MAX_RUNNING;
        };
        let pause = self.patience * (2 << extra.min(12));
        self.running.len() < MAX_RUNNING && self.running.iter().all(|it| now - it.since >= pause)
    }

    pub fn start_next(&mut self, now: Instant) -> Option<Arc<Job>> {
        if self.waiting.is_empty() || !self.has_place(now) {
            return None;
        }
        let job = self.waiting.pop_front()?;
        self.running.push(Running { job: job.clone(), since: now });
        Some(job)
    }

    pub fn finish(&mut self, job: &Arc<Job>, now: Instant) {
        self.running.retain(|running| !Arc::ptr_eq(&running.job, job));
        self.last_finished = now;
    }

    /// Returns whether callers may go on waiting.
    pub fn charge_wait(&mut self, time: Duration, now: Instant) -> bool {
        let most = self.patience * BURST * COST_OF_WAITING;
        self.even_at = (self.even_at.max(now) + time * COST_OF_WAITING).min(now + most);
        self.even_at < now + most
    }
}

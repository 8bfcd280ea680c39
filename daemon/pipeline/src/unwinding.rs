//! Spreads the unwinding of a backlog over threads.
//!
//! The threads only read what the resolver knows already. A stack that needs more is left to the
//! worker, which learns that for the samples to come.

use cgperf_record::{RawRecord, Sample};

use crate::gather::{TimedKind, slice};
use crate::held::{Held, Turn};
use crate::resolver::Unwound;
use crate::{Resolver, Schema};

/// Fewer would not pay for a thread.
const SAMPLES_FOR_EACH_THREAD: usize = 512;

pub type Job<'a> = Box<dyn FnOnce() + Send + 'a>;

pub trait Threads: Send {
    /// How many jobs are worth running at once.
    fn count(&self) -> usize;
    /// Returns when they have ended. A job may be left out.
    fn run(&self, jobs: Vec<Job<'_>>);
}

pub struct OneThread;

impl Threads for OneThread {
    fn count(&self) -> usize {
        1
    }

    fn run(&self, jobs: Vec<Job<'_>>) {
        jobs.into_iter().for_each(|job| job());
    }
}

/// `architecture` is as `uname -m` prints it.
pub fn can_unwind(architecture: &str) -> bool {
    cgperf_unwind::Architecture::of(architecture).is_some()
}

fn unwind_one(turn: Turn, held: &[Held], schema: &Schema, resolver: &Resolver) -> Option<Unwound> {
    let held = &held[turn.batch as usize];
    let timed = &held.batch.timed[turn.index as usize];
    let layout = &schema.layouts[timed.layout as usize];
    if !matches!(timed.kind, TimedKind::Sample { .. }) || layout.unwinding.is_none() {
        return None;
    }
    let (raw, _) = RawRecord::split(slice(&held.batch.bytes, &timed.record)).ok()?;
    let sample = Sample::parse(raw, &layout.attr).ok()?;
    resolver.unwind_if_known(held.image(timed.task)?, &sample, timed.time)
}

/// One for each turn, or none at all where spreading would not pay.
pub fn unwind_ahead(
    turns: &[Turn],
    held: &[Held],
    schema: &Schema,
    resolver: &Resolver,
    threads: &dyn Threads,
) -> Vec<Option<Unwound>> {
    let count = threads.count().min(turns.len() / SAMPLES_FOR_EACH_THREAD);
    if count < 2 || schema.samplers().all(|layout| layout.unwinding.is_none()) {
        return Vec::new();
    }
    let mut results: Vec<_> = turns.iter().map(|_| None).collect();
    let share = turns.len().div_ceil(count);
    let mut jobs = Vec::<Job<'_>>::new();
    for (turns, results) in turns.chunks(share).zip(results.chunks_mut(share)) {
        jobs.push(Box::new(move || {
            for (&turn, result) in turns.iter().zip(results) {
                *result = unwind_one(turn, held, schema, resolver);
            }
        }));
    }
    threads.run(jobs);
    results
}

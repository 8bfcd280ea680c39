//! Spreads the unwinding of a backlog over threads.
//!
//! The threads only read what the resolver knows already. A stack that needs more is left to the
//! worker, which learns that for the samples to come.

use cgperf_record::{RawRecord, Sample};

use crate::gather::{TimedKind, slice};
use crate::held::{Held, TimedRef};
use crate::resolver::{Copied, Unwound};
use crate::{EventLayout, Resolver, Schema};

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

/// `None` for a turn without a copy of its stack.
fn copied<'a>(turn: TimedRef, held: &'a [Held], schema: &Schema) -> Option<Copied<'a>> {
    let held = &held[turn.batch as usize];
    let timed = &held.batch.timed[turn.index as usize];
    let layout = &schema.layouts[timed.layout as usize];
    if !matches!(timed.kind, TimedKind::Sample { .. }) || !timed.has_copy(layout) {
        return None;
    }
    let (raw, _) = RawRecord::split(slice(&held.batch.bytes, &timed.record)).ok()?;
    Some(Copied {
        image: held.image(timed.task)?,
        time: timed.time,
        sample: Sample::parse(raw, &layout.attr).ok()?,
        companion: held.batch.companion_of(timed),
    })
}

/// One for each turn, where that has been done: by other threads, or with a runtime's help.
pub fn unwind_ahead(
    turns: &[TimedRef],
    held: &mut [Held],
    schema: &Schema,
    resolver: &mut Resolver,
    threads: &dyn Threads,
) -> Vec<Option<Unwound>> {
    if !schema.samplers().any(EventLayout::copies_stacks) {
        return Vec::new();
    }
    for turn in turns {
        let held = &mut held[turn.batch as usize];
        let timed = &held.batch.timed[turn.index as usize];
        if matches!(timed.kind, TimedKind::Sample { .. }) {
            let timed = timed.clone();
            let image = held.name_task(timed.task, timed.time, resolver);
            if schema.layouts[timed.layout as usize].is_census() {
                resolver.complete_registers(&mut held.batch, &timed, image);
            }
        }
    }
    let held = &*held;
    let mut results = spread(turns, held, schema, resolver, threads);
    let has_runtime = |turn: &TimedRef| {
        let held = &held[turn.batch as usize];
        let timed = &held.batch.timed[turn.index as usize];
        matches!(timed.kind, TimedKind::Sample { .. })
            && held.image(timed.task).is_some_and(|image| resolver.has_walker(image))
    };
    let of_runtimes = turns.iter().enumerate().filter(|(_, turn)| has_runtime(turn));
    let samples =
        of_runtimes.filter_map(|(index, &turn)| Some((index, copied(turn, held, schema)?)));
    let (indexes, samples): (Vec<_>, Vec<_>) = samples.unzip();
    results.resize_with(turns.len(), || None);
    for (index, unwound) in indexes.into_iter().zip(resolver.unwind_with_walkers(&samples)) {
        results[index] = unwound;
    }
    results
}

/// One for each turn, or none at all where spreading would not pay.
fn spread(
    turns: &[TimedRef],
    held: &[Held],
    schema: &Schema,
    resolver: &Resolver,
    threads: &dyn Threads,
) -> Vec<Option<Unwound>> {
    let count = threads.count().min(turns.len() / SAMPLES_FOR_EACH_THREAD);
    if count < 2 {
        return Vec::new();
    }
    let mut results: Vec<_> = turns.iter().map(|_| None).collect();
    let share = turns.len().div_ceil(count);
    let mut jobs = Vec::<Job<'_>>::new();
    for (turns, results) in turns.chunks(share).zip(results.chunks_mut(share)) {
        jobs.push(Box::new(move || {
            for (&turn, result) in turns.iter().zip(results) {
                *result = copied(turn, held, schema).and_then(|it| resolver.unwind_if_known(&it));
            }
        }));
    }
    threads.run(jobs);
    results
}

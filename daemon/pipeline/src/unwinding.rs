//! Unwinds and names a backlog of stacks on several threads.
//!
//! The threads only read what the resolver knows already. A stack that needs more is left to the
//! worker, which learns that for the samples to come.

use cgperf_profile::Stack;
use cgperf_record::{Address, Privilege, RawRecord, Sample, Timestamp};
use hashbrown::HashMap;

use crate::gather::{TimedKind, slice};
use crate::held::{Held, TimedRef};
use crate::resolver::{Chain, Copied, Unwound};
use crate::{EventLayout, ImageId, Resolver, Schema, Threads};

/// `architecture` is as `uname -m` prints it.
pub fn can_unwind(architecture: &str) -> bool {
    cgperf_unwind::Architecture::of(architecture).is_some()
}

/// How far a sample's stack has got before the worker comes to it.
#[derive(Default)]
pub enum Progress {
    #[default]
    None,
    Unwound(Unwound),
    Chained(Chain),
    Named(Chain, Stack),
}

/// A call chain, and all that its meaning depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct ChainKey {
    pub image: ImageId,
    /// Since when its addresses have had their meanings.
    pub since: Timestamp,
    /// Where the sample was, unless the chain starts there.
    pub leaf: Option<(Privilege, Address)>,
    pub chain: Vec<u8>,
}

/// The samples that are about to have their turns.
#[derive(Clone, Copy)]
struct Backlog<'a> {
    held: &'a [Held],
    schema: &'a Schema,
}

impl<'a> Backlog<'a> {
    /// `None` for a turn without a copy of its stack.
    fn copied(self, turn: TimedRef) -> Option<Copied<'a>> {
        let held = &self.held[turn.batch as usize];
        let timed = &held.batch.timed[turn.index as usize];
        let layout = &self.schema.layouts[timed.layout as usize];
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

    fn has_walker(self, turn: TimedRef, resolver: &Resolver) -> bool {
        let held = &self.held[turn.batch as usize];
        let timed = &held.batch.timed[turn.index as usize];
        matches!(timed.kind, TimedKind::Sample { .. })
            && held.image(timed.task).is_some_and(|image| resolver.has_walker(image))
    }

    /// Gets as far as the resolver's knowledge goes. Equal chains share the stacks in `named`.
    fn advance(
        self,
        turn: TimedRef,
        progress: Progress,
        resolver: &Resolver,
        named: &mut HashMap<ChainKey, Stack>,
    ) -> Option<Progress> {
        let copied = self.copied(turn)?;
        let unwound = match progress {
            Progress::Unwound(unwound) => unwound,
            _ => resolver.unwind_if_known(&copied)?,
        };
        let batch = &self.held[turn.batch as usize].batch;
        let timed = &batch.timed[turn.index as usize];
        let layout = &self.schema.layouts[timed.layout as usize];
        let chain = resolver.chain_of(unwound, &copied, layout.attr.user_stack_bytes);
        let key = ChainKey {
            image: copied.image,
            since: batch.tasks[timed.task as usize].task.span.from,
            leaf: layout.leaf_beside(&copied.sample, &chain.bytes),
            chain: chain.bytes.clone(),
        };
        if let Some(stack) = named.get(&key) {
            return Some(Progress::Named(chain, stack.clone()));
        }
        Some(match resolver.stack_if_known(key.image, key.leaf, &key.chain, copied.time) {
            Some(stack) => Progress::Named(chain, named.entry(key).or_insert(stack).clone()),
            None => Progress::Chained(chain),
        })
    }
}

/// What only the worker can do, and the threads need done.
fn prepare(turns: &[TimedRef], held: &mut [Held], schema: &Schema, resolver: &mut Resolver) {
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
}

/// Returns the turns, each with what other threads or a runtime's walker have made of its stack.
pub fn unwind_ahead(
    turns: &[TimedRef],
    held: &mut [Held],
    schema: &Schema,
    resolver: &mut Resolver,
    threads: &dyn Threads,
) -> Vec<(TimedRef, Progress)> {
    let mut all: Vec<_> = turns.iter().map(|&turn| (turn, Progress::None)).collect();
    if !schema.samplers().any(EventLayout::copies_stacks) {
        return all;
    }
    prepare(turns, held, schema, resolver);
    let backlog = Backlog { held, schema };

    let (mut samples, mut results) = (Vec::new(), Vec::new());
    for (turn, progress) in all.iter_mut().filter(|(turn, _)| backlog.has_walker(*turn, resolver)) {
        if let Some(copied) = backlog.copied(*turn) {
            samples.push(copied);
            results.push(progress);
        }
    }
    for (progress, unwound) in
        results.into_iter().zip(resolver.unwind_with_walkers(&samples, threads))
    {
        *progress = unwound.map_or(Progress::None, Progress::Unwound);
    }

    if threads.count_for(all.len()) > 1 {
        resolver.refresh_sampled_jit();
    }
    let resolver = &*resolver;
    threads.share_out(&mut all, |share| {
        let mut named = HashMap::new();
        for (turn, progress) in share {
            let advanced = backlog.advance(*turn, std::mem::take(progress), resolver, &mut named);
            *progress = advanced.unwrap_or_default();
        }
    });
    all
}

//! Unwinds and names a backlog of stacks on several threads, and finds their rows.
//!
//! The threads only read what the resolver and the sums have already. A stack that needs more is left to the
//! worker, which learns that for the samples to come.

use cgperf_profile::{Labels, Remarks, Stack};
use cgperf_record::{Address, Privilege, RawRecord, Sample, Timestamp};
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::gather::{BatchTask, TimedKind, slice};
use crate::held::{Held, TimedRef};
use crate::resolver::{Chain, Copied, Unwound};
use crate::totals::{Place, Row, Totals};
use crate::{Count, EventLayout, ImageId, Resolver, Schema, Sums, Threads};

/// `architecture` is as `uname -m` prints it.
pub fn can_unwind(architecture: &str) -> bool {
    cgperf_unwind::Architecture::of(architecture).is_some()
}

/// How far a sample's stack has got before the worker comes to it.
pub enum StackProgress {
    None,
    Unwound(Unwound),
    Named(Named),
    /// Nothing needs to see it, so it has only to be added to that row.
    Placed(Row, Count),
}

pub struct Named {
    pub chain: Chain,
    pub stack: Stack,
}

/// A call chain, and all that its meaning depends on.
#[derive(PartialEq, Eq, Hash)]
pub struct ChainKey {
    pub image: ImageId,
    /// Since when its addresses have had their meanings.
    since: Timestamp,
    /// Where the sample was, unless the chain starts there.
    pub leaf: Option<(Privilege, Address)>,
    pub chain: Vec<u8>,
}

impl ChainKey {
    pub fn of(
        chain: &Chain,
        copied: &Copied<'_>,
        origin: &BatchTask,
        layout: &EventLayout,
    ) -> Self {
        Self {
            image: copied.image,
            since: origin.task.span.from,
            leaf: layout.leaf_beside(&copied.sample, &chain.bytes),
            chain: chain.bytes.clone(),
        }
    }
}

/// The samples that are about to have their turns.
#[derive(Clone, Copy)]
struct Backlog<'a> {
    held: &'a [Held],
    schema: &'a Schema,
    /// `None` where an analysis or a sink must see each sample, as with every census.
    totals: Option<&'a Totals>,
    no_detail: &'a Labels,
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

    /// `None` if the resolver does not know enough. Equal chains share the stacks in `stacks`.
    fn advance(
        self,
        turn: TimedRef,
        progress: &StackProgress,
        resolver: &Resolver,
        stacks: &mut HashMap<ChainKey, Stack>,
    ) -> Option<StackProgress> {
        let (copied, held) = (self.copied(turn)?, &self.held[turn.batch as usize]);
        let timed = &held.batch.timed[turn.index as usize];
        let layout = &self.schema.layouts[timed.layout as usize];
        let chain_of = |unwound| resolver.chain_of(unwound, &copied, layout.attr.user_stack_bytes);
        let chain = match progress {
            StackProgress::Unwound(unwound) => chain_of(unwound),
            _ => chain_of(&resolver.unwind_if_known(&copied)?),
        };
        let key = ChainKey::of(&chain, &copied, &held.batch.tasks[timed.task as usize], layout);
        let stack = match stacks.entry(key) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let (image, leaf) = (copied.image, new.key().leaf);
                new.insert(resolver.stack_if_known(image, leaf, &chain.bytes, copied.time)?).clone()
            }
        };
        // Otherwise its row or its values depend on more than its stack, or the worker must act on it.
        let is_plain =
            !layout.has_detail() && !layout.has_other_values() && chain.uncopied.is_none();
        if let Some(totals) = self.totals.filter(|_| is_plain && !Remarks::are_called_for(&stack)) {
            let (event, task, cpu) = (layout.event?, held.task(timed.task)?, copied.sample.cpu);
            let place = Place { event, task, stack: &stack, cpu, detail: self.no_detail.clone() };
            if let Some(row) = totals.known_row(place) {
                let value = copied.sample.period.unwrap_or(1);
                return Some(StackProgress::Placed(row, Count { event, value }));
            }
        }
        Some(StackProgress::Named(Named { chain, stack }))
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
pub fn advance_backlog(
    turns: &[TimedRef],
    held: &mut [Held],
    Sums { schema, totals, analyses, .. }: &Sums,
    has_sink: bool,
    resolver: &mut Resolver,
    threads: &dyn Threads,
) -> Vec<(TimedRef, StackProgress)> {
    let mut all: Vec<_> = turns.iter().map(|&turn| (turn, StackProgress::None)).collect();
    if !schema.samplers().any(EventLayout::copies_stacks) {
        return all;
    }
    prepare(turns, held, schema, resolver);
    let totals = Some(totals).filter(|_| !has_sink && analyses.is_empty());
    let backlog = Backlog { held, schema, totals, no_detail: &std::iter::empty().collect() };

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
        *progress = unwound.map_or(StackProgress::None, StackProgress::Unwound);
    }

    if threads.count_for(all.len()) > 1 {
        resolver.refresh_sampled_jit();
    }
    let resolver = &*resolver;
    threads.share_out(&mut all, |share| {
        let mut stacks = HashMap::new();
        for (turn, progress) in share {
            if let Some(further) = backlog.advance(*turn, progress, resolver, &mut stacks) {
                *progress = further;
            }
        }
    });
    all
}

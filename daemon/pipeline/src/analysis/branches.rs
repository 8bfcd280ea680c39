//! Sums for each taken branch, and for each basic block between two of them.

use std::sync::Arc;

use cgperf_profile::{
    Event, Key, Labels, Profile, Query, Quotient, Ratio, RowId, RowKey, Snapshot, Stack, Table,
};
use cgperf_record::{Address, Branch, CpuId};
use hashbrown::HashMap;

use super::{Analysis, Context, Delivery, Report, Setup, query_since};
use crate::totals::{Row, Totals};
use crate::{Count, EventLayout, ImageId, NamedSample, Resolver};

/// These columns follow one for each event, and are followed by each event's saturated readings.
const COLUMNS: [&str; 5] =
    ["mispredicted", "with_prediction", "elapsed_cycles", "with_cycles", "with_counters"];
const MISPREDICTED: usize = 0;
const WITH_PREDICTION: usize = 1;
const CYCLES: usize = 2;
const WITH_CYCLES: usize = 3;
const WITH_COUNTERS: usize = 4;

/// What samples must share for an address to lead to the same row.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Origin {
    /// Its address.
    task: usize,
    image: ImageId,
    cpu: Option<CpuId>,
    event: usize,
}

#[derive(Clone)]
pub struct Branches {
    branches: Profile,
    blocks: Profile,
    has_blocks: bool,
    /// The events that have a branch counter.
    counted: Vec<usize>,
    events: usize,
    known: KnownRows,
}

/// Spares naming and hashing the same two frames over and over. It must not outlive its tasks or rows.
#[derive(Clone, Default)]
struct KnownRows {
    origins: HashMap<Origin, u32>,
    branches: HashMap<(u32, Address, Address), RowId>,
    blocks: HashMap<(u32, Address, Address), Option<RowId>>,
}

impl Branches {
    pub fn new(&Setup { schema, budget, .. }: &Setup<'_>) -> Option<Self> {
        if !schema.samplers().any(EventLayout::records_branches) {
            return None;
        }
        let slots = schema.layouts.iter().flat_map(|layout| &layout.branch_counters);
        let counted: Vec<_> = slots.flat_map(|(_, events)| events.clone()).collect();
        let saturated = schema
            .events
            .iter()
            .filter(|_| !counted.is_empty())
            .map(|event| format!("{}:saturated", event.name));
        let extra = COLUMNS.map(String::from).into_iter().chain(saturated).map(|name| Event {
            is_secondary: name.starts_with("with_") || name.ends_with(":saturated"),
            ..Event::counting(&name)
        });
        let columns: Vec<_> = schema.columns().into_iter().chain(extra).collect();
        Some(Self {
            branches: Profile::new(columns.clone(), budget),
            blocks: Profile::new(columns, budget),
            has_blocks: schema.samplers().any(EventLayout::records_every_branch),
            counted,
            events: schema.events.len(),
            known: KnownRows::default(),
        })
    }

    fn add(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver) {
        let NamedSample { time, event, image, .. } = *named;
        let cpu = named.sample.cpu;
        let known = &mut self.known;
        let next = known.origins.len() as u32;
        let origin = Origin { task: Arc::as_ptr(named.task).addr(), image, cpu, event };
        let origin = *known.origins.entry(origin).or_insert(next);
        let mut ends = |first, second| {
            [first, second].map(|address| resolver.branch_end(named.image, address, time))
        };
        let key = |stack| RowKey {
            event,
            cpu,
            stack,
            task: named.task.labels.clone(),
            detail: Labels::default(),
        };
        let (has_blocks, mut newer) = (named.layout.records_every_branch(), None::<Branch>);
        for branch in named.sample.branches.unwrap_or_default().iter() {
            if branch.is_on_wrong_path() {
                continue;
            }
            if branch.is_blank() {
                newer = None;
                continue;
            }
            let row = known.branches.entry((origin, branch.from, branch.to));
            let row = *row.or_insert_with(|| {
                self.branches.row(&key(Stack::new(&ends(branch.from, branch.to))))
            });
            tally(&mut self.branches, row, branch, named.layout, self.events);
            // The block ran from this branch's target to the next branch, which measured it.
            let Some(exit) =
                newer.replace(branch).filter(|exit| has_blocks && branch.to <= exit.from)
            else {
                continue;
            };
            let row = known.blocks.entry((origin, branch.to, exit.from)).or_insert_with(|| {
                let ends = ends(branch.to, exit.from);
                (ends[0].dso == ends[1].dso).then(|| self.blocks.row(&key(Stack::new(&ends))))
            });
            if let Some(row) = *row {
                tally(&mut self.blocks, row, exit, named.layout, self.events);
            }
        }
    }

    /// Drops the columns of events without a counter, and adds the averages.
    fn finish(&self, table: &mut Table) {
        let (extra, saturated) = (self.events, self.events + COLUMNS.len());
        let ratio = |name: String, numerator, denominator| {
            Ratio::quotient(&name, Quotient { numerator, denominator, scale: 1.0 })
        };
        table.ratios = vec![
            ratio("mispredict_rate".into(), extra + MISPREDICTED, extra + WITH_PREDICTION),
            ratio("avg_cycles".into(), extra + CYCLES, extra + WITH_CYCLES),
        ];
        for event in (0..self.events).filter(|event| self.counted.contains(event)) {
            let name = &table.events[event].name;
            table.ratios.push(ratio(format!("{name}:per_execution"), event, extra + WITH_COUNTERS));
            table.ratios.push(ratio(
                format!("{name}:saturated_share"),
                saturated + event,
                extra + WITH_COUNTERS,
            ));
        }
        table.retain_events(|column| match column {
            _ if column < extra => self.counted.contains(&column),
            _ if column >= saturated => self.counted.contains(&(column - saturated)),
            _ => column != extra + WITH_COUNTERS || !self.counted.is_empty(),
        });
    }
}

impl Analysis for Branches {
    fn event(&mut self, event: &super::Event<'_>, _: &mut Vec<Count>, _: &mut Context<'_>) {
        if matches!(event, super::Event::Checkpoint { .. } | super::Event::RoundEnds { .. }) {
            self.known = KnownRows::default();
        }
    }

    fn sample(
        &mut self,
        named: &NamedSample<'_>,
        _: Option<Row>,
        context: &mut Context<'_>,
    ) -> Delivery {
        if named.layout.records_branches() {
            self.add(named, context.resolver);
        }
        Delivery::Now
    }
}

impl Report for Branches {
    fn keys(&self) -> Vec<Key> {
        [Key::BRANCH].into_iter().chain(self.has_blocks.then_some(Key::BLOCK)).collect()
    }

    fn answer(&self, _: &Totals, query: &Query, since: Option<&mut Snapshot>) -> Option<Table> {
        let profile = if query.keys.contains(&Key::BRANCH) {
            &self.branches
        } else if query.keys.contains(&Key::BLOCK) {
            &self.blocks
        } else {
            return None;
        };
        let mut table = query_since(profile, &Query { callers: false, ..query.clone() }, since);
        self.finish(&mut table);
        Some(table)
    }

    fn profiles(&mut self) -> Vec<&mut Profile> {
        vec![&mut self.branches, &mut self.blocks]
    }

    fn bytes(&self) -> usize {
        self.branches.bytes() + self.blocks.bytes()
    }
}

#[inline]
fn tally(profile: &mut Profile, row: RowId, branch: Branch, layout: &EventLayout, events: usize) {
    profile.add_samples(row, 1);
    let mut add = |column, value| profile.add_value(row, column, value);
    if let Some(missed) = branch.mispredicted() {
        add(events + MISPREDICTED, missed.into());
        add(events + WITH_PREDICTION, 1);
    }
    if let Some(cycles) = branch.cycles() {
        add(events + CYCLES, cycles.into());
        add(events + WITH_CYCLES, 1);
    }
    if let (Some(word), Some((packing, slots))) = (branch.counters, &layout.branch_counters) {
        add(events + WITH_COUNTERS, 1);
        for (&event, (count, saturated)) in slots.iter().zip(packing.unpack(word)) {
            add(event, count);
            add(events + COLUMNS.len() + event, saturated.into());
        }
    }
}

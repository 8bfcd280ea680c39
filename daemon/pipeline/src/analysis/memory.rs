//! Sums for each data address, latencies, and who contends for a cache line.
//!
//! It is the same for SPE, PEBS and IBS, since all three come as data sources and weights.

use std::collections::{BTreeMap, BTreeSet};

use std::sync::Arc;

use cgperf_profile::{
    Access, Event, Key, Labels, Profile, Query, Quotient, Ratio, RowId, RowKey, Snapshot, Stack,
    Table, Tally, Value,
};
use cgperf_record::data_source::{EXTENDED_SNOOP, SNOOP};
use cgperf_record::{SampleFields as F, spe};
use hashbrown::HashMap;

use super::{Analysis, Context, Delivery, Report, Setup, query_since};
use crate::totals::{Row, Totals};
use crate::{CgroupSums, Count, EventLayout, LATENCY_BUCKETS, NamedSample, Schema};

const CONTENDED: &str = "contended";
const STORE: u64 = 4;
/// Another core had the line: modified, as Intel and AMD say, or as a peer, as Neoverse says.
const FROM_ANOTHER_CORE: u64 = 16 << SNOOP.shift | 2 << EXTENDED_SNOOP.shift;
const PERCENTILES: [(&str, u64); 4] = [("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)];
const CODE_SHOWN: usize = 4;

#[derive(Clone)]
pub struct Memory {
    schema: Arc<Schema>,
    latencies: Option<Latencies>,
}

impl Memory {
    pub fn new(&Setup { schema, budget, .. }: &Setup<'_>) -> Option<Self> {
        let applies =
            schema.samplers().any(EventLayout::has_accesses) || !tallies(schema).is_empty();
        let has_weights = schema.samplers().any(EventLayout::has_weights);
        applies.then(|| Self {
            schema: schema.clone(),
            latencies: has_weights.then(|| Latencies::new(schema.columns(), budget / 8)),
        })
    }

    /// The sum of latencies, which is followed by the count of samples that have one.
    fn latency_column(&self) -> usize {
        self.schema.events.len()
    }
}

fn add_to_metrics(sums: &mut CgroupSums, mut spe_events: u64, latency: Option<u64>) {
    while spe_events != 0 {
        let bit = spe_events.trailing_zeros() as usize;
        sums.spe_events.resize(sums.spe_events.len().max(bit + 1), 0);
        sums.spe_events[bit] += 1;
        spe_events &= spe_events - 1;
    }
    if let Some(cycles) = latency {
        let bucket = (cycles.max(4) - 1).ilog2() as usize - 1;
        sums.latency_buckets.resize(LATENCY_BUCKETS, 0);
        sums.latency_buckets[bucket.min(LATENCY_BUCKETS - 1)] += 1;
        sums.latency_sum = sums.latency_sum.wrapping_add(cycles);
    }
}

impl Analysis for Memory {
    fn event(&mut self, event: &super::Event<'_>, _: &mut Vec<Count>, _: &mut Context<'_>) {
        if matches!(event, super::Event::Checkpoint { .. } | super::Event::RoundEnds { .. })
            && let Some(latencies) = &mut self.latencies
        {
            latencies.rows.clear();
        }
    }

    fn sample(
        &mut self,
        named: &NamedSample<'_>,
        row: Option<Row>,
        context: &mut Context<'_>,
    ) -> Delivery {
        let Some(row) = row.filter(|_| named.layout.has_accesses()) else { return Delivery::Now };
        let sample = named.sample;
        let latency = sample.latencies()[0].filter(|_| self.latencies.is_some());
        let spe_events = sample.spe.map_or(0, |spe| spe.events());
        add_to_metrics(context.totals.cgroup_sums(row), spe_events, latency);

        let column = self.latency_column();
        let of_latency = latency.into_iter().flat_map(|cycles| [(column, cycles), (column + 1, 1)]);
        let profile = &mut context.totals.profile;
        for (column, value) in of_latency.clone() {
            profile.add_value(row.id, column, value);
        }
        let access = Access {
            address: sample.address.map(|address| address.0),
            physical: sample.physical_address,
            node: sample.physical_address.and_then(|address| self.schema.nodes.node_of(address)),
            mapping: named.data.mapping.as_ref(),
            variable: named.data.variable.as_ref().map(|(name, _)| name),
            weights: sample.weights(),
        };
        let values = named.values().map(|count| (count.event, count.value));
        profile.add_access(row.id, &access, values.chain(of_latency));
        if let (Some(latencies), Some(cycles)) = (&mut self.latencies, latency) {
            latencies.add(named, cycles);
        }
        Delivery::Now
    }
}

impl Report for Memory {
    fn prepare(&self, mut profile: Profile) -> Profile {
        if self.latencies.is_some() {
            profile.add_event(Event::secondary("latency"));
            profile.add_event(Event::secondary("with_latency"));
        }
        profile.tallies = tallies(&self.schema);
        if self.schema.samplers().any(EventLayout::has_accesses) {
            profile.with_accesses()
        } else {
            profile
        }
    }

    fn answer(
        &self,
        totals: &Totals,
        query: &Query,
        since: Option<&mut Snapshot>,
    ) -> Option<Table> {
        // What describes a row cannot be added up from interval to interval.
        let is_whole = since.is_none() && query.selects.is_none() && query.stacks.is_empty();
        let line_keys = cache_line_keys(&query.keys).filter(|_| is_whole);
        let keys = line_keys.clone().unwrap_or_else(|| query.keys.clone());
        let mut table = query_since(&totals.profile, &Query { keys, ..query.clone() }, since);
        if self.latencies.is_some() {
            let numerator = self.latency_column();
            let quotient = Quotient { numerator, denominator: numerator + 1, scale: 1.0 };
            table.ratios.push(Ratio::quotient("avg_latency", quotient));
        }
        if line_keys.is_some() {
            describe_cache_lines(&totals.profile, query, &mut table);
        } else if let Some(latencies) = self.latencies.as_ref().filter(|_| is_whole) {
            latencies.describe(&mut table);
        }
        Some(table)
    }

    fn profiles(&mut self) -> Vec<&mut Profile> {
        self.latencies.iter_mut().map(|latencies| &mut latencies.profile).collect()
    }

    fn bytes(&self) -> usize {
        self.latencies.as_ref().map_or(0, |latencies| latencies.profile.bytes())
    }
}

fn tallies(schema: &Schema) -> Vec<Tally> {
    let tally = |name: &str, key: &Key, mask| Tally { name: name.into(), key: key.clone(), mask };
    let has_sources = schema.samplers().any(|layout| {
        layout.attr.fields.contains(F::DATA_SRC)
            && layout.attr.pmu != cgperf_record::PmuType::SOFTWARE
    });
    let of_sources = [(CONTENDED, FROM_ANOTHER_CORE), ("stores", STORE)]
        .map(|(name, mask)| tally(name, &Key::DATA_SOURCE, mask));
    let of_spe = spe::EVENTS.iter().filter(|_| schema.samplers().any(EventLayout::is_spe));
    of_sources
        .into_iter()
        .filter(|_| has_sources)
        .chain(of_spe.map(|(name, mask)| tally(name, &Key::SPE_EVENT_BITS, *mask)))
        .collect()
}

/// A histogram for each kind of access. It has few rows, so it stays whole when others fold.
#[derive(Clone)]
struct Latencies {
    profile: Profile,
    /// It must not outlive its tasks or rows.
    rows: HashMap<AccessKind, RowId>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct AccessKind {
    event: usize,
    /// Its address.
    task: usize,
    data_source: Option<u64>,
    spe_operation: Option<u64>,
}

impl Latencies {
    const KEYS: [Key; 4] = [Key::DATA_SOURCE, Key::SPE_OPERATION_BITS, Key::CGROUP, Key::EVENT];

    fn new(events: Vec<Event>, budget: usize) -> Self {
        Self { profile: Profile::new(events, budget).with_accesses(), rows: Default::default() }
    }

    fn row(&mut self, named: &NamedSample<'_>) -> RowId {
        let kind = AccessKind {
            event: named.event,
            task: Arc::as_ptr(named.task).addr(),
            data_source: named.sample.data_source.map(|source| source.0),
            spe_operation: named.sample.spe.and_then(|spe| spe.operation()).map(|it| it.traits()),
        };
        *self.rows.entry(kind).or_insert_with(|| {
            let number = |word: Option<u64>| word.map_or(Value::Absent, Value::Number);
            let detail = [
                (Key::DATA_SOURCE, number(kind.data_source)),
                (Key::SPE_OPERATION_BITS, number(kind.spe_operation)),
            ];
            let task: Labels =
                named.task.labels.iter().filter(|(key, _)| *key == Key::CGROUP).cloned().collect();
            self.profile.row(&RowKey {
                event: kind.event,
                cpu: None,
                stack: Stack::new(&[]),
                task,
                detail: detail.into_iter().collect(),
            })
        })
    }

    fn add(&mut self, named: &NamedSample<'_>, cycles: u64) {
        let row = self.row(named);
        // Exact below 1024, and within 0.2% above.
        let dropped = cycles.checked_ilog2().unwrap_or(0).saturating_sub(9);
        self.profile.add_samples(row, 1);
        self.profile.add_access(
            row,
            &Access {
                weights: [Some(cycles >> dropped << dropped), None, None],
                ..Access::default()
            },
            [],
        );
    }

    /// Adds percentiles to a table whose keys are all kinds of access.
    fn describe(&self, table: &mut Table) {
        if !table.keys.iter().all(|key| Self::KEYS.contains(key.source())) {
            return;
        }
        let keys = [&table.keys[..], &Key::WEIGHTS[..1]].concat();
        let mut histograms = HashMap::<Vec<Value>, BTreeMap<Option<u64>, u64>>::new();
        for mut row in self.profile.query(&Query::by(&keys), &Snapshot::default()).rows {
            let cycles =
                if let Some(Value::Number(cycles)) = row.cells.pop() { Some(cycles) } else { None };
            histograms.entry(row.cells).or_default().insert(cycles, row.own.samples);
        }
        table.keys.extend(PERCENTILES.map(|(name, _)| Key::fixed(name)));
        for row in &mut table.rows {
            let histogram = histograms
                .remove(&row.cells)
                .filter(|histogram| !histogram.contains_key(&None))
                .unwrap_or_default();
            let samples: u64 = histogram.values().sum();
            row.cells.extend(PERCENTILES.map(|(_, percent)| {
                let mut below = 0;
                let reached = histogram.iter().find(|(_, count)| {
                    below += *count;
                    below * 100 >= samples * percent
                });
                reached.and_then(|(cycles, _)| *cycles).map_or(Value::Absent, Value::Number)
            }));
        }
    }
}

/// The keys of a report on cache lines, if these ask for one. Two processes can each have a line
/// of their own at one virtual address.
fn cache_line_keys(keys: &[Key]) -> Option<Vec<Key>> {
    let lines = [Key::CACHE_LINE, Key::PHYSICAL_CACHE_LINE];
    let of_whole_lines = [Key::PID, Key::CGROUP, Key::DATA_SYMBOL, Key::DATA_DSO, Key::NUMA_NODE];
    let is_of_lines = keys.iter().any(|key| lines.contains(key))
        && keys.iter().all(|key| lines.contains(key) || of_whole_lines.contains(key));
    let needs_pid = !keys.contains(&Key::PHYSICAL_CACHE_LINE) && !keys.contains(&Key::PID);
    is_of_lines.then(|| keys.iter().cloned().chain(needs_pid.then_some(Key::PID)).collect())
}

#[derive(Default)]
struct Line {
    threads_at: BTreeMap<u64, BTreeSet<u64>>,
    code: indexmap::IndexSet<Value>,
}

/// Adds who touches each line, where in it and from what code, and whether they contend for it.
fn describe_cache_lines(profile: &Profile, asked: &Query, table: &mut Table) {
    let keys = [&table.keys[..], &[Key::TID, Key::CACHE_LINE_OFFSET, Key::LINE]].concat();
    let mut lines = HashMap::<Vec<Value>, Line>::new();
    let by_thread = Query { proceeds: asked.proceeds.clone(), ..Query::by(&keys) };
    for mut row in profile.query(&by_thread, &Snapshot::default()).rows {
        if let [Value::Number(tid), Value::Number(offset), code] =
            &row.cells.split_off(table.keys.len())[..]
        {
            let line = lines.entry(row.cells).or_default();
            line.threads_at.entry(*offset).or_default().insert(*tid);
            line.code.insert(code.clone());
        }
    }
    let contended = table.events.iter().position(|event| *event.name == *CONTENDED);
    table
        .events
        .iter_mut()
        .filter(|event| [CONTENDED, "stores"].contains(&&*event.name))
        .for_each(|event| event.is_secondary = false);
    table.keys.extend(["threads", "sharing", "offsets", "code"].map(Key::fixed));
    for row in &mut table.rows {
        let Some(Line { threads_at, code }) = lines.remove(&row.cells) else {
            row.cells.extend([const { Value::Absent }; 4]);
            continue;
        };
        let threads = threads_at.values().flatten().collect::<BTreeSet<_>>().len();
        let sharing = match threads > 1 && contended.is_some() && row.own.weight(contended) > 0 {
            false => "none",
            true if threads_at.values().all(|threads| threads.len() == 1) => "false sharing",
            true => "true sharing",
        };
        let offsets: Vec<_> = threads_at.keys().map(|offset| format!("{offset:#x}")).collect();
        let more =
            (code.len() > CODE_SHOWN).then(|| format!("and {} more", code.len() - CODE_SHOWN));
        let code: Vec<_> = code.iter().take(CODE_SHOWN).map(Value::to_string).chain(more).collect();
        row.cells.extend([
            Value::Number(threads as u64),
            sharing.into(),
            offsets.join(" ").as_str().into(),
            code.join(", ").as_str().into(),
        ]);
    }
    table.sort(contended);
}

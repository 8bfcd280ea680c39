//! What memory reports add to a table: latencies, and who contends for a cache line.
//!
//! It is the same for SPE, PEBS and IBS, since all three come as data sources and weights.

use std::collections::{BTreeMap, BTreeSet};

use cgperf_profile::{
    Access, Event, Key, Labels, Profile, RowId, RowKey, Snapshot, Stack, Table, Tally, Value,
};
use cgperf_record::data_source::{EXTENDED_SNOOP, SNOOP};
use cgperf_record::{SampleFields as F, spe};
use hashbrown::HashMap;

use crate::schema::{EventLayout, Schema};

pub const CONTENDED: &str = "contended";
const STORE: u64 = 4;
/// Another core had the line: modified, as Intel and AMD say, or as a peer, as Neoverse says.
const FROM_ANOTHER_CORE: u64 = 16 << SNOOP.shift | 2 << EXTENDED_SNOOP.shift;
const PERCENTILES: [(&str, u64); 4] = [("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)];
const CODE_SHOWN: usize = 4;

pub fn tallies(schema: &Schema) -> Vec<Tally> {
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
pub struct Latencies {
    profile: Profile,
    /// By the event, task and detail of a row of the main profile.
    rows: hashbrown::HashMap<(usize, Labels, Labels), RowId>,
}

impl Latencies {
    const KEYS: [Key; 4] = [Key::DATA_SOURCE, Key::SPE_OPERATION_BITS, Key::CGROUP, Key::EVENT];

    pub fn new(events: Vec<Event>, budget: usize) -> Self {
        Self { profile: Profile::new(events, budget).with_accesses(), rows: Default::default() }
    }

    pub fn row(&mut self, of: &RowKey) -> RowId {
        if self.rows.len() > super::MAX_CACHED_DETAILS {
            self.rows.clear();
        }
        let kept = |labels: &Labels| {
            labels.iter().filter(|(key, _)| Self::KEYS.contains(key)).cloned().collect()
        };
        let row = || {
            self.profile.row(&RowKey {
                event: of.event,
                cpu: None,
                stack: Stack::new(&[]),
                task: kept(&of.task),
                detail: kept(&of.detail),
            })
        };
        *self.rows.entry((of.event, of.task.clone(), of.detail.clone())).or_insert_with(row)
    }

    pub fn add(&mut self, row: RowId, cycles: u64) {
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
    pub fn describe(&self, table: &mut Table) {
        if !table.keys.iter().all(|key| Self::KEYS.contains(key.source())) {
            return;
        }
        let keys = [&table.keys[..], &Key::WEIGHTS[..1]].concat();
        let mut histograms = HashMap::<Vec<Value>, BTreeMap<Option<u64>, u64>>::new();
        for mut row in
            self.profile.query(&cgperf_profile::Query::by(&keys), &Snapshot::default()).rows
        {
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
pub fn cache_line_keys(keys: &[Key]) -> Option<Vec<Key>> {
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
pub fn describe_cache_lines(profile: &Profile, table: &mut Table) {
    let keys = [&table.keys[..], &[Key::TID, Key::CACHE_LINE_OFFSET, Key::LINE]].concat();
    let mut lines = HashMap::<Vec<Value>, Line>::new();
    for mut row in profile.query(&cgperf_profile::Query::by(&keys), &Snapshot::default()).rows {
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

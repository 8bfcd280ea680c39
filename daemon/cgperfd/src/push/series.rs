//! Cuts a window into series, and those into requests within a receiver's limits.

use std::collections::BTreeMap;
use std::time::Duration;

use cgperf_history::{Entry, UnixMs, Window};
use cgperf_profile::{Counts, Key, Labels, Row, Stack, Table, Value};
use indexmap::IndexMap;

/// Half of what Pyroscope takes in a burst, and of the samples that it takes in a profile.
const MAX_REQUEST_BYTES: usize = 1 << 20;
const MAX_ROWS: usize = 8000;
const MAX_LABELS: usize = 26;
const MAX_VALUE_BYTES: usize = 2048;
/// Each would start a new series with every restart, program or thread.
const UNSENT_LABELS: [&str; 6] = ["cgroup", "container_id", "comm", "pid", "exe", "exe_build_id"];

pub struct Origin<'a> {
    pub host: &'a str,
    pub session: &'a str,
    /// The first part of its profile types' ids.
    pub name: String,
    pub window: &'a Window,
}

pub type SeriesLabels = BTreeMap<String, String>;

/// One series' rows in one request.
pub struct Part<'a> {
    pub labels: &'a SeriesLabels,
    pub table: Table,
    /// Pyroscope keeps only the first of two profiles with equal labels and time, so each part of
    /// a series starts a millisecond after the one before.
    pub start: UnixMs,
}

type Encoder = fn(&Origin<'_>, &[Part<'_>]) -> Vec<u8>;

struct Splitter<'a> {
    origin: &'a Origin<'a>,
    encode: Encoder,
    /// How many of the requests so far have each series.
    parts_made: BTreeMap<&'a SeriesLabels, u64>,
    requests: Vec<Vec<u8>>,
}

impl<'a> Splitter<'a> {
    fn part(&self, rows: &[(&'a SeriesLabels, Row)]) -> Part<'a> {
        let (labels, window) = (rows[0].0, self.origin.window);
        let table = Table {
            keys: vec![Key::STACK],
            events: window.columns.iter().map(|column| column.event.clone()).collect(),
            rows: rows.iter().map(|(_, row)| row.clone()).collect(),
            ..Table::default()
        };
        let earlier = self.parts_made.get(labels).copied().unwrap_or(0);
        Part { labels, table, start: window.span.start.plus(Duration::from_millis(earlier)) }
    }

    /// Halves the rows until they fit.
    fn add(&mut self, rows: &[(&'a SeriesLabels, Row)]) {
        if rows.len() <= MAX_ROWS {
            let parts: Vec<_> =
                rows.chunk_by(|a, b| a.0 == b.0).map(|rows| self.part(rows)).collect();
            let request = (self.encode)(self.origin, &parts);
            if request.len() <= MAX_REQUEST_BYTES || rows.len() == 1 {
                for part in parts {
                    *self.parts_made.entry(part.labels).or_default() += 1;
                }
                return self.requests.push(request);
            }
        }
        for half in rows.chunks(rows.len().div_ceil(2)) {
            self.add(half);
        }
    }
}

/// Whether the label would be the same if the program were started again.
fn is_lasting(key: &Key, task: &Labels) -> bool {
    let value = task.text(key.as_ref());
    match key.as_ref() {
        // Scopes are made for one container, login or command, and named by its id.
        "unit" => !value.ends_with(".scope"),
        // One without a name has the start of its id.
        "container" => !(value.len() == 12 && task.text("container_id").starts_with(value)),
        other => !UNSENT_LABELS.contains(&other),
    }
}

fn series_of(task: &Labels, host: &str) -> SeriesLabels {
    let cut = |value: String| value[..value.floor_char_boundary(MAX_VALUE_BYTES)].to_owned();
    let mut labels: Vec<_> = task
        .iter()
        .filter(|(key, _)| is_lasting(key, task))
        .map(|(key, value)| (key.to_string(), cut(value.to_string())))
        .collect();
    labels.sort_by_key(|(name, _)| name != Key::SERVICE.as_ref());
    let defaults = [(Key::HOST, host), (Key::SERVICE, Value::OTHER)]
        .map(|(key, value)| (key.to_string(), value.to_owned()));
    defaults.into_iter().chain(labels.into_iter().take(MAX_LABELS)).collect()
}

/// The same window always gives the same requests.
pub fn requests(origin: &Origin<'_>, encode: Encoder) -> Vec<Vec<u8>> {
    let mut by_task = IndexMap::<_, Vec<_>>::new();
    origin
        .window
        .entries
        .iter()
        .filter(|entry| !entry.task.is_idle())
        .for_each(|entry| by_task.entry(&entry.task).or_default().push(entry));
    let mut series = BTreeMap::<SeriesLabels, IndexMap<Stack, Counts>>::new();
    for (task, entries) in by_task {
        let stacks = series.entry(series_of(task, origin.host)).or_default();
        for Entry { stack, counts, .. } in entries {
            // Receivers drop a sample that has no frames.
            let stack = if stack.frames().is_empty() {
                Stack::placeholder("[counted]")
            } else {
                stack.clone()
            };
            stacks.entry(stack).or_default().add(counts.samples, &counts.values);
        }
    }
    let row = |(stack, own): (&Stack, &Counts)| Row {
        cells: vec![Value::Stack(stack.clone())],
        own: own.clone(),
        total: None,
    };
    let rows: Vec<_> = series
        .iter()
        .flat_map(|(labels, stacks)| stacks.iter().map(move |sum| (labels, row(sum))))
        .collect();
    let mut splitter =
        Splitter { origin, encode, parts_made: BTreeMap::new(), requests: Vec::new() };
    if !rows.is_empty() {
        splitter.add(&rows);
    }
    splitter.requests
}

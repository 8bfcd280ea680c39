//! What a session has summed since its last window closed.

use std::sync::Arc;

use cgperf_history::{Column, Entry, Losses, Span, Starvations, Window};
use cgperf_pipeline::Sums;
use cgperf_profile::{Counts, Frame, Key, Labels, Query, Snapshot, Stack, Value};
use hashbrown::HashMap;

use crate::discovery::Catalog;

/// With the session's sums of the same moment, it makes a window.
#[derive(Clone)]
pub struct OpenWindow {
    pub span: Span,
    /// The sums when it opened.
    pub(super) since: Arc<Snapshot>,
    pub(super) starvation: Starvations,
    pub(super) losses: Losses,
    pub(super) notes: Vec<String>,
    /// Events that never got on the PMU, and so have no column.
    pub(super) not_counted: Vec<String>,
}

impl OpenWindow {
    pub fn build(&self, sums: &Sums, catalog: &Catalog) -> Window {
        let schema = &sums.schema;
        let query = Query::by(&[Key::CGROUP, Key::COMM, Key::EVENT, Key::STACK]);
        let table = sums.query(&query, Some(&mut Snapshot::clone(&self.since)));
        let is_counted = |&event: &usize| {
            !self.not_counted.iter().any(|name| **name == *schema.events[event].name)
        };
        let counted: Vec<_> = (0..schema.events.len()).filter(is_counted).collect();

        let mut tasks = HashMap::<(&Value, &Value), Labels>::new();
        let mut functions = HashMap::<*const Frame, Arc<Frame>>::new();
        let mut entries = Vec::new();
        for row in table.rows.iter().filter(|_| !counted.is_empty()) {
            let [cgroup, comm, Value::Text(event), Value::Stack(stack)] = &row.cells[..] else {
                continue;
            };
            let task = tasks.entry((cgroup, comm)).or_insert_with(|| {
                let labels = if let Value::Text(path) = cgroup {
                    catalog.labels_of(path)
                } else {
                    Labels::default()
                };
                let comm = (!schema.counting).then(|| (Key::COMM, comm.clone()));
                labels.iter().cloned().chain(comm).collect()
            });
            let mut frames = Vec::with_capacity(stack.frames().len());
            for frame in stack.frames() {
                frames.push(
                    functions
                        .entry(Arc::as_ptr(frame))
                        .or_insert_with(|| frame.whole_function().into())
                        .clone(),
                );
            }
            entries.push(Entry {
                task: task.clone(),
                event: counted
                    .iter()
                    .position(|&known| schema.events[known].name == *event)
                    .unwrap_or(0),
                stack: Stack::new(&frames),
                counts: Counts {
                    samples: row.own.samples,
                    values: counted.iter().map(|&event| row.own.values[event]).collect(),
                },
            });
        }
        let column = |&event: &usize| Column {
            event: table.events[event].clone(),
            generic_name: schema.events[event].generic_name.clone(),
        };
        Window {
            span: self.span,
            columns: counted.iter().map(column).collect(),
            entries,
            starvation: self
                .starvation
                .iter()
                .map(|(cgroup, it)| (catalog.labels_of(cgroup), *it))
                .collect(),
            losses: self.losses.clone(),
            notes: self.notes.clone(),
        }
    }
}

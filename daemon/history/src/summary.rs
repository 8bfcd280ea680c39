//! Windows, summed by the keys of a query.

use std::time::Duration;

use cgperf_profile::{
    Event, Key, Labels, Profile, Query, Remarked, Remarks, RowKey, Snapshot, Stack, Table, Value,
};
use indexmap::{IndexMap, IndexSet};

use crate::{Column, Hasher, Losses, Selector, Span, Starvations, Window};

const MAX_NOTES: usize = 16;
const MAX_CACHED_TASKS: usize = 1 << 16;
/// Shorter holes are not worth a note.
const SHORTEST_GAP: Duration = Duration::from_secs(1);

/// What a reader of the sums should know about them.
#[derive(Default)]
pub struct Coverage {
    /// From the start of the first window to the end of the last.
    pub span: Option<Span>,
    /// The same, without its gaps.
    pub profiled: Duration,
    pub gaps: Vec<Span>,
    pub columns: Vec<Column>,
    pub samples: u64,
    pub losses: Losses,
    pub starvation: Starvations,
    pub notes: IndexSet<String, Hasher>,
}

pub struct Summary<'a> {
    query: &'a Query,
    selector: &'a Selector,
    profile: Profile,
    remarks: Remarks,
    /// The labels that are keys, for each task that is selected.
    tasks: IndexMap<Labels, Option<Labels>, Hasher>,
    coverage: Coverage,
}

impl<'a> Summary<'a> {
    pub const KEYS: [Key; 7] =
        [Key::FUNCTION, Key::DSO, Key::STACK, Key::COMM, Key::CGROUP, Key::EVENT, Key::TIME];

    /// The query's own test of tasks is not asked.
    pub fn new(query: &'a Query, selector: &'a Selector, budget: usize) -> Self {
        Self {
            query,
            selector,
            remarks: Remarks::default(),
            profile: Profile::new(Vec::new(), budget),
            tasks: IndexMap::default(),
            coverage: Coverage::default(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.profile.bytes()
    }

    fn has_any(&self, keys: &[Key]) -> bool {
        keys.iter().any(|key| self.query.keys.contains(key))
    }

    fn column(&mut self, column: &Column) -> usize {
        self.profile.events.iter().position(|known| known.name == column.event.name).unwrap_or_else(
            || {
                self.coverage.columns.push(column.clone());
                self.profile.add_event(column.event.clone())
            },
        )
    }

    fn task(&mut self, task: &Labels) -> Option<Labels> {
        if self.tasks.len() > MAX_CACHED_TASKS {
            self.tasks.clear();
        }
        let narrow = || {
            self.selector.matches(task).then(|| {
                task.iter().filter(|(key, _)| self.query.keys.contains(key)).cloned().collect()
            })
        };
        self.tasks.entry(task.clone()).or_insert_with(narrow).clone()
    }

    pub fn add(&mut self, window: Window) {
        let columns: Vec<_> = window.columns.iter().map(|column| self.column(column)).collect();
        let (has_stacks, no_stack) = (self.query.has_code(), Stack::new(&[]));
        let detail: Labels = self
            .has_any(&[Key::TIME])
            .then_some((Key::TIME, Value::Number(window.span.start.0)))
            .into_iter()
            .collect();
        for entry in &window.entries {
            let Some(task) = self.task(&entry.task) else { continue };
            let stack = if has_stacks { &entry.stack } else { &no_stack }.clone();
            let (samples, values) = (entry.counts.samples, &entry.counts.values[..]);
            let events = window.columns.iter().map(|column| &column.event);
            self.remarks.add(
                &Remarked { task: &entry.task, stack: &entry.stack, samples, values },
                events,
                has_stacks,
            );
            if entry.stack.has_root(Value::OTHER) {
                self.remarks.folded += samples;
            }
            let row = self.profile.row(&RowKey {
                event: columns[entry.event],
                cpu: None,
                stack,
                task,
                detail: detail.clone(),
            });
            self.profile.add_samples(row, entry.counts.samples);
            self.coverage.samples += entry.counts.samples;
            columns
                .iter()
                .zip(&entry.counts.values)
                .for_each(|(&column, &value)| self.profile.add_value(row, column, value));
        }
        // Throttling belongs to a cgroup, and to no function or thread.
        if !has_stacks && !self.has_any(&[Key::COMM, Key::EVENT]) {
            for (task, starvation) in
                window.starvation.iter().filter(|(_, it)| it.throttled_ns > 0 && !it.is_above)
            {
                let Some(task) = self.task(task) else { continue };
                let event = Event { is_time: true, ..Event::counting("quota_throttled") };
                let column = self.column(&Column { event, generic_name: String::new() });
                let row = self.profile.row(&RowKey {
                    event: column,
                    cpu: None,
                    stack: no_stack.clone(),
                    task,
                    detail: detail.clone(),
                });
                self.profile.add_value(row, column, starvation.throttled_ns);
            }
        }
        self.add_starvation(&window);
        self.coverage.add(window);
    }

    fn add_starvation(&mut self, window: &Window) {
        let (mut all, mut selected) = (Starvations::default(), IndexSet::<_, Hasher>::default());
        for (task, starvation) in &window.starvation {
            let cgroup = task.text(Key::CGROUP.as_ref());
            all.add(cgroup, starvation);
            selected.extend(self.task(task).map(|_| cgroup));
        }
        self.coverage.starvation.merge(&all.narrowed(|cgroup| selected.contains(cgroup)));
    }

    pub fn finish(mut self) -> (Table, Coverage) {
        let folded = self.coverage.losses.entry("folded".into()).or_default();
        *folded = folded.saturating_add(self.profile.folded_samples());
        let mut table = self
            .profile
            .query(&Query { selects: None, ..self.query.clone() }, &Snapshot::default());
        // Its rows lack the stacks and threads that no key asks for, so the rest is from the windows.
        let Remarks { folded, details, .. } = table.remarks;
        table.remarks = Remarks {
            folded: (self.remarks.folded + folded).min(self.coverage.samples),
            details,
            ..self.remarks
        };
        (table, self.coverage)
    }
}

impl Coverage {
    fn add(&mut self, window: Window) {
        let span =
            self.span.get_or_insert(Span { start: window.span.start, end: window.span.start });
        let gap = Span { start: span.end, end: window.span.start };
        self.gaps.extend(Some(gap).filter(|gap| gap.length() >= SHORTEST_GAP));
        span.end = span.end.max(window.span.end);
        self.profiled = self.profiled.saturating_add(window.span.length());
        for (name, count) in window.losses {
            let sum = self.losses.entry(name).or_default();
            *sum = sum.saturating_add(count);
        }
        let room = MAX_NOTES.saturating_sub(self.notes.len());
        self.notes.extend(window.notes.into_iter().take(room));
    }
}

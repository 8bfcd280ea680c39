//! What a session has summed since its last window closed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cgperf_history::{Column, Entry, Losses, Place, SLOT, Span, Starvations, UnixMs, Window};
use cgperf_pipeline::Sums;
use cgperf_profile::{Counts, Frame, Key, Labels, Snapshot, Stack, Value};
use cgperf_record::Timestamp;
use hashbrown::HashMap;

use super::timer::WindowTimer;
use crate::discovery::Catalog;

/// With the session's sums of the same moment, it makes a window.
#[derive(Clone)]
pub struct OpenWindow {
    pub span: Span,
    pub(super) timer: WindowTimer,
    /// The sums when it opened.
    pub(super) since: Arc<Snapshot>,
    pub(super) starvation: Starvations,
    pub(super) losses: Losses,
    pub(super) notes: Vec<String>,
    /// Events that never got on the PMU, and so have no column.
    pub(super) not_counted: Vec<String>,
}

/// Stacks with whole functions for frames, each made once.
#[derive(Default)]
struct FunctionStacks {
    frames: HashMap<*const Frame, Arc<Frame>>,
    /// Its keys keep those addresses from being reused.
    stacks: HashMap<Stack, (Stack, Place)>,
}

impl FunctionStacks {
    /// With the place of its leaf. A wait's starts at its site, by which the history's sums then go.
    fn of(&mut self, stack: &Stack, sums: &Sums) -> (Stack, Place) {
        let whole = |frame: &Arc<Frame>| {
            self.frames
                .entry(Arc::as_ptr(frame))
                .or_insert_with(|| frame.whole_function().into())
                .clone()
        };
        let make = || {
            let frames = sums.ranked_frames(stack);
            let leaf =
                frames.first().map(|it| Place { offset: it.offset, source: it.source.clone() });
            (Stack::new(&frames.iter().map(whole).collect::<Vec<_>>()), leaf.unwrap_or_default())
        };
        self.stacks.entry(stack.clone()).or_insert_with(make).clone()
    }
}

fn labels_of(task: &Labels, is_counting: bool, catalog: &Catalog) -> Labels {
    let of_cgroup = match task.get(&Key::CGROUP) {
        Some(Value::Text(path)) => catalog.labels_of(path),
        _ => Labels::default(),
    };
    let keys = [Key::EXE, Key::EXE_BUILD_ID, Key::COMM, Key::PID, Key::WAIT_KIND]
        .into_iter()
        .filter(|_| !is_counting);
    let of_thread = keys.filter_map(|key| Some((key.clone(), task.get(&key)?.clone())));
    of_cgroup.iter().cloned().chain(of_thread).collect()
}

/// A pod's own quota holds back its containers, so its throttling goes to the busiest one's service.
fn with_throttled_service(cgroup: Labels, entries: &[Entry]) -> Labels {
    if cgroup.text("pod").is_empty() || !cgroup.text("container_id").is_empty() {
        return cgroup;
    }
    let pod = std::path::Path::new(cgroup.text(Key::CGROUP.as_ref()));
    let mut weights = BTreeMap::<&str, u64>::new();
    for Entry { task, counts, .. } in entries {
        if std::path::Path::new(task.text(Key::CGROUP.as_ref())).starts_with(pod) {
            let weight = weights.entry(task.text(Key::SERVICE.as_ref())).or_default();
            *weight = weight.saturating_add(counts.weight(Some(0)));
        }
    }
    let Some((busiest, _)) = weights.into_iter().max_by_key(|(_, weight)| *weight) else {
        return cgroup;
    };
    let relabel = |(key, value): &(Key, Value)| {
        (key.clone(), if *key == Key::SERVICE { busiest.into() } else { value.clone() })
    };
    cgroup.iter().map(relabel).collect()
}

impl OpenWindow {
    /// The clocks drift by a little, so this is the nearest slot within the window.
    fn slot_at(&self, start: Timestamp) -> UnixMs {
        let last = self.span.end.minus(Duration::from_millis(1)).max(self.span.start);
        self.timer.wall_time_of(start).plus(SLOT / 2).clamp(self.span.start, last).floor(SLOT)
    }

    pub fn build(&self, sums: &Sums, catalog: &Catalog) -> Window {
        let schema = &sums.schema;
        let is_counted = |&event: &usize| {
            !self.not_counted.iter().any(|name| **name == *schema.events[event].name)
        };
        let counted: Vec<_> = (0..schema.events.len()).filter(is_counted).collect();

        let (mut tasks, mut stacks) = (HashMap::<Labels, Labels>::new(), FunctionStacks::default());
        let mut entries = Vec::new();
        sums.visit_window(&self.since, |row, slots, counts| {
            if counted.is_empty() || counts.iter().all(|&count| count == 0) {
                return;
            }
            let task = tasks.entry(row.task.clone());
            let (stack, leaf) = stacks.of(&row.stack, sums);
            let slots = slots.map(|it| [it.first, it.last].map(|start| self.slot_at(start)));
            let further_slots =
                slots.map_or(0, |[first, last]| last.since(first).as_millis() / SLOT.as_millis());
            entries.push(Entry {
                task: task
                    .or_insert_with(|| labels_of(&row.task, schema.counting, catalog))
                    .clone(),
                event: counted.iter().position(|&known| known == row.event).unwrap_or(0),
                stack,
                leaf,
                slot: slots.map(|[first, _]| first),
                further_slots: further_slots.try_into().unwrap_or(u16::MAX),
                counts: Counts {
                    samples: counts[0],
                    values: counted.iter().map(|&event| counts[1 + event]).collect(),
                },
            });
        });

        let events = schema.columns();
        let column = |&event: &usize| Column {
            event: events[event].clone(),
            generic_name: schema.events[event].generic_name.clone(),
        };
        let mut starvation = Vec::new();
        for (cgroup, own) in self.starvation.iter() {
            let mut labels = catalog.labels_of(cgroup);
            if own.is_own_throttling() {
                labels = with_throttled_service(labels, &entries);
            }
            starvation.push((labels, *own));
        }
        Window {
            span: self.span,
            columns: counted.iter().map(column).collect(),
            entries,
            starvation,
            losses: self.losses.clone(),
            notes: self.notes.clone(),
        }
    }
}

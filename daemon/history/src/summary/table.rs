//! Groups to a table's rows.

use std::sync::Arc;

use cgperf_profile::{Counts, Frame, Key, Remarks, Row, Stack, Table, Value};
use indexmap::IndexSet;

use super::groups::{Group, Groups, Known};
use super::naming::{Namer, Symbolizer};
use super::request::Depth;
use super::tasks::has_other;
use crate::ids::{FrameId, Id};
use crate::sums::is_zero;
use crate::{Column, Hasher};

/// Years of a large host's time, and little enough that a table's sum cannot overflow.
const MAX_SAMPLES: u64 = 1 << 42;

/// A group's code, as far as it is known.
struct Shown {
    leaf: Option<Frame>,
    /// The frames at its leaf, if that has an offset or a line.
    place: Option<Vec<Frame>>,
    stack: Option<Stack>,
}

struct Rows<'a> {
    groups: &'a Groups<'a>,
    namer: Namer<'a>,
    remarks: Remarks,
    other: Arc<Frame>,
}

impl Rows<'_> {
    fn stack(&mut self, group: &Group, place: Option<&[Frame]>) -> Stack {
        let mut frames: Vec<_> = place.into_iter().flatten().cloned().map(Arc::new).collect();
        let stored =
            self.groups.code.code().frames_of(group.stack).skip(usize::from(place.is_some()));
        if group.known == Known::Callers {
            frames.push(self.other.clone());
        }
        frames.extend(stored.map(|frame| self.namer.shared_function(group.owner, frame)));
        if group.known == Known::Leaf && group.frame != FrameId::default() {
            frames.push(self.namer.shared_function(group.owner, group.frame));
        }
        if !matches!(group.known, Known::All | Known::Callers) {
            frames.push(self.other.clone());
        }
        frames.iter().for_each(|frame| self.remarks.add_hint(frame));
        Stack::new(&frames)
    }

    fn show(&mut self, group: &Group) -> Shown {
        let place = self.namer.place(group);
        if self.groups.needs.depth == Depth::Stacks {
            let stack = self.stack(group, place.as_deref());
            let is_needed =
                self.groups.request.query.keys.iter().filter(|key| key.is_of_code()).count() > 1;
            let leaf = stack.frames().first().filter(|_| is_needed).map(|it| Frame::clone(it));
            return Shown { leaf, place, stack: Some(stack) };
        }
        let leaf = match &place {
            Some(frames) => frames.first().cloned(),
            None if matches!(group.known, Known::Nothing | Known::NoKeys) => {
                Some(Frame::clone(&self.other))
            }
            None if group.frame == FrameId::default() => None,
            None => Some(self.namer.function(group.owner, group.frame)),
        };
        leaf.iter().for_each(|frame| self.remarks.add_hint(frame));
        Shown { leaf, place, stack: None }
    }

    fn cell(&self, key: &Key, group: &Group, shown: &Shown, columns: &[Column]) -> Value {
        if *key == Key::STACK {
            return shown.stack.clone().map_or(Value::Absent, Value::Stack);
        }
        if *key == Key::LEAF {
            let frames = shown.place.as_deref().unwrap_or(shown.leaf.as_slice());
            return Value::Stack(Stack::new(
                &frames.iter().cloned().map(Arc::new).collect::<Vec<_>>(),
            ));
        }
        match &shown.leaf {
            _ if group.known == Known::NoKeys => Value::OTHER.into(),
            _ if *key == Key::TIME => Value::Number(group.time.0),
            _ if *key == Key::EVENT => columns
                .get(group.event as usize)
                .map_or(Value::Absent, |it| Value::Text(it.event.name.clone())),
            _ if !key.is_of_code() => {
                self.groups.cells[group.cells.index()].get(key).cloned().unwrap_or(Value::Absent)
            }
            None => Value::Absent,
            Some(leaf) if *leaf == *self.other => Value::OTHER.into(),
            Some(leaf) if [Key::LINE, Key::INSTRUCTION].contains(key) && shown.place.is_none() => {
                match *leaf.name == *leaf.dso.path {
                    true => Value::Text(leaf.name.clone()),
                    false => format!("{} ({})", leaf.name, Value::OTHER).as_str().into(),
                }
            }
            Some(leaf) => leaf.value_of(key),
        }
    }

    fn row(&mut self, keys: &[Key], group: &Group, sums: &[u64], columns: &[Column]) -> Row {
        let lanes = self.groups.lanes();
        let counts = |lane: usize| {
            let count = |place: usize| sums.get(place * lanes + lane).copied().unwrap_or(0);
            Counts {
                samples: count(0).min(MAX_SAMPLES),
                values: (1..=columns.len()).map(count).collect(),
            }
        };
        let own = counts(0);
        // A caller that has become `[other]` may share its samples with any of the others.
        let total = (lanes > 1).then(|| counts(usize::from(group.known == Known::All)));
        if group.known != Known::All || has_other(&self.groups.cells[group.cells.index()]) {
            self.remarks.folded = self.remarks.folded.saturating_add(own.samples);
        }
        let shown = self.show(group);
        Row {
            cells: keys.iter().map(|key| self.cell(key, group, &shown, columns)).collect(),
            own,
            total,
        }
    }
}

impl Groups<'_> {
    fn keys(&self) -> Vec<Key> {
        let met = self.cells.iter().flat_map(|cells| cells.iter().map(|(key, _)| key));
        let keys =
            self.request.query.keys.iter().chain(met.take_while(|_| self.request.is_by_all_labels));
        keys.collect::<IndexSet<_, Hasher>>().into_iter().cloned().collect()
    }

    fn rows(&self, columns: &[Column], symbolizer: &dyn Symbolizer) -> Table {
        let mut rows = Rows {
            groups: self,
            namer: Namer::new(self, symbolizer),
            remarks: Remarks::default(),
            other: Frame::placeholder(Value::OTHER).into(),
        };
        let mut table = Table {
            keys: self.keys(),
            events: columns.iter().map(|column| column.event.clone()).collect(),
            rows: Vec::with_capacity(self.sums.len()),
            ..Table::default()
        };
        for (group, sums) in self.request.query.while_wanted(self.sums.iter()) {
            if !is_zero(sums) {
                table.rows.push(rows.row(&table.keys, &group, sums, columns));
            }
        }
        rows.namer.add_details(&mut rows.remarks);
        Table { remarks: rows.remarks, ..table }
    }

    pub fn into_table(mut self, columns: &[Column], symbolizer: &dyn Symbolizer) -> Table {
        if let Some(most) = self
            .request
            .drawn_frames
            .filter(|&most| self.code.code().stacks().max(self.sums.len()) > most)
        {
            self.cut_for_drawing(most);
        }
        let mut table = self.rows(columns, symbolizer);
        drop(self);
        // Groups that differ in their service or build can read the same.
        table.regroup(table.keys.clone(), Some);
        table.sort(None);
        table
    }
}

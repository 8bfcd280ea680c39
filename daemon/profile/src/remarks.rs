//! What a reader should know about just the samples that a table was made of.

use std::collections::{BTreeMap, BTreeSet};

use cgperf_record::{Detail, Hint};

use crate::{Event, Frame, Key, Labels, Stack, Table, Text};

const MAX_HINTS: usize = 16;
/// With this many samples, a share is right to within ten points nineteen times in twenty.
const ENOUGH_SAMPLES: f64 = 100.0;
const USUAL_CENSUS_PERIOD_NS: f64 = 1e8;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Remarks {
    pub truncated: u64,
    pub folded: u64,
    /// Samples that were left out of a selection, since they had lost the label that it asks about.
    pub unselectable: u64,
    /// Samples that a question about stacks left out.
    pub left_out: u64,
    /// Those for which it might have answered otherwise, had they all their callers.
    pub unsure: u64,
    /// For each event, what the table shows as `[unattributed]`: counts without a sample where it
    /// has a key of the code, and else counts without a thread.
    pub unattributed: BTreeMap<Text, u64>,
    /// Each with its file's path, where its sentence has one.
    pub hints: BTreeSet<(Hint, Text)>,
    /// How finely each file was named, by its name without the directory.
    pub details: BTreeSet<(Text, Detail)>,
    /// Its sums are counts, or every occurrence was sampled.
    pub is_exact: bool,
}

/// Some samples, or counts without any, that agree on their task and stack.
pub struct Remarked<'a> {
    pub task: &'a Labels,
    pub stack: &'a Stack,
    pub samples: u64,
    pub values: &'a [u64],
}

impl Remarks {
    /// Whether [`Self::add`] could find anything to say of a stack.
    pub fn are_called_for(stack: &Stack) -> bool {
        stack.has_hints()
            || [Frame::TRUNCATED, Frame::UNATTRIBUTED].iter().any(|it| stack.has_root(it))
    }

    /// `has_code` says whether the table has a key of the code.
    pub fn add<'e>(
        &mut self,
        row: &Remarked<'_>,
        events: impl Iterator<Item = &'e Event>,
        has_code: bool,
    ) {
        if row.stack.has_root(Frame::TRUNCATED) {
            self.truncated += row.samples;
        } else if row.stack.has_root(Frame::UNATTRIBUTED)
            && (has_code || row.task.text(Key::COMM.as_ref()) == Frame::UNATTRIBUTED)
        {
            for (event, value) in events.zip(row.values) {
                let sum = self.unattributed.entry(event.name.clone()).or_default();
                *sum = sum.wrapping_add(*value);
            }
        }
        for frame in row.stack.frames().iter().take_while(|_| row.stack.has_hints()) {
            self.add_hint(frame);
        }
    }

    pub fn add_hint(&mut self, frame: &Frame) {
        let Some(hint) = frame.hint.filter(|_| self.hints.len() < MAX_HINTS) else { return };
        self.hints.insert((
            hint,
            if hint.names_file() { frame.dso.path.clone() } else { Text::default() },
        ));
    }

    pub fn merge(&mut self, other: Self) {
        self.truncated += other.truncated;
        self.folded += other.folded;
        self.left_out += other.left_out;
        self.unsure += other.unsure;
        self.unselectable += other.unselectable;
        for (event, value) in other.unattributed {
            let sum = self.unattributed.entry(event).or_default();
            *sum = sum.wrapping_add(value);
        }
        self.hints.extend(other.hints);
        self.details.extend(other.details);
    }

    pub fn sentences(&self) -> impl Iterator<Item = String> {
        self.hints.iter().map(|(hint, file)| hint.sentence(file))
    }
}

/// The files that some of the tables have at this detail, and some at another.
pub fn files_that_differ<'a>(
    tables: impl IntoIterator<Item = &'a Table>,
    detail: Detail,
) -> Vec<String> {
    let (mut having, mut lacking) = (BTreeSet::new(), BTreeSet::new());
    for (file, found) in tables.into_iter().flat_map(|table| &table.remarks.details) {
        if *found == detail { &mut having } else { &mut lacking }.insert(file);
    }
    having.intersection(&lacking).map(ToString::to_string).collect()
}

impl Table {
    /// A warning, if its shares of `weight` rest on too few samples.
    pub fn too_few_samples(&self, weight: Option<usize>) -> Option<String> {
        let event = weight.or(Some(0));
        let (mut samples, mut sum, mut sum_of_squares) = (0, 0.0, 0.0);
        for row in self.rows.iter().filter(|row| row.own.samples > 0 && row.own.weight(weight) > 0)
        {
            let value = row.own.weight(weight) as f64;
            samples += row.own.samples;
            sum += value;
            sum_of_squares += value * value / row.own.samples as f64;
        }
        // A few heavy samples among many light ones tell no more than the heavy ones alone.
        let mut effective = sum * sum / sum_of_squares;
        // A long wait has one sample, and is seen by every census for as long as it lasts.
        if self.events.first().is_some_and(Event::is_waiting) {
            effective = effective.max(sum / USUAL_CENSUS_PERIOD_NS);
        }
        let is_each_sampled = self.rows.iter().all(|row| row.own.weight(event) == row.own.samples);
        if self.remarks.is_exact || is_each_sampled || samples == 0 || effective >= ENOUGH_SAMPLES {
            return None;
        }
        let points = 98.0 / effective.sqrt();
        Some(format!(
            "Too few samples to trust: with {samples}, a share may be off by {points:.0} points. \
             Take a longer time, or a higher rate."
        ))
    }
}

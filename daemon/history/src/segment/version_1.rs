//! Reads the records of format 1, which has no slots, pids or offsets.

use std::collections::BTreeMap;

use cgperf_profile::{Detail, FrameKind, Hint, Key, Labels};
use hashbrown::HashMap;
use prost::Message;

use super::{Dictionary, StoredWindow};
use crate::code::{Code, File, Function};
use crate::heading::{Heading, MAX_COLUMNS, StoredStarvation, column_of};
use crate::ids::{FileId, Id, TaskId, TextId};
use crate::packed::{Packed, running_sums};
use crate::rows::{MAX_COUNTS, Row, Rows};
use crate::{Span, UnixMs};

#[derive(Clone, Message)]
pub struct Record {
    #[prost(uint64, tag = "1")]
    start_ms: u64,
    #[prost(uint64, tag = "2")]
    length_ms: u64,
    #[prost(message, repeated, tag = "3")]
    columns: Vec<StoredColumn>,
    #[prost(string, repeated, tag = "4")]
    new_texts: Vec<String>,
    /// Five each: the texts of its name, file and build id, its offset, and 1 for the kernel.
    #[prost(uint64, repeated, tag = "5")]
    new_frames: Vec<u64>,
    /// Two each: how many stacks ago its caller's was, and its innermost frame. Stack 0 is empty.
    #[prost(uint64, repeated, tag = "6")]
    new_stacks: Vec<u64>,
    #[prost(message, repeated, tag = "7")]
    new_tasks: Vec<StoredTask>,
    /// The next four have a number for each entry.
    #[prost(uint64, repeated, tag = "8")]
    tasks: Vec<u64>,
    /// As differences from the entry before.
    #[prost(bytes = "vec", tag = "9")]
    stacks: Packed,
    #[prost(uint64, repeated, tag = "10")]
    events: Vec<u64>,
    #[prost(uint64, repeated, tag = "11")]
    samples: Vec<u64>,
    /// Two each: a task, and nanoseconds.
    #[prost(uint64, repeated, tag = "12")]
    throttled: Vec<u64>,
    #[prost(btree_map = "string, uint64", tag = "13")]
    losses: BTreeMap<String, u64>,
    #[prost(string, repeated, tag = "14")]
    notes: Vec<String>,
    /// Three for each new frame: 1 if it was inlined, its file's `Detail`, and its `Hint` or 0.
    /// Records of the first release have none.
    #[prost(uint64, repeated, tag = "15")]
    new_frame_facts: Vec<u64>,
    /// One for each of `throttled`, except in records of the first release.
    #[prost(message, repeated, tag = "16")]
    starvation: Vec<StoredStarvation>,
}

#[derive(Clone, Message)]
struct StoredColumn {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    generic_name: String,
    #[prost(bool, tag = "3")]
    is_time: bool,
    #[prost(uint64, tag = "4")]
    period: u64,
    /// For each entry, its value less its samples times the period, with wraparound.
    #[prost(sint64, repeated, tag = "5")]
    excesses: Vec<i64>,
}

#[derive(Clone, Message)]
struct StoredTask {
    /// Two each: the texts of a label's name and value.
    #[prost(uint64, repeated, tag = "1")]
    labels: Vec<u64>,
}

#[derive(Default)]
pub struct Decoder {
    files: HashMap<File, FileId>,
    tasks: Vec<TaskId>,
}

/// Its texts and frames count from 0, where a dictionary has its default item.
fn text_in(code: &Code, number: u64) -> Option<TextId> {
    Id::checked(number.checked_add(1)?, code.texts())
}

impl Decoder {
    fn learn(&mut self, record: &Record, dictionary: &mut Dictionary) -> Option<()> {
        let Dictionary { code, tasks } = dictionary;
        for text in &record.new_texts {
            code.push_text(text);
        }
        let mut facts = record.new_frame_facts.as_chunks().0.iter();
        for &[name, path, build_id, offset, kernel] in record.new_frames.as_chunks().0 {
            let [inlined, detail, hint] = facts.next().copied().unwrap_or_default();
            let file = File {
                path: text_in(code, path)?,
                build_id: text_in(code, build_id)?,
                layout: None,
                detail: Detail::from_number(detail),
            };
            let kind = FrameKind::of(code.text(file.path), kernel == 1);
            let file = *self.files.entry(file).or_insert_with(|| {
                code.files.push(file);
                Id::at(code.files.len() - 1)
            });
            code.frames.push(Function {
                name: text_in(code, name)?,
                file,
                offset,
                kind,
                inlined: inlined == 1,
                hint: Hint::from_number(hint),
                ..Function::default()
            });
        }
        for &[distance, frame] in record.new_stacks.as_chunks().0 {
            code.push_stored_call(distance, frame.checked_add(1)?)?;
        }
        for task in &record.new_tasks {
            let text = |number| Some(code.text(text_in(code, number)?));
            let label =
                |&[key, value]: &[u64; 2]| Some((Key::new(text(key)?), text(value)?.into()));
            let labels: Labels =
                task.labels.as_chunks().0.iter().map(label).collect::<Option<_>>()?;
            self.tasks.push(tasks.add(&labels));
        }
        Some(())
    }

    fn task(&self, number: u64) -> Option<TaskId> {
        self.tasks.get(usize::try_from(number).ok()?).copied()
    }

    fn rows(&self, record: &Record, code: &Code) -> Option<Rows<crate::ids::StackId>> {
        (record.samples.len() * (1 + record.columns.len()) <= MAX_COUNTS).then_some(())?;
        let (mut rows, mut counts) = (Rows::default(), Vec::new());
        let stacks = running_sums(&record.stacks);
        for (index, (&samples, stack)) in record.samples.iter().zip(stacks).enumerate() {
            counts.clear();
            counts.push(samples);
            for StoredColumn { period, excesses, .. } in &record.columns {
                counts
                    .push(samples.wrapping_mul(*period).wrapping_add_signed(*excesses.get(index)?));
            }
            let event = record.events.get(index).filter(|&&it| it < record.columns.len() as u64)?;
            let row = Row {
                task: self.task(*record.tasks.get(index)?)?,
                event: *event as u16,
                code: Id::checked(stack, code.stacks())?,
                ..Row::default()
            };
            rows.push(row, &counts);
        }
        Some(rows)
    }

    /// `None` if the record contradicts itself. A window that is not wanted gets no rows.
    pub fn decode(
        &mut self,
        record: Record,
        dictionary: &mut Dictionary,
        is_wanted: impl Fn(Span) -> bool,
    ) -> Option<StoredWindow> {
        self.learn(&record, dictionary).filter(|()| record.columns.len() <= MAX_COLUMNS)?;
        let span = Span {
            start: UnixMs(record.start_ms),
            end: UnixMs(record.start_ms.checked_add(record.length_ms)?),
        };
        let rows =
            if is_wanted(span) { self.rows(&record, &dictionary.code)? } else { Rows::default() };

        let column = |it: StoredColumn| column_of(&it.name, it.generic_name, it.is_time);
        let mut heading = Heading {
            spans: vec![span],
            columns: record.columns.into_iter().map(column).collect(),
            losses: record.losses,
            notes: record.notes,
            ..Heading::default()
        };
        let mut more = record.starvation.into_iter();
        for &[task, time] in record.throttled.as_chunks().0 {
            let series = dictionary.tasks.task(self.task(task)?).series;
            heading.add_starvation(series, &more.next().unwrap_or_default().with_time(time));
        }
        Some(StoredWindow { span, heading, rows, has_slots: false })
    }
}

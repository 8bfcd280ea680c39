//! A window as a protobuf message. It refers to a dictionary that its segment's records build up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cgperf_profile::{Counts, Detail, Dso, Event, Frame, Hint, Key, Labels, Stack, Text, Value};
use indexmap::{IndexMap, IndexSet};
use prost::Message;

use crate::{Column, Entry, Hasher, Pressure, Quota, Span, Starvation, UnixMs, Window};

/// Far more than any unwinder gives.
const MAX_DEPTH: usize = 1 << 14;
const MAX_COLUMNS: usize = 1024;
/// Some weeks of a large host's time, and little enough that sums cannot overflow.
const MAX_SAMPLES: u64 = 1 << 36;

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
    #[prost(sint64, repeated, tag = "9")]
    stacks: Vec<i64>,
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

#[derive(Clone, Copy, Message)]
struct StoredStarvation {
    /// 0 for no quota.
    #[prost(uint64, optional, tag = "1")]
    runtime_us: Option<u64>,
    #[prost(uint64, tag = "2")]
    period_us: u64,
    #[prost(uint64, tag = "3")]
    throttled_periods: u64,
    #[prost(uint64, optional, tag = "4")]
    pressure_some_us: Option<u64>,
    #[prost(uint64, tag = "5")]
    pressure_full_us: u64,
    #[prost(bool, tag = "6")]
    is_above: bool,
}

impl StoredStarvation {
    fn of(starvation: &Starvation) -> Self {
        let (runtime_us, period_us) = match starvation.quota {
            Quota::Unknown => (None, 0),
            Quota::Unlimited => (Some(0), 0),
            Quota::Limited { runtime, period } => {
                (Some(runtime.as_micros() as u64), period.as_micros() as u64)
            }
        };
        Self {
            runtime_us,
            period_us,
            throttled_periods: starvation.throttled_periods,
            pressure_some_us: starvation.pressure.map(|it| it.some_ns / 1000),
            pressure_full_us: starvation.pressure.map_or(0, |it| it.full_ns / 1000),
            is_above: starvation.is_above,
        }
    }

    fn with_time(self, throttled_ns: u64) -> Starvation {
        let quota = match self.runtime_us {
            None => Quota::Unknown,
            Some(0) => Quota::Unlimited,
            Some(runtime) => Quota::Limited {
                runtime: Duration::from_micros(runtime),
                period: Duration::from_micros(self.period_us),
            },
        };
        let pressure = self.pressure_some_us.map(|some| Pressure {
            some_ns: some.saturating_mul(1000),
            full_ns: self.pressure_full_us.saturating_mul(1000),
        });
        Starvation {
            quota,
            throttled_ns,
            throttled_periods: self.throttled_periods,
            pressure,
            is_above: self.is_above,
        }
    }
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
pub struct Encoder {
    texts: IndexSet<Text, Hasher>,
    frames: IndexSet<Arc<Frame>, Hasher>,
    /// The caller's stack and the innermost frame. An index here is one less than a stack's number.
    stacks: IndexSet<(u64, u64), Hasher>,
    tasks: IndexSet<Labels, Hasher>,
}

impl Encoder {
    pub fn items(&self) -> usize {
        self.frames.len() + self.stacks.len() + self.tasks.len()
    }

    fn text(&mut self, text: &str, record: &mut Record) -> u64 {
        self.texts.get_index_of(text).unwrap_or_else(|| {
            record.new_texts.push(text.to_owned());
            self.texts.insert_full(text.into()).0
        }) as u64
    }

    fn frame(&mut self, frame: &Arc<Frame>, record: &mut Record) -> u64 {
        self.frames.get_index_of(frame).unwrap_or_else(|| {
            let texts =
                [&*frame.name, &frame.dso.path, frame.dso.build_id.as_deref().unwrap_or_default()]
                    .map(|text| self.text(text, record));
            record
                .new_frames
                .extend(texts.into_iter().chain([frame.offset, frame.is_kernel().into()]));
            record.new_frame_facts.extend([
                frame.inlined.into(),
                frame.dso.detail as u64,
                frame.hint.map_or(0, |hint| hint as u64),
            ]);
            self.frames.insert_full(frame.clone()).0
        }) as u64
    }

    fn stack(&mut self, stack: &Stack, record: &mut Record) -> u64 {
        stack.frames().iter().take(MAX_DEPTH).rev().fold(0, |caller, frame| {
            let frame = self.frame(frame, record);
            let (index, is_new) = self.stacks.insert_full((caller, frame));
            let number = index as u64 + 1;
            if is_new {
                record.new_stacks.extend([number - caller, frame]);
            }
            number
        })
    }

    fn task(&mut self, task: &Labels, record: &mut Record) -> u64 {
        self.tasks.get_index_of(task).unwrap_or_else(|| {
            let texts = task.iter().flat_map(|(key, value)| [key.to_string(), value.to_string()]);
            let labels = texts.map(|text| self.text(&text, record)).collect();
            record.new_tasks.push(StoredTask { labels });
            self.tasks.insert_full(task.clone()).0
        }) as u64
    }

    pub fn encode(&mut self, window: &Window) -> Record {
        let mut record = Record {
            start_ms: window.span.start.0,
            length_ms: window.span.length().as_millis() as u64,
            losses: window.losses.clone(),
            notes: window.notes.clone(),
            ..Record::default()
        };
        let mut numbered: Vec<_> = window
            .entries
            .iter()
            .map(|entry| {
                (self.task(&entry.task, &mut record), self.stack(&entry.stack, &mut record), entry)
            })
            .collect();
        numbered.sort_by_key(|&(task, stack, _)| (task, stack));
        let mut previous = 0;
        for &(task, stack, entry) in &numbered {
            record.tasks.push(task);
            record.stacks.push(stack as i64 - std::mem::replace(&mut previous, stack as i64));
            record.events.push(entry.event as u64);
            record.samples.push(entry.counts.samples);
        }
        for (index, Column { event, generic_name }) in window.columns.iter().enumerate() {
            let counts = || {
                numbered
                    .iter()
                    .map(|(.., entry)| (entry.counts.weight(Some(index)), entry.counts.samples))
            };
            let period =
                counts().find_map(|(value, samples)| value.checked_div(samples)).unwrap_or(0);
            record.columns.push(StoredColumn {
                name: event.name.to_string(),
                generic_name: generic_name.clone(),
                is_time: event.is_time,
                excesses: counts()
                    .map(|(value, samples)| value.wrapping_sub(samples.wrapping_mul(period)) as i64)
                    .collect(),
                period,
            });
        }
        for (task, starvation) in &window.starvation {
            let task = self.task(task, &mut record);
            record.throttled.extend([task, starvation.throttled_ns]);
            record.starvation.push(StoredStarvation::of(starvation));
        }
        record
    }
}

#[derive(Default)]
pub struct Decoder {
    texts: Vec<Text>,
    frames: Vec<Arc<Frame>>,
    stacks: Vec<(u64, Arc<Frame>)>,
    tasks: Vec<Labels>,
    built: IndexMap<u64, Stack, Hasher>,
}

fn item<T: Clone>(items: &[T], index: u64) -> Option<T> {
    items.get(index as usize).cloned()
}

impl Decoder {
    fn learn(&mut self, record: &Record) -> Option<()> {
        self.texts.extend(record.new_texts.iter().map(|text| text.as_str().into()));
        let mut facts = record.new_frame_facts.as_chunks().0.iter();
        for &[name, path, build_id, offset, kernel] in record.new_frames.as_chunks().0 {
            let [inlined, detail, hint] = facts.next().copied().unwrap_or_default();
            let dso = Dso {
                path: item(&self.texts, path)?,
                build_id: Some(item(&self.texts, build_id)?).filter(|id| !id.is_empty()),
                layout: None,
                detail: Detail::from_number(detail),
            };
            let kind = cgperf_profile::FrameKind::of(&dso, kernel == 1);
            let frame = Frame::new(dso, offset, Some(item(&self.texts, name)?), kind);
            self.frames.push(Arc::new(
                frame.with_source(None, inlined == 1).with_hint(Hint::from_number(hint)),
            ));
        }
        for &[distance, frame] in record.new_stacks.as_chunks().0 {
            let caller = (self.stacks.len() as u64).checked_sub(distance.checked_sub(1)?)?;
            self.stacks.push((caller, item(&self.frames, frame)?));
        }
        for task in &record.new_tasks {
            let label = |&[key, value]: &[u64; 2]| {
                Some((Key::new(&*item(&self.texts, key)?), Value::Text(item(&self.texts, value)?)))
            };
            self.tasks.push(task.labels.as_chunks().0.iter().map(label).collect::<Option<_>>()?);
        }
        Some(())
    }

    fn stack(&mut self, number: u64) -> Option<Stack> {
        if let Some(stack) = self.built.get(&number) {
            return Some(stack.clone());
        }
        let (mut frames, mut at) = (Vec::new(), number);
        while at > 0 && frames.len() < MAX_DEPTH {
            let (caller, frame) = item(&self.stacks, at - 1)?;
            frames.push(frame);
            at = caller;
        }
        Some(self.built.entry(number).or_insert(Stack::new(&frames)).clone())
    }

    /// `None` if the record contradicts itself. A window that ends by `skip_until` gets no entries.
    pub fn decode(&mut self, record: Record, skip_until: UnixMs) -> Option<Window> {
        self.learn(&record).filter(|()| record.columns.len() <= MAX_COLUMNS)?;
        let span = Span {
            start: UnixMs(record.start_ms),
            end: UnixMs(record.start_ms.checked_add(record.length_ms)?),
        };
        let (mut entries, mut stack) = (Vec::new(), 0_u64);
        for (index, &samples) in
            record.samples.iter().enumerate().take_while(|_| span.end > skip_until)
        {
            stack = stack
                .checked_add_signed(*record.stacks.get(index)?)
                .filter(|_| samples < MAX_SAMPLES)?;
            let value = |column: &StoredColumn| {
                Some(
                    samples
                        .wrapping_mul(column.period)
                        .wrapping_add_signed(*column.excesses.get(index)?),
                )
            };
            entries.push(Entry {
                task: item(&self.tasks, *record.tasks.get(index)?)?,
                event: Some(*record.events.get(index)? as usize)
                    .filter(|&event| event < record.columns.len())?,
                stack: self.stack(stack)?,
                counts: Counts {
                    samples,
                    values: record.columns.iter().map(value).collect::<Option<_>>()?,
                },
            });
        }
        let mut more = record.starvation.iter().copied();
        let starvation = record.throttled.as_chunks().0.iter().map(|&[task, time]| {
            Some((item(&self.tasks, task)?, more.next().unwrap_or_default().with_time(time)))
        });
        let column = |stored: StoredColumn| Column {
            event: Event { is_time: stored.is_time, ..Event::counting(&stored.name) },
            generic_name: stored.generic_name,
        };
        Some(Window {
            starvation: starvation.collect::<Option<_>>()?,
            columns: record.columns.into_iter().map(column).collect(),
            losses: record.losses,
            notes: record.notes,
            span,
            entries,
        })
    }
}

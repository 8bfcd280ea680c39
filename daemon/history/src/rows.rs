//! Tables of rows, stored column by column.

use prost::Message;

use crate::ids::{Id, SourceId, TaskId};
use crate::packed::{
    Packed, difference, differences, padded, plus, running_sums, unless_zero, unpack,
};
use crate::{SLOT, Span, UnixMs};

/// Far more than fit in a session's memory.
pub const MAX_ROWS: usize = 1 << 21;
pub const MAX_COUNTS: usize = 1 << 23;

/// What some samples have in common. A table leaves the fields that it lacks at their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Row<C> {
    pub task: TaskId,
    /// The column of the event that took the samples.
    pub event: u16,
    /// A stack, a frame or a mark.
    pub code: C,
    /// The leaf's, in its file. 0 where it is not known.
    pub offset: u64,
    pub source: SourceId,
    /// As in [`crate::Entry`].
    pub further_slots: u16,
    pub time: UnixMs,
}

impl<C> Row<C> {
    /// For one of a window with slots.
    pub fn span(&self) -> Span {
        Span { start: self.time, end: self.time.plus(SLOT * (1 + u32::from(self.further_slots))) }
    }

    /// The same task and event, and nothing else.
    pub fn with_only<D: Default>(&self, code: D) -> Row<D> {
        Row { task: self.task, event: self.event, code, ..Row::default() }
    }
}

#[derive(Default)]
pub struct Rows<C> {
    rows: Vec<Row<C>>,
    width: usize,
    counts: Vec<u64>,
}

impl<C: Copy> Rows<C> {
    /// All counts must be equally wide.
    pub fn push(&mut self, row: Row<C>, counts: &[u64]) {
        self.width = counts.len();
        self.rows.push(row);
        self.counts.extend_from_slice(counts);
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.rows[..]) + size_of_val(&self.counts[..])
    }

    pub fn get(&self, index: usize) -> (Row<C>, &[u64]) {
        (self.rows[index], &self.counts[index * self.width..][..self.width])
    }

    pub fn iter(&self) -> impl Iterator<Item = (Row<C>, &[u64])> + Clone {
        self.rows.iter().copied().zip(self.counts.chunks(self.width.max(1)))
    }

    /// The parts within `read` of rows that last, whose samples go with their first slots. `None` if
    /// no row would change.
    pub fn cut_to(&self, read: Span) -> Option<Self>
    where
        C: Default,
    {
        let is_cut = |row: &Row<C>| row.further_slots > 0 && !row.span().is_within(read);
        self.rows.iter().any(is_cut).then_some(())?;
        let (mut cut, mut parts) = (Self::default(), Vec::new());
        for (row, counts) in self.iter().filter(|(row, _)| row.span().overlaps(read)) {
            let (whole, part) = (row.span(), row.span().overlap(read));
            let until = |value: u64, time: UnixMs| {
                let elapsed = time.since(whole.start).as_millis();
                (u128::from(value) * elapsed / whole.length().as_millis()) as u64
            };
            parts.clear();
            parts.push(if part.start == whole.start { counts[0] } else { 0 });
            parts.extend(counts[1..].iter().map(|&it| until(it, part.end) - until(it, part.start)));
            let slots = part.length().as_millis().div_ceil(SLOT.as_millis());
            cut.push(Row { time: part.start, further_slots: (slots - 1) as u16, ..row }, &parts);
        }
        Some(cut)
    }
}

/// Sorted rows. Each list has a number for each row, or none if all would be 0.
#[derive(Clone, Message)]
pub struct StoredRows {
    #[prost(uint64, tag = "1")]
    count: u64,
    /// These four are differences from the row before.
    #[prost(bytes = "vec", tag = "2")]
    tasks: Packed,
    #[prost(bytes = "vec", tag = "3")]
    events: Packed,
    #[prost(bytes = "vec", tag = "4")]
    codes: Packed,
    #[prost(bytes = "vec", tag = "5")]
    offsets: Packed,
    #[prost(bytes = "vec", tag = "6")]
    sources: Packed,
    #[prost(uint64, tag = "7")]
    first_ms: u64,
    #[prost(uint64, tag = "8")]
    time_unit_ms: u64,
    /// In those units, since the row before if only the time differs, and else since `first_ms`.
    #[prost(bytes = "vec", tag = "9")]
    times: Packed,
    #[prost(bytes = "vec", tag = "10")]
    samples: Packed,
    #[prost(message, repeated, tag = "11")]
    values: Vec<StoredValues>,
    #[prost(bytes = "vec", tag = "12")]
    further_slots: Packed,
}

#[derive(Clone, Message)]
struct StoredValues {
    #[prost(uint64, tag = "1")]
    period: u64,
    /// Each row's value less its samples times the period, with wraparound.
    #[prost(bytes = "vec", tag = "2")]
    excesses: Packed,
}

/// How many items the tables have that rows refer to.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub tasks: usize,
    pub columns: usize,
    pub codes: usize,
    pub sources: usize,
}

fn differ_only_in_time<C: Id>(a: &Row<C>, b: &Row<C>) -> bool {
    Row { time: b.time, ..*a } == *b
}

fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

impl StoredRows {
    pub fn of<'a, C: Id>(rows: impl Iterator<Item = (Row<C>, &'a [u64])>) -> Self {
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable_by_key(|(row, _)| *row);
        let keys = || rows.iter().map(|(row, _)| row);

        let first_ms = keys().map(|row| row.time.0).min().unwrap_or(0);
        let time_unit_ms = keys().fold(0, |unit, row| common_divisor(row.time.0 - first_ms, unit));
        let times = keys().enumerate().map(|(index, row)| {
            let before = rows[..index].last().filter(|(it, _)| differ_only_in_time(it, row));
            (row.time.0 - before.map_or(first_ms, |(it, _)| it.time.0)) / time_unit_ms.max(1)
        });

        let values = |place: usize| {
            let pairs = || rows.iter().map(|(_, it)| (it.get(place).copied().unwrap_or(0), it[0]));
            // From the middle, since the first samples of a session often have other periods.
            let period = pairs()
                .skip(rows.len() / 2)
                .find_map(|(value, samples)| value.checked_div(samples))
                .unwrap_or(0);
            let excess =
                |(value, samples): (u64, u64)| difference(value, samples.wrapping_mul(period));
            StoredValues { period, excesses: unless_zero(pairs().map(excess)) }
        };
        let width = rows.iter().map(|(_, counts)| counts.len()).max().unwrap_or(0);
        Self {
            count: rows.len() as u64,
            tasks: differences(keys().map(|row| row.task.number())),
            events: differences(keys().map(|row| row.event.into())),
            codes: differences(keys().map(|row| row.code.number())),
            offsets: differences(keys().map(|row| row.offset)),
            sources: unless_zero(keys().map(|row| row.source.number())),
            further_slots: unless_zero(keys().map(|row| row.further_slots.into())),
            first_ms,
            time_unit_ms,
            times: unless_zero(times),
            samples: unless_zero(rows.iter().map(|(_, counts)| counts[0])),
            values: (1..width).map(values).collect(),
        }
    }

    /// `None` if they contradict themselves or the bounds.
    pub fn to_rows<C: Id>(&self, bounds: Bounds) -> Option<Rows<C>> {
        let (count, width) = (usize::try_from(self.count).ok()?, 1 + self.values.len());
        if count > MAX_ROWS || count * width > MAX_COUNTS || self.values.len() > bounds.columns {
            return None;
        }

        let mut rows = vec![Row::<C>::default(); count];
        for (row, task) in rows.iter_mut().zip(running_sums(&self.tasks)) {
            row.task = Id::checked(task, bounds.tasks)?;
        }
        for (row, code) in rows.iter_mut().zip(running_sums(&self.codes)) {
            row.code = Id::checked(code, bounds.codes)?;
        }
        if !self.events.is_empty() {
            for (row, event) in rows.iter_mut().zip(running_sums(&self.events)) {
                row.event = (event < bounds.columns as u64).then_some(event as u16)?;
            }
        }
        if !self.offsets.is_empty() {
            for (row, offset) in rows.iter_mut().zip(running_sums(&self.offsets)) {
                row.offset = offset;
            }
        }
        for (row, source) in rows.iter_mut().zip(unpack(&self.sources)) {
            row.source = Id::checked(source, bounds.sources)?;
        }
        for (row, slots) in rows.iter_mut().zip(unpack(&self.further_slots)) {
            row.further_slots = slots.try_into().ok()?;
        }
        if self.first_ms > 0 || !self.times.is_empty() {
            for (index, units) in (0..count).zip(padded(&self.times)) {
                let before =
                    rows[..index].last().filter(|it| differ_only_in_time(it, &rows[index]));
                let from = before.map_or(self.first_ms, |it| it.time.0);
                rows[index].time = UnixMs(from.checked_add(units.checked_mul(self.time_unit_ms)?)?);
            }
        }

        let mut counts = vec![0; count * width];
        for (counts, samples) in counts.chunks_exact_mut(width).zip(unpack(&self.samples)) {
            counts[0] = samples;
        }
        for (place, values) in (1..).zip(&self.values) {
            for (counts, excess) in counts.chunks_exact_mut(width).zip(padded(&values.excesses)) {
                counts[place] = plus(counts[0].wrapping_mul(values.period), excess);
            }
        }
        Some(Rows { rows, width, counts })
    }
}

//! perf's file format, read from any seekable source and written to memory.

mod features;
mod reader;
mod traces;
mod tracing;
pub mod write;

use crate::cursor::Words;
use crate::tracepoint::Format;
use crate::{
    Attr, AttrFlags, BranchCounters, BranchFilter, BuildId, EventId, PmuType, Rate, RawRecord,
    ReadFormat, RecordKind, SampleFields as F,
};
pub use reader::{Damage, ReadError, Reader};
pub use traces::{TraceChunk, Traces};

const MAGIC: &[u8; 8] = b"PERFILE2";
const FILE_HEADER_BYTES: u64 = 104;
/// That of Linux 5.13 to 6.2, which every current perf opens.
const WRITTEN_ATTR_BYTES: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileEvent {
    pub attr: Attr,
    pub ids: Vec<EventId>,
    /// With its modifiers.
    pub name: Option<String>,
}

/// What a file says apart from its records.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub events: Vec<FileEvent>,
    /// Indexes into `events`, for each group that has more than its leader.
    pub groups: Vec<std::ops::Range<usize>>,
    pub architecture: String,
    /// Of the host that recorded it. Files that we write have neither.
    pub host_name: String,
    pub kernel_release: String,
    pub branch_counters: Option<BranchCounters>,
    /// By path.
    pub build_ids: Vec<(Vec<u8>, BuildId)>,
    pub formats: Vec<Format>,
    pub nodes: crate::NodeMap,
    pub traces: Traces,
}

impl Header {
    /// perf gives the id the same place in the records of all of a file's events.
    pub fn id_of(&self, record: RawRecord<'_>) -> Option<EventId> {
        let attr = &self.events.first()?.attr;
        let is_sample = record.kind == RecordKind::SAMPLE;
        if !is_sample && !attr.flags.contains(AttrFlags::SAMPLE_ID_ALL) {
            return None;
        }
        if attr.fields.contains(F::IDENTIFIER) {
            return record.identifier();
        }
        let (words, count) =
            (Words::new(record.body()), |of: F| (attr.fields & of).bits().count_ones() as usize);
        let at = match is_sample {
            true => count(F::IP | F::TID | F::TIME | F::ADDR),
            false => words.len().checked_sub(count(F::ID | F::STREAM_ID | F::CPU))?,
        };
        words.get(at).filter(|_| attr.fields.contains(F::ID)).map(EventId)
    }

    /// The group that holds an event, leader first.
    pub fn group_of(&self, event: usize) -> std::ops::Range<usize> {
        let described = self
            .groups
            .iter()
            .find(|group| group.contains(&event) && group.end <= self.events.len());
        described.cloned().unwrap_or(event..event + 1)
    }

    /// For a file that lost its description of them: perf opens only leaders disabled.
    fn infer_groups(&mut self) {
        let leads = |event: &FileEvent| event.attr.flags.contains(AttrFlags::DISABLED);
        let mut start = 0;
        for group in self.events.chunk_by(|_, next| !leads(next)) {
            self.groups.extend((group.len() > 1).then(|| start..start + group.len()));
            start += group.len();
        }
    }
}

/// Fields beyond the end of an older, shorter attr are zero.
fn parse_attr(bytes: &[u8]) -> Attr {
    let word = |index| Words::new(bytes).get(index).unwrap_or(0);
    let (flags, frequency_bit) =
        (word(5), Attr { rate: Rate::Frequency(0), ..Attr::default() }.flag_word());
    Attr {
        pmu: PmuType(word(0) as u32),
        config: [word(1), word(7), word(8), word(16), word(17)],
        rate: match word(2) {
            0 => Rate::Never,
            hertz if flags & frequency_bit != 0 => Rate::Frequency(hertz),
            period => Rate::Period(period),
        },
        fields: F::from_bits_retain(word(3)),
        read_format: ReadFormat::from_bits_retain(word(4)),
        flags: AttrFlags::from_bits_truncate(flags),
        precision: (flags >> crate::attr::PRECISION_SHIFT & 3) as u8,
        wakeup_watermark: word(6) as u32,
        branch_filter: BranchFilter::from_bits_retain(word(9)),
        user_registers: word(10),
        user_stack_bytes: word(11) as u32,
        clock: (word(11) >> 32) as i32,
        interrupt_registers: word(12),
        max_stack: (word(13) >> 32) as u16,
    }
}

fn attr_words(attr: &Attr) -> [u64; WRITTEN_ATTR_BYTES / 8] {
    let halves = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    [
        halves(attr.pmu.0, WRITTEN_ATTR_BYTES as u32),
        attr.config[0],
        attr.rate_word(),
        attr.fields.bits(),
        attr.read_format.bits(),
        attr.flag_word(),
        attr.wakeup_watermark.into(),
        attr.config[1],
        attr.config[2],
        attr.branch_filter.bits(),
        attr.user_registers,
        halves(attr.user_stack_bytes, attr.clock as u32),
        attr.interrupt_registers,
        halves(0, attr.max_stack.into()),
        0,
        0,
    ]
}

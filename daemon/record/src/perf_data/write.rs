//! Makes records, and the header and trailer that turn them into a file.

use super::{FILE_HEADER_BYTES, Header, MAGIC, WRITTEN_ATTR_BYTES, attr_words};
use crate::record::{MISC_COMM_EXEC, MISC_MMAP_BUILD_ID, MISC_MMAP_DATA};
use crate::{
    Attr, CgroupId, CounterRead, EventId, Mapping, Pid, Privilege, RawRecord, ReadFormat,
    RecordKind, SampleFields as F, Tid, Timestamp,
};

/// That of every group read in a file that we write.
pub const READ_FORMAT: ReadFormat = ReadFormat::GROUP.union(ReadFormat::ID);
const MAX_PATH_BYTES: usize = 4095;
const MAX_RECORD_BYTES: usize = 65528;

#[derive(Debug, Default)]
pub struct Bytes(pub Vec<u8>);

/// What the trailer of a side-band record says.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub fields: F,
    pub id: EventId,
    pub task: (Pid, Tid),
    pub time: Timestamp,
}

impl Bytes {
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    pub fn words(&mut self, words: impl IntoIterator<Item = u64>) -> &mut Self {
        words.into_iter().fold(self, |out, word| out.raw(&word.to_le_bytes()))
    }

    fn padded(&mut self, text: &[u8]) -> &mut Self {
        self.raw(text).raw(&[0; 8][text.len() % 8..])
    }

    pub(super) fn string(&mut self, text: &str) {
        self.u32((text.len() + 1).next_multiple_of(8) as u32).padded(text.as_bytes());
    }

    /// False, with nothing written, for a record too long for its size field.
    fn record(&mut self, kind: RecordKind, misc: u16, fill: impl FnOnce(&mut Self)) -> bool {
        let start = self.0.len();
        fill(self.u32(kind.0).u32(misc.into()));
        let size = u16::try_from(self.0.len() - start);
        match size {
            Ok(size) => self.0[start + 6..start + 8].copy_from_slice(&size.to_le_bytes()),
            Err(_) => self.0.truncate(start),
        }
        size.is_ok()
    }

    fn stamped(&mut self, kind: RecordKind, misc: u16, stamp: Stamp, fill: impl FnOnce(&mut Self)) {
        let Stamp { fields, id, task: (pid, tid), time } = stamp;
        let task = u64::from(pid.0) | u64::from(tid.0) << 32;
        let trailer = [
            (F::TID, task),
            (F::TIME, time.0),
            (F::ID, id.0),
            (F::STREAM_ID, id.0),
            (F::CPU, 0),
            (F::IDENTIFIER, id.0),
        ];
        self.record(kind, misc, |out| {
            fill(out);
            out.words(
                trailer
                    .into_iter()
                    .filter(|(field, _)| fields.contains(*field))
                    .map(|(_, word)| word),
            );
        });
    }

    pub fn comm(&mut self, name: &str, exec: bool, stamp: Stamp) {
        self.stamped(RecordKind::COMM, if exec { MISC_COMM_EXEC } else { 0 }, stamp, |out| {
            // perf reads no more than the kernel's 16 bytes.
            out.u32(stamp.task.0.0)
                .u32(stamp.task.1.0)
                .padded(&name.as_bytes()[..name.floor_char_boundary(15)]);
        });
    }

    pub fn cgroup(&mut self, id: CgroupId, path: &[u8], stamp: Stamp) {
        self.stamped(RecordKind::CGROUP, 0, stamp, |out| {
            out.words([id.0]).padded(&path[..path.len().min(MAX_PATH_BYTES)]);
        });
    }

    pub fn mapping(&mut self, mapping: &Mapping<'_>, privilege: Privilege, stamp: Stamp) {
        const READABLE: u32 = 1;
        const EXECUTABLE: u32 = 4;
        const PRIVATE: u32 = 2;
        let mut misc = if privilege == Privilege::Kernel { 1 } else { 2 };
        misc |= mapping.build_id.map_or(0, |_| MISC_MMAP_BUILD_ID)
            | if mapping.executable { 0 } else { MISC_MMAP_DATA };
        self.stamped(RecordKind::MMAP2, misc, stamp, |out| {
            out.u32(mapping.pid.0).u32(mapping.tid.0).words([
                mapping.start.0,
                mapping.length,
                mapping.offset.0,
            ]);
            let inode = mapping.inode.unwrap_or_default();
            match mapping.build_id.map(|id| &id[..id.len().min(20)]) {
                Some(id) => out.u32(id.len() as u32).raw(id).raw(&[0; 20][id.len()..]),
                None => out.u32(inode.major).u32(inode.minor).words([inode.number, 0]),
            };
            out.u32(READABLE | if mapping.executable { EXECUTABLE } else { 0 }).u32(PRIVATE);
            out.padded(&mapping.path[..mapping.path.len().min(MAX_PATH_BYTES)]);
        });
    }

    pub fn lost(&mut self, count: u64, stamp: Stamp) {
        self.stamped(RecordKind::LOST, 0, stamp, |out| {
            out.words([stamp.id.0, count]);
        });
    }

    /// Tells a reader that it may sort and forget what came before the previous one.
    pub fn end_round(&mut self) {
        self.record(RecordKind::FINISHED_ROUND, 0, |_| ());
    }

    /// Copies a sample that `attr` took, giving it an `IDENTIFIER` and, if it has a group read,
    /// these values in [`READ_FORMAT`]. False if that makes it too long.
    pub fn sample(
        &mut self,
        sample: RawRecord<'_>,
        attr: &Attr,
        id: EventId,
        values: impl ExactSizeIterator<Item = (EventId, u64)>,
    ) -> bool {
        let (first, read) =
            (if attr.fields.contains(F::IDENTIFIER) { 8 } else { 0 }, read_offset(attr.fields));
        let (Some(before), Some(rest)) =
            (sample.body().get(first..read), sample.body().get(read..))
        else {
            return false;
        };
        let mut rest = crate::cursor::Cursor(rest);
        let reads =
            attr.fields.contains(F::READ) && CounterRead::take(&mut rest, attr.read_format).is_ok();
        let read_bytes = if reads { 8 + 16 * values.len() } else { 0 };
        let excess =
            (16 + before.len() + read_bytes + rest.0.len()).saturating_sub(MAX_RECORD_BYTES);
        let shortened =
            (excess > 0).then(|| with_shorter_stack(sample, attr, rest.0, excess)).flatten();
        self.record(RecordKind::SAMPLE, sample.misc, |out| {
            out.words([id.0]).raw(before);
            if reads {
                out.words([values.len() as u64])
                    .words(values.flat_map(|(id, value)| [value, id.0]));
            }
            out.raw(shortened.as_deref().unwrap_or(rest.0));
        })
    }
}

/// The kernel lets a stack copy fill its record, so room is made at the copy's far end, which
/// is seldom in use. `tail` is the end of `sample`.
fn with_shorter_stack(
    sample: RawRecord<'_>,
    attr: &Attr,
    tail: &[u8],
    excess: usize,
) -> Option<Vec<u8>> {
    let valid = crate::Sample::parse(sample, attr).ok()?.user_stack?;
    let (before, copy) =
        tail.split_at_checked(valid.as_ptr().addr().checked_sub(tail.as_ptr().addr())?)?;
    let (before, size) = before.split_last_chunk()?;
    let size = u64::from_le_bytes(*size) as usize;
    let (kept, mut shorter) =
        (size.checked_sub(excess).filter(|&kept| kept > 0)?, Bytes::default());
    shorter.raw(before).words([kept as u64]).raw(copy.get(..kept)?);
    shorter.words([valid.len().min(kept) as u64]).raw(copy.get(size + 8..)?);
    Some(shorter.0)
}

/// Where the group read is in a sample's body.
pub fn read_offset(fields: F) -> usize {
    let before = F::IDENTIFIER
        | F::IP
        | F::TID
        | F::TIME
        | F::ADDR
        | F::ID
        | F::STREAM_ID
        | F::CPU
        | F::PERIOD;
    8 * (fields & before).bits().count_ones() as usize
}

impl Header {
    /// What goes before, and after, `data_bytes` of records.
    pub fn frame(&self, data_bytes: u64) -> (Vec<u8>, Vec<u8>) {
        let entry_bytes = WRITTEN_ATTR_BYTES as u64 + 16;
        let attrs_bytes = entry_bytes * self.events.len() as u64;
        let (mut attrs, mut ids) = (Bytes::default(), Bytes::default());
        for event in &self.events {
            let place =
                [FILE_HEADER_BYTES + attrs_bytes + ids.0.len() as u64, 8 * event.ids.len() as u64];
            attrs.words(attr_words(&event.attr)).words(place);
            ids.words(event.ids.iter().map(|id| id.0));
        }
        let (features, data) =
            (self.features(), FILE_HEADER_BYTES + attrs_bytes + ids.0.len() as u64);
        let present = features.iter().map(|(feature, _)| 1 << feature).sum();
        let mut before = Bytes::default();
        before.raw(MAGIC).words([FILE_HEADER_BYTES, entry_bytes, FILE_HEADER_BYTES, attrs_bytes]);
        before.words([data, data_bytes, 0, 0, present, 0, 0, 0]).raw(&attrs.0).raw(&ids.0);
        let (mut after, mut offset) =
            (Bytes::default(), data + data_bytes + 16 * features.len() as u64);
        for (_, bytes) in &features {
            after.words([offset, bytes.0.len() as u64]);
            offset += bytes.0.len() as u64;
        }
        features.iter().fold(&mut after, |out, (_, bytes)| out.raw(&bytes.0));
        (before.0, after.0)
    }
}

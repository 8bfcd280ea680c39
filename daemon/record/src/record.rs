//! Record framing, and every record other than a sample.

use crate::cursor::{Cursor, DecodeError, Words, until_nul};
use crate::sample::split_task;
use crate::{
    Address, Attr, AttrFlags, CgroupId, CpuId, EventId, FileOffset, Inode, Pid, Privilege,
    SampleFields as F, Tid, Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordKind(pub u32);

impl RecordKind {
    pub const MMAP: Self = Self(1);
    pub const LOST: Self = Self(2);
    pub const COMM: Self = Self(3);
    pub const EXIT: Self = Self(4);
    pub const THROTTLE: Self = Self(5);
    pub const UNTHROTTLE: Self = Self(6);
    pub const FORK: Self = Self(7);
    pub const SAMPLE: Self = Self(9);
    pub const MMAP2: Self = Self(10);
    pub const AUX: Self = Self(11);
    pub const ITRACE_START: Self = Self(12);
    pub const LOST_SAMPLES: Self = Self(13);
    pub const SWITCH: Self = Self(14);
    pub const SWITCH_CPU_WIDE: Self = Self(15);
    pub const KSYMBOL: Self = Self(17);
    pub const CGROUP: Self = Self(19);
    /// Written by perf, not by the kernel.
    pub const FINISHED_ROUND: Self = Self(68);
    pub const AUXTRACE: Self = Self(71);
}

bitflags::bitflags! {
    /// What went wrong with a stretch of an AUX ring.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct AuxFlags: u64 {
        /// The ring was full, and the event has stopped.
        const TRUNCATED = 1;
        /// Its last record is damaged.
        const PARTIAL = 4;
        /// A sample was due while the one before it was still under way.
        const COLLISION = 8;
    }
}

const MISC_SWITCH_OUT: u16 = 1 << 13;
const MISC_PREEMPTED: u16 = 1 << 14;
pub(crate) const MISC_MMAP_DATA: u16 = 1 << 13;
pub(crate) const MISC_COMM_EXEC: u16 = 1 << 13;
pub(crate) const MISC_MMAP_BUILD_ID: u16 = 1 << 14;

/// One whole record, not yet decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawRecord<'a> {
    pub kind: RecordKind,
    pub misc: u16,
    bytes: &'a [u8],
}

impl<'a> RawRecord<'a> {
    pub const HEADER_BYTES: usize = 8;

    /// Splits the first record from the bytes after it.
    #[inline(always)]
    pub fn split(bytes: &'a [u8]) -> Result<(Self, &'a [u8]), DecodeError> {
        let mut header = Cursor(bytes);
        let (kind, misc, size) = (RecordKind(header.u32()?), header.u16()?, header.u16()?);
        if usize::from(size) < Self::HEADER_BYTES {
            return Err(DecodeError::ImpossibleSize(size));
        }
        let mut rest = Cursor(bytes);
        Ok((Self { kind, misc, bytes: rest.bytes(size.into())? }, rest.0))
    }

    /// The record with its header.
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    #[inline(always)]
    pub fn body(self) -> &'a [u8] {
        self.bytes.get(Self::HEADER_BYTES..).unwrap_or_default()
    }

    #[inline]
    pub fn privilege(self) -> Privilege {
        match self.misc & 7 {
            1 => Privilege::Kernel,
            2 => Privilege::User,
            _ => Privilege::Foreign,
        }
    }

    /// Appends it without its last `excess` bytes.
    pub fn write_shortened(self, excess: usize, out: &mut Vec<u8>) {
        let size = self.bytes.len().saturating_sub(excess).max(Self::HEADER_BYTES);
        out.extend_from_slice(&self.bytes[..Self::HEADER_BYTES - size_of::<u16>()]);
        out.extend_from_slice(&(size as u16).to_le_bytes());
        out.extend_from_slice(&self.bytes[Self::HEADER_BYTES..size]);
    }

    /// The event that wrote the record, on a ring whose events all sample `IDENTIFIER`.
    #[inline]
    pub fn identifier(self) -> Option<EventId> {
        let words = Words::new(self.body());
        let at = if self.kind == RecordKind::SAMPLE { 0 } else { words.len().checked_sub(1)? };
        words.get(at).map(EventId)
    }
}

/// What `sample_id_all` appends to records other than samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trailer {
    pub task: Option<(Pid, Tid)>,
    pub time: Option<Timestamp>,
    pub id: Option<EventId>,
    pub cpu: Option<CpuId>,
}

impl Trailer {
    pub const FIELDS: F =
        F::TID.union(F::TIME).union(F::ID).union(F::STREAM_ID).union(F::CPU).union(F::IDENTIFIER);

    /// Returns the trailer and the body before it.
    fn split<'a>(body: &'a [u8], attr: &Attr) -> Result<(Self, &'a [u8]), DecodeError> {
        if !attr.flags.contains(AttrFlags::SAMPLE_ID_ALL) {
            return Ok((Self::default(), body));
        }
        let present = attr.fields & Self::FIELDS;
        let size = 8 * present.bits().count_ones() as usize;
        let truncated = DecodeError::Truncated { need: size as u64, have: body.len() };
        let (body, trailer) = body.split_at(body.len().checked_sub(size).ok_or(truncated)?);
        let mut cursor = Cursor(trailer);
        let mut next = |field| cursor.u64_if(present.contains(field));
        let (task, time, id) = (next(F::TID)?, next(F::TIME)?, next(F::ID)?);
        let (_, cpu, identifier) = (next(F::STREAM_ID)?, next(F::CPU)?, next(F::IDENTIFIER)?);
        let trailer = Self {
            task: task.map(split_task),
            time: time.map(Timestamp),
            id: id.or(identifier).map(EventId),
            cpu: cpu.map(|word| CpuId(word as u32)),
        };
        Ok((trailer, body))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping<'a> {
    pub pid: Pid,
    pub tid: Tid,
    pub start: Address,
    pub length: u64,
    pub offset: FileOffset,
    pub executable: bool,
    pub inode: Option<Inode>,
    pub build_id: Option<&'a [u8]>,
    pub path: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskChange {
    pub pid: Pid,
    pub parent_pid: Pid,
    pub tid: Tid,
    pub parent_tid: Tid,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    Mapping(Mapping<'a>),
    Comm {
        pid: Pid,
        tid: Tid,
        name: &'a [u8],
        exec: bool,
    },
    Fork(TaskChange),
    Exit(TaskChange),
    /// Records of any kind that did not fit in the ring.
    Lost {
        count: u64,
    },
    /// Samples that the PMU's driver discarded.
    LostSamples {
        count: u64,
    },
    /// The kernel has stopped this clone of an event for interrupting too often.
    Throttle {
        stream: EventId,
        time: Timestamp,
    },
    Unthrottle {
        stream: EventId,
        time: Timestamp,
    },
    Cgroup {
        id: CgroupId,
        path: &'a [u8],
    },
    /// Code that the kernel made, such as a BPF program's, has come or is going.
    KernelCode {
        start: Address,
        length: u32,
        name: &'a [u8],
        is_removed: bool,
    },
    /// A stretch of the AUX ring, which ends at this position, has been written.
    Aux {
        end: u64,
        flags: AuxFlags,
    },
    /// The trailer's task has left its CPU.
    SwitchOut {
        next: Option<(Pid, Tid)>,
        preempted: bool,
    },
    /// The trailer's task is on its CPU.
    SwitchIn,
    Other(RecordKind),
}

impl<'a> Record<'a> {
    /// Decodes anything but a sample. `attr` is that of the event that wrote the record.
    pub fn parse(raw: RawRecord<'a>, attr: &Attr) -> Result<(Self, Trailer), DecodeError> {
        let body = if raw.kind == RecordKind::KSYMBOL {
            true_ksymbol_body(raw.body(), attr)
        } else {
            raw.body()
        };
        let (trailer, body) = Trailer::split(body, attr)?;
        let mut cursor = Cursor(body);
        let record = match raw.kind {
            RecordKind::MMAP | RecordKind::MMAP2 => Self::Mapping(mapping(raw, cursor, attr)?),
            RecordKind::COMM => {
                let (pid, tid) = split_task(cursor.u64()?);
                let exec = raw.misc & MISC_COMM_EXEC != 0;
                Self::Comm { pid, tid, name: until_nul(cursor.0), exec }
            }
            RecordKind::FORK => Self::Fork(task_change(cursor)?),
            RecordKind::EXIT => Self::Exit(task_change(cursor)?),
            RecordKind::LOST => {
                let _writer = cursor.u64()?;
                Self::Lost { count: cursor.u64()? }
            }
            RecordKind::LOST_SAMPLES => Self::LostSamples { count: cursor.u64()? },
            RecordKind::THROTTLE | RecordKind::UNTHROTTLE => {
                let (time, _id, stream) =
                    (Timestamp(cursor.u64()?), cursor.u64()?, EventId(cursor.u64()?));
                if raw.kind == RecordKind::THROTTLE {
                    Self::Throttle { stream, time }
                } else {
                    Self::Unthrottle { stream, time }
                }
            }
            RecordKind::CGROUP => {
                Self::Cgroup { id: CgroupId(cursor.u64()?), path: until_nul(cursor.0) }
            }
            RecordKind::KSYMBOL => {
                const UNREGISTER: u16 = 1;
                let (start, length, _kind, flags) =
                    (Address(cursor.u64()?), cursor.u32()?, cursor.u16()?, cursor.u16()?);
                Self::KernelCode {
                    start,
                    length,
                    name: until_nul(cursor.0),
                    is_removed: flags & UNREGISTER != 0,
                }
            }
            RecordKind::AUX => {
                let end = cursor.u64()?.wrapping_add(cursor.u64()?);
                Self::Aux { end, flags: AuxFlags::from_bits_truncate(cursor.u64()?) }
            }
            RecordKind::SWITCH | RecordKind::SWITCH_CPU_WIDE if raw.misc & MISC_SWITCH_OUT != 0 => {
                Self::SwitchOut {
                    next: cursor.u64().ok().map(split_task),
                    preempted: raw.misc & MISC_PREEMPTED != 0,
                }
            }
            RecordKind::SWITCH | RecordKind::SWITCH_CPU_WIDE | RecordKind::ITRACE_START => {
                Self::SwitchIn
            }
            other => Self::Other(other),
        };
        Ok((record, trailer))
    }
}

/// With several listeners, older kernels make this record too long, and leave junk after its trailer.
fn true_ksymbol_body<'a>(body: &'a [u8], attr: &Attr) -> &'a [u8] {
    const BEFORE_NAME: usize = 16;
    let name = until_nul(body.get(BEFORE_NAME..).unwrap_or_default());
    let trailer = 8 * (attr.fields & Trailer::FIELDS).bits().count_ones() as usize;
    body.get(..BEFORE_NAME + (name.len() + 1).next_multiple_of(8) + trailer).unwrap_or(body)
}

fn task_change(mut cursor: Cursor<'_>) -> Result<TaskChange, DecodeError> {
    Ok(TaskChange {
        pid: Pid(cursor.u32()?),
        parent_pid: Pid(cursor.u32()?),
        tid: Tid(cursor.u32()?),
        parent_tid: Tid(cursor.u32()?),
        time: Timestamp(cursor.u64()?),
    })
}

fn mapping<'a>(
    raw: RawRecord<'a>,
    mut cursor: Cursor<'a>,
    attr: &Attr,
) -> Result<Mapping<'a>, DecodeError> {
    let (pid, tid) = split_task(cursor.u64()?);
    let (start, length, offset) =
        (Address(cursor.u64()?), cursor.u64()?, FileOffset(cursor.u64()?));
    let (mut inode, mut build_id) = (None, None);
    if raw.kind == RecordKind::MMAP2 {
        let mut identity = Cursor(cursor.bytes(24)?);
        // Some kernels leak the bit from another consumer's event, so it counts only if asked for.
        if raw.misc & MISC_MMAP_BUILD_ID != 0 && attr.flags.contains(AttrFlags::BUILD_ID) {
            let [size, ..] = identity.array::<4>()?;
            build_id = Some(identity.bytes(size.into())?);
        } else {
            let (major, minor, number) = (identity.u32()?, identity.u32()?, identity.u64()?);
            inode = (number != 0).then_some(Inode { major, minor, number });
        }
        let _protection_and_flags = cursor.u64()?;
    }
    let executable = raw.misc & MISC_MMAP_DATA == 0;
    let path = until_nul(cursor.0);
    Ok(Mapping { pid, tid, start, length, offset, executable, inode, build_id, path })
}

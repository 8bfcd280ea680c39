//! What a BPF program writes into the ring just before a sample: the user's registers, the frames of
//! an interpreter, and the used part of the stack.
//!
//! ```text
//! first record:  header, registers, frames, stack bytes
//! later records: header, more stack bytes
//! ```

use crate::cursor::Cursor;
use crate::{Address, Attr, AttrFlags, Pid, PmuType, Rate, SampleFields as F, Tid, Words};

/// Byte offsets in a record.
pub mod at {
    /// 8 bits each.
    pub const IS_FIRST: i16 = 0;
    pub const FLAGS: i16 = 1;
    /// 16 bits each.
    pub const LAYOUT: i16 = 2;
    pub const FRAME_COUNT: i16 = 4;
    pub const REPEATED: i16 = 6;
    /// 32 bits each.
    pub const TID: i16 = 8;
    pub const SIZE: i16 = 12;
    /// 64 bits.
    pub const POSITION: i16 = 16;
    pub const REGISTERS: i16 = 24;
    /// After as many words as arm64's `user_pt_regs` has.
    pub const FRAMES: i16 = REGISTERS + 34 * 8;
}

pub const HEADER_BYTES: usize = at::REGISTERS as usize;
/// The process has an interpreter, whose frames were looked for.
pub const HAS_INTERPRETER: u8 = 1;
/// It had more frames than were taken.
pub const FRAMES_ARE_CUT: u8 = 2;
/// Of its registers it has only the stack pointer and the instruction, as /proc does.
pub const LACKS_REGISTERS: u8 = 4;
/// And then also a frame pointer that a scan has found.
pub const HAS_SCANNED_FRAME: u8 = 8;

/// Of the event that a program writes through.
pub fn output_attr(clock: i32) -> Attr {
    const BPF_OUTPUT: u64 = 10;
    Attr {
        pmu: PmuType::SOFTWARE,
        config: [BPF_OUTPUT, 0, 0, 0, 0],
        rate: Rate::Period(1),
        fields: F::IDENTIFIER | F::TIME | F::RAW,
        flags: AttrFlags::USE_CLOCKID | AttrFlags::SAMPLE_ID_ALL,
        clock,
        ..Attr::default()
    }
}

/// One record of a companion.
pub struct Part<'a> {
    pub is_first: bool,
    pub layout: u32,
    /// The stack goes on with so many bytes, which are the last of the layout's previous companion.
    pub repeated: usize,
    /// How many bytes of companions the ring has had, with these.
    pub position: u64,
    /// With the header.
    pub bytes: &'a [u8],
}

fn field(bytes: &[u8], offset: i16) -> Option<Cursor<'_>> {
    bytes.get(offset as usize..).map(Cursor)
}

impl<'a> Part<'a> {
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        let size = field(payload, at::SIZE)?.u32().ok()? as usize;
        let bytes = payload.get(..size).filter(|_| size >= HEADER_BYTES)?;
        Some(Self {
            is_first: bytes[at::IS_FIRST as usize] != 0,
            layout: field(bytes, at::LAYOUT)?.u16().ok()?.into(),
            repeated: field(bytes, at::REPEATED)?.u16().ok()?.into(),
            position: field(bytes, at::POSITION)?.u64().ok()?,
            bytes,
        })
    }
}

/// One frame of an interpreter, as it was at the sample. Each runtime says what the fields hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CapturedFrame {
    /// The object that describes its function.
    pub function: Address,
    /// How far it has got.
    pub position: u64,
    /// A place on the native stack that belongs to it, or 0.
    pub anchor: Address,
    /// Tells the object from a later one at the same address.
    pub stamp: u32,
    pub extra: u32,
}

impl CapturedFrame {
    pub const BYTES: usize = 32;
    pub const FUNCTION: i16 = 0;
    pub const POSITION: i16 = 8;
    pub const ANCHOR: i16 = 16;
    pub const STAMP: i16 = 24;
    pub const EXTRA: i16 = 28;

    fn all_in(bytes: &[u8]) -> impl ExactSizeIterator<Item = Self> {
        bytes.as_chunks::<{ Self::BYTES }>().0.iter().map(|frame| {
            let word = |offset: i16| Words::new(frame).get(offset as usize / 8).unwrap_or(0);
            Self {
                function: Address(word(Self::FUNCTION)),
                position: word(Self::POSITION),
                anchor: Address(word(Self::ANCHOR)),
                stamp: word(Self::STAMP) as u32,
                extra: (word(Self::STAMP) >> 32) as u32,
            }
        })
    }
}

pub const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A hash that programs work out in the same way.
pub fn mix(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |hash, word| (hash ^ word).wrapping_mul(MIXER))
}

pub fn stamp(words: impl IntoIterator<Item = u64>) -> u32 {
    (mix(words) >> 32) as u32
}

/// The first record, with the stack bytes of the later ones appended.
#[derive(Clone, Copy, Debug)]
pub struct Companion<'a> {
    /// As the host numbers it.
    pub tid: Tid,
    pub flags: u8,
    /// In the order of the kernel's `pt_regs`.
    pub registers: Words<'a>,
    frames: &'a [u8],
    /// From the stack pointer on. Pages that were not in memory are zeros.
    pub stack: &'a [u8],
    /// The rest of the stack, for a holder that keeps what companions have in common apart.
    pub outer_stack: &'a [u8],
}

impl<'a> Companion<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let count = field(bytes, at::FRAME_COUNT)?.u16().ok()? as usize;
        let (fixed, rest) = bytes.split_at_checked(at::FRAMES as usize)?;
        let (frames, stack) = rest.split_at_checked(count * CapturedFrame::BYTES)?;
        Some(Self {
            tid: Tid(field(fixed, at::TID)?.u32().ok()?),
            flags: fixed[at::FLAGS as usize],
            registers: Words::new(&fixed[HEADER_BYTES..]),
            frames,
            stack,
            outer_stack: &[],
        })
    }

    /// Innermost first.
    pub fn frames(&self) -> impl ExactSizeIterator<Item = CapturedFrame> {
        CapturedFrame::all_in(self.frames)
    }
}

/// For a companion that the daemon makes itself, of a thread that is off the CPU.
pub fn assemble(
    tid: Tid,
    flags: u8,
    registers: &[u64],
    frames: &[CapturedFrame],
    stack: &[u8],
) -> Vec<u8> {
    let mut bytes = vec![0; HEADER_BYTES];
    bytes[at::FLAGS as usize] = flags;
    bytes[at::FRAME_COUNT as usize..][..2].copy_from_slice(&(frames.len() as u16).to_le_bytes());
    bytes[at::TID as usize..][..4].copy_from_slice(&tid.0.to_le_bytes());
    bytes.extend(registers.iter().flat_map(|word| word.to_le_bytes()));
    bytes.resize(at::FRAMES as usize, 0);
    for frame in frames {
        let last = u64::from(frame.extra) << 32 | u64::from(frame.stamp);
        let words = [frame.function.0, frame.position, frame.anchor.0, last];
        bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
    }
    bytes.extend_from_slice(stack);
    bytes
}

/// `index` is the frame pointer's among the registers of the companion, which must parse.
pub fn set_scanned_frame(companion: &mut [u8], index: usize, frame_pointer: u64) {
    companion[at::FLAGS as usize] |= HAS_SCANNED_FRAME;
    companion[HEADER_BYTES + 8 * index..][..8].copy_from_slice(&frame_pointer.to_le_bytes());
}

/// Frames whose functions a program has not met before, so that they can be read while they live.
pub struct NewFrames {
    /// As the host numbers them.
    pub pid: Pid,
    pub tid: Tid,
    pub frames: Vec<CapturedFrame>,
}

impl NewFrames {
    /// Before the frames come the tid and the pid.
    pub const HEADER_BYTES: usize = 8;

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let mut cursor = Cursor(payload);
        let (tid, pid) = (Tid(cursor.u32().ok()?), Pid(cursor.u32().ok()?));
        Some(Self { pid, tid, frames: CapturedFrame::all_in(cursor.0).collect() })
    }
}

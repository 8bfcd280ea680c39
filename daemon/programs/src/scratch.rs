//! Each CPU's memory for the program that runs on it. Functions take no arguments, so their
//! variables are here. All are byte offsets, of 64-bit words unless said otherwise.

use cgperf_record::companion::{CapturedFrame, NewFrames, at};

/// A program on a uprobe can be interrupted by another.
pub const USERS: i16 = 0;
pub const STACK_START: i16 = 8;
pub const STACK_END: i16 = 16;
pub const THREAD_POINTER: i16 = 24;
/// For a value that is read and then used at once.
pub const WORD: i16 = 32;

/// What is still to be copied, and the offset in the record of where that goes.
pub const COPY_FROM: i16 = 40;
pub const COPY_TO: i16 = 48;
pub const COPY_LEFT: i16 = 56;

/// Bytes from the stack's end that have been compared with the previous one's, and that are equal.
/// The walk of frames is over by then.
pub const COMPARED: i16 = CURSOR;
pub const REPEATED: i16 = CALLER;

/// The next thread state or frame to look at.
pub const CURSOR: i16 = 64;
/// Python's `_PyCFrame`, or where V8's next frame resumes.
pub const CALLER: i16 = 72;
pub const NEXT_INTERPRETER: i16 = 80;
pub const THREAD_STATE: i16 = 88;
/// V8's search for a frame pointer: whether it is under way, its next address, and its tries left.
pub const IS_SEARCHING: i16 = 96;
pub const SEARCH_AT: i16 = 104;
pub const SEARCH_LEFT: i16 = 112;

/// Besides its function, what makes a frame new to the daemon.
pub const NOVELTY: i16 = 120;
pub const NEW_COUNT: i16 = 128;
/// The frame that is being made.
pub const FRAME: i16 = 136;
/// The process's entry in the table of interpreters.
pub const PROBE: i16 = FRAME + CapturedFrame::BYTES as i16;
pub const PROBE_WORDS: usize = 6;

/// For the start of an object.
pub const BUFFER: i16 = PROBE + 8 * PROBE_WORDS as i16;
/// Sizes and offsets are masked with this, which shows the verifier that they fit.
pub const BUFFER_MASK: i32 = 255;

/// The tid and the pid, and then frames.
pub const NEW_FRAMES: i16 = BUFFER + BUFFER_MASK as i16 + 9;
pub const MAX_NEW_FRAMES: usize = 64;
pub const RECORD: i16 =
    NEW_FRAMES + (NewFrames::HEADER_BYTES + MAX_NEW_FRAMES * CapturedFrame::BYTES) as i16;

pub const MAX_FRAMES: usize = 1024;
/// Of stack in one record, which must be under 64 KiB with the frames.
pub const PART_BYTES: usize = 28 << 10;
pub const MAX_RECORD_BYTES: usize =
    at::FRAMES as usize + MAX_FRAMES * CapturedFrame::BYTES + PART_BYTES;
/// The smallest that a kernel has.
pub const PAGE_BYTES: usize = 4096;
/// The verifier cannot see that a page's place and its size never both have their highest values.
pub const BYTES: usize = RECORD as usize + MAX_RECORD_BYTES + PAGE_BYTES;

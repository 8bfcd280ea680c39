//! What the program writes.

use cgperf_kernel::SystemCall;
use cgperf_record::{CgroupId, Pid, Tid, Words};

use crate::kernel_types::Registers;
use crate::scratch::PAGE_BYTES;

/// Byte offsets in a record, of 64-bit words unless said otherwise.
pub(super) mod at {
    pub const KEY: i16 = 0;
    pub const CGROUP: i16 = 8;
    /// 32 bits each.
    pub const TID: i16 = 16;
    pub const PID: i16 = 20;
    pub const STATE: i16 = 24;
    pub const COPY_BYTES: i16 = 28;

    pub const RUNS: i16 = 32;
    pub const THREAD_POINTER: i16 = 40;
    /// 0 where it is not known.
    pub const STACK_END: i16 = 48;
    pub const KERNEL_BYTES: i16 = 56;
    pub const VALID: i16 = 64;
    pub const REGISTERS: i16 = 72;
    pub const KERNEL_FRAMES: i16 = REGISTERS + 36 * 8;
    pub const STACK: i16 = KERNEL_FRAMES + 32 * 8;
}

pub const HEADER_BYTES: usize = at::RUNS as usize;
/// A record must fit in the kernel's buffer of 32 KiB, after the headers of some others.
pub(super) const STACK_PAGES: usize = 6;
pub(super) const MAX_BYTES: usize = at::STACK as usize + STACK_PAGES * PAGE_BYTES;

/// What had been read when the thread was last seen not to have run.
pub(super) const NOTHING_IS_VALID: i32 = 0;
pub(super) const REGISTERS_ARE_VALID: i32 = 1;
pub(super) const KERNEL_FRAMES_ARE_VALID: i32 = 2;
pub(super) const ALL_IS_VALID: i32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadState {
    Running = 0,
    Runnable = 1,
    Throttled = 2,
    /// Blocked, as the rest are.
    InMemoryStall = 3,
    InIoWait = 4,
    Blocked = 5,
}

#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub pid: Pid,
    pub tid: Tid,
    pub cgroup: CgroupId,
    pub state: ThreadState,
    /// It stays the same for as long as the thread does not run, and the other fields stay.
    pub key: u64,
}

impl Sighting {
    /// With the size of the copy that follows it.
    pub fn parse(header: &[u8; HEADER_BYTES]) -> Option<(Self, usize)> {
        use ThreadState::*;
        let word = |offset: i16| Words::new(header).get(offset as usize / 8);
        let half = |offset: i16| Some((word(offset)? >> (offset % 8 * 8)) as u32);
        let states = [Running, Runnable, Throttled, InMemoryStall, InIoWait, Blocked];
        let sighting = Self {
            pid: Pid(half(at::PID)?),
            tid: Tid(half(at::TID)?),
            cgroup: CgroupId(word(at::CGROUP)?),
            state: *states.get(half(at::STATE)? as usize)?,
            key: word(at::KEY)?,
        };
        Some((sighting, half(at::COPY_BYTES)? as usize)).filter(|(_, size)| *size <= MAX_BYTES)
    }
}

/// What could be had of a thread before it ran again.
#[derive(Default)]
pub struct KernelCopy {
    /// How often it has been given a CPU, as in its `schedstat`.
    pub runs: u64,
    /// In the order of `pt_regs`. Empty for a 32-bit thread too.
    pub registers: Vec<u64>,
    pub call: Option<SystemCall>,
    pub kernel_frames: Vec<u64>,
    pub stack: Vec<u8>,
    pub stack_end: Option<u64>,
    pub thread_pointer: u64,
}

impl KernelCopy {
    pub(super) fn parse(bytes: &[u8], layout: &Registers) -> Option<Self> {
        let from = |offset: i16| bytes.get(offset as usize - HEADER_BYTES..);
        let word = |offset| Words::new(from(offset)?).get(0);
        let valid = word(at::VALID)? as i32;
        if valid == NOTHING_IS_VALID {
            return Some(Self::default());
        }
        let saved = Words::new(from(at::REGISTERS)?);
        let kernel_bytes = match valid {
            REGISTERS_ARE_VALID => 0,
            _ => usize::try_from(word(at::KERNEL_BYTES)? as i64).unwrap_or(0),
        };
        let mut copy = Self {
            runs: word(at::RUNS)?,
            kernel_frames: Words::new(from(at::KERNEL_FRAMES)?.get(..kernel_bytes)?)
                .iter()
                .collect(),
            stack_end: Some(word(at::STACK_END)?).filter(|&end| end != 0),
            thread_pointer: word(at::THREAD_POINTER)?,
            ..Self::default()
        };
        let mode = saved.get(layout.mode as usize)? as i32 & layout.mode_mask;
        // The kernel's own workers in a process have no instruction.
        if mode != layout.mode_of_64_bits || saved.get(layout.instruction as usize)? == 0 {
            return Some(copy);
        }
        copy.registers = saved.iter().take(layout.words as usize).collect();
        copy.call = Some(SystemCall {
            number: (saved.get(layout.call)? as i32).into(),
            arguments: layout.arguments.map(|index| saved.get(index).unwrap_or(0)),
        });
        if valid == ALL_IS_VALID {
            copy.stack = from(at::STACK)?.to_vec();
        }
        Some(copy)
    }
}

//! Where a walk starts.

use cgperf_record::Sample;
use cgperf_record::companion::{Companion, HAS_SCANNED_FRAME, LACKS_REGISTERS};

use crate::Architecture;
use crate::walk::Registers;

const ABI_64: u64 = 2;

/// The registers that matter of one frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub instruction: u64,
    /// Where that is not known, as after a step by frame pointer on arm64, the frame pointer.
    pub stack: u64,
    pub frame: u64,
    /// Of an interrupted frame, on arm64.
    pub link: Option<u64>,
    /// Otherwise a call returns to the instruction.
    pub is_interrupted: bool,
}

impl Position {
    /// An address within the instruction that was under way.
    pub fn for_lookup(&self) -> u64 {
        self.instruction.wrapping_sub((!self.is_interrupted).into())
    }
}

/// The bytes from some address on, in two pieces.
#[derive(Clone, Copy)]
pub struct StackCopy<'a> {
    pub start: u64,
    pieces: [&'a [u8]; 2],
}

impl StackCopy<'_> {
    #[inline]
    pub(crate) fn word(&self, address: u64) -> Option<u64> {
        let (offset, [inner, outer]) = (address.checked_sub(self.start)? as usize, self.pieces);
        let bytes = offset
            .checked_sub(inner.len())
            .map_or_else(|| inner.get(offset..), |rest| outer.get(rest..));
        bytes?.first_chunk().copied().map(u64::from_le_bytes)
    }

    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.len()).sum()
    }

    /// Up to `most` of its first bytes.
    pub fn to_vec(self, most: usize) -> Vec<u8> {
        let [inner, outer] = self.pieces;
        let inner = &inner[..inner.len().min(most)];
        [inner, &outer[..outer.len().min(most - inner.len())]].concat()
    }
}

/// A thread's registers, and a copy of its stack.
#[derive(Clone)]
pub struct UserStack<'a> {
    pub(crate) cpu: &'static Architecture,
    pub(crate) registers: Registers,
    pub is_interrupted: bool,
    pub copy: StackCopy<'a>,
}

impl<'a> UserStack<'a> {
    fn new(
        cpu: &'static Architecture,
        values: impl Iterator<Item = (usize, u64)>,
        pieces: [&'a [u8]; 2],
    ) -> Option<Self> {
        let mut registers = Registers::NONE;
        values.for_each(|(number, value)| registers.set(number, Some(value)));
        registers.get(cpu.instruction)?;
        let copy = StackCopy { start: registers.get(cpu.stack)?, pieces };
        Some(Self { cpu, registers, copy, is_interrupted: true })
    }

    /// The kernel's copy. `None` for a kernel thread, and for a 32-bit program.
    pub fn of_sample(cpu: &'static Architecture, sample: &Sample<'a>) -> Option<Self> {
        let sampled = sample.user_registers.filter(|sampled| sampled.abi == ABI_64)?;
        let values = sampled
            .iter()
            .filter_map(|(index, value)| Some((*cpu.numbers.get(index as usize)?, value)));
        Self::new(cpu, values, [sample.user_stack.unwrap_or_default(), &[]])
    }

    pub fn of_companion(cpu: &'static Architecture, companion: &Companion<'a>) -> Option<Self> {
        let is_known = |&(number, _): &(usize, u64)| {
            companion.flags & LACKS_REGISTERS == 0
                || [cpu.stack, cpu.instruction].contains(&number)
                || number == cpu.frame && companion.flags & HAS_SCANNED_FRAME != 0
        };
        Self::new(
            cpu,
            cpu.saved.iter().copied().zip(companion.registers.iter()).filter(is_known),
            [companion.stack, companion.outer_stack],
        )
    }

    pub fn instruction(&self) -> u64 {
        self.registers.get(self.cpu.instruction).unwrap_or(0)
    }

    pub fn with_instruction(mut self, instruction: u64) -> Self {
        self.registers.set(self.cpu.instruction, Some(instruction));
        self
    }

    /// The same stack, from a frame further out.
    pub fn from(&self, at: &Position) -> Self {
        let (cpu, mut registers) = (self.cpu, Registers::NONE);
        registers.set(cpu.instruction, Some(at.instruction));
        registers.set(cpu.stack, Some(at.stack));
        registers.set(cpu.frame, Some(at.frame));
        cpu.link.inspect(|&link| registers.set(link, at.link));
        Self { registers, is_interrupted: at.is_interrupted, ..*self }
    }
}

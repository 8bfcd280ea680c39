//! As much of what machine code does as it takes to follow a stack through it.

mod arm64;
mod x86;

/// By its DWARF number.
pub type Register = u16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86,
    Arm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// `to = from + offset`
    Copy {
        to: Register,
        from: Register,
        offset: i64,
    },
    /// `to = from + sign * other`
    Sum {
        to: Register,
        from: Register,
        other: Register,
        sign: i64,
    },
    Constant {
        to: Register,
        value: i64,
    },
    Load {
        to: Register,
        base: Register,
        offset: i64,
    },
    Store {
        from: Register,
        base: Register,
        offset: i64,
    },
    /// It gets a value that we do not follow.
    Clobber(Register),
}

/// Where execution goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Jump(u64),
    /// There, or at the next instruction.
    Branch(u64),
    /// Through a register: to a `switch`'s case, or as a tail call.
    IndirectJump,
    /// The target is known if the call is direct.
    Call(Option<u64>),
    /// A return, or a tail call that is sure to be one.
    Return,
    /// Nowhere, or nowhere that we can tell.
    Stop,
}

#[derive(Debug)]
pub struct Instruction {
    pub length: u64,
    /// In order. Those of a call or a return on the stack are left out.
    pub effects: Vec<Effect>,
    pub flow: Flow,
}

/// The longest call, on either machine.
pub const CALL_BYTES: u64 = 8;

impl Machine {
    pub fn stack_pointer(self) -> Register {
        if self == Self::X86 { 7 } else { 31 }
    }

    /// Where a function finds its return address, unless that is on the stack.
    pub fn link_register(self) -> Option<Register> {
        (self == Self::Arm).then_some(30)
    }

    /// Those that a function must give back as it got them.
    pub fn callee_saved(self) -> &'static [Register] {
        match self {
            Self::X86 => &[3, 6, 12, 13, 14, 15],
            Self::Arm => &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29],
        }
    }

    /// The first instruction of `code`, which lies at `address`.
    pub fn decode(self, code: &[u8], address: u64) -> Option<Instruction> {
        match self {
            Self::X86 => x86::decode(code, address),
            Self::Arm => Some(arm64::decode(u32::from_le_bytes(*code.first_chunk()?), address)),
        }
    }

    /// The call that `code` ends in, if it may. `end` is the address after it.
    pub fn call_before(self, code: &[u8], end: u64) -> Option<Flow> {
        // On x86 the direct call is tried first, since its operand can look like a shorter one.
        let lengths: &[usize] = if self == Self::X86 { &[5, 2, 3, 4, 6, 7] } else { &[4] };
        lengths.iter().find_map(|&length| {
            let bytes = code.get(code.len().checked_sub(length)?..)?;
            let found = self.decode(bytes, end.wrapping_sub(length as u64))?;
            (found.length == length as u64 && matches!(found.flow, Flow::Call(_)))
                .then_some(found.flow)
        })
    }

    pub fn has_system_call(self, code: &[u8]) -> bool {
        let instruction: &[u8] = if self == Self::X86 { b"\x0f\x05" } else { b"\x01\0\0\xd4" };
        code.windows(instruction.len()).any(|bytes| bytes == instruction)
    }

    /// The addresses that `code` calls, or takes as it would a function's.
    pub fn functions_used(self, code: &[u8], address: u64) -> Vec<u64> {
        match self {
            Self::X86 => x86::functions_used(code, address),
            Self::Arm => arm64::functions_used(code, address),
        }
    }
}

//! The registers that unwinding needs to know of.

use super::Step;
use cgperf_symbols::{CfaRule, RegisterRule, Rules};

pub const REGISTERS: usize = 33;

/// Registers go by their DWARF numbers.
pub struct Architecture {
    /// For each register in perf's order.
    pub(super) numbers: &'static [usize],
    /// For each word of the kernel's `pt_regs`.
    pub(super) saved: &'static [usize],
    pub(super) stack: usize,
    pub(super) frame: usize,
    pub(super) instruction: usize,
    pub(super) link: Option<usize>,
    /// Where a signal frame has its registers, and which they are.
    pub(super) signal_context: (u64, &'static [usize]),
    /// Pointer authentication signs the other bits of a return address.
    pub(super) address_bits: u64,
}

const UNUSED: usize = REGISTERS - 1;
const X86_64: Architecture = Architecture {
    numbers: &[
        0, 3, 2, 1, 4, 5, 6, 7, 16, UNUSED, UNUSED, UNUSED, UNUSED, UNUSED, UNUSED, UNUSED, 8, 9,
        10, 11, 12, 13, 14, 15,
    ],
    saved: &[15, 14, 13, 12, 6, 3, 11, 10, 9, 8, 0, 2, 1, 4, 5, UNUSED, 16, UNUSED, UNUSED, 7],
    stack: 7,
    frame: 6,
    instruction: 16,
    link: None,
    signal_context: (40, &[8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16]),
    address_bits: u64::MAX,
};
const IN_ORDER: &[usize] = &[
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
    26, 27, 28, 29, 30, 31, 32,
];
const ARM64: Architecture = Architecture {
    numbers: IN_ORDER,
    saved: IN_ORDER,
    stack: 31,
    frame: 29,
    instruction: 32,
    link: Some(30),
    signal_context: (312, IN_ORDER),
    address_bits: (1 << 48) - 1,
};

impl Architecture {
    /// `name` is what `uname -m` prints.
    pub fn of(name: &str) -> Option<&'static Self> {
        match name {
            "x86_64" => Some(&X86_64),
            "aarch64" | "arm64" => Some(&ARM64),
            _ => None,
        }
    }

    fn index_in_saved(&self, number: usize) -> usize {
        self.saved.iter().position(|&saved| saved == number).unwrap_or(0)
    }

    /// These three are indexes among a companion's registers.
    pub fn saved_stack_pointer(&self) -> usize {
        self.index_in_saved(self.stack)
    }

    pub fn saved_frame_pointer(&self) -> usize {
        self.index_in_saved(self.frame)
    }

    pub fn saved_instruction(&self) -> usize {
        self.index_in_saved(self.instruction)
    }

    /// Where the frame pointer points, from the canonical frame address, if the rules keep one.
    pub(super) fn frame_record(&self, rules: &Rules) -> Option<i64> {
        let is_kept = self.link.is_some()
            || matches!(rules.frame, CfaRule::Register(register, _) if usize::from(register) == self.frame);
        rules.registers.iter().find_map(|(register, rule)| match rule {
            RegisterRule::StoredAt(CfaRule::FromFrame(offset))
                if is_kept && usize::from(*register) == self.frame =>
            {
                Some(*offset)
            }
            _ => None,
        })
    }

    pub(super) fn keeps_frame_pointer(&self, step: &Step) -> bool {
        match step {
            Step::Rules(rules) => self.frame_record(rules).is_some(),
            // These show only that it is saved where a frame record has it.
            Step::Inferred(rules) => {
                let saved = rules
                    .registers
                    .iter()
                    .find(|(register, _)| usize::from(*register) == self.frame);
                saved.is_some_and(|(_, it)| {
                    self.link.is_some() || *it == RegisterRule::StoredAt(CfaRule::FromFrame(-16))
                })
            }
            other => matches!(other, Step::FramePointer | Step::GoFrame),
        }
    }
}

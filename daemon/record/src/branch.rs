//! The last branches that a CPU took before a sample.

use crate::Address;
use crate::cursor::{Cursor, DecodeError, Words};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub from: Address,
    pub to: Address,
    pub flags: u64,
    /// The packed branch counters.
    pub counters: Option<u64>,
}

const KINDS: [&str; 15] = [
    "unknown",
    "cond",
    "uncond",
    "ind",
    "call",
    "ind_call",
    "ret",
    "syscall",
    "sysret",
    "cond_call",
    "cond_ret",
    "eret",
    "irq",
    "serror",
    "no_tx",
];
const EXTENDED_KINDS: [&str; 8] =
    ["fault_algn", "fault_data", "fault_inst", "arch_1", "arch_2", "arch_3", "arch_4", "arch_5"];

impl Branch {
    /// Some PMUs pad their stacks with these.
    pub fn is_blank(self) -> bool {
        self.from.0 == 0 && self.to.0 == 0
    }

    /// AMD's LBR also records branches that were only speculated, and never ran.
    pub fn is_on_wrong_path(self) -> bool {
        self.flags >> 24 & 3 == 1
    }

    /// `None` where the PMU did not say.
    pub fn mispredicted(self) -> Option<bool> {
        (self.flags & 3 != 0).then_some(self.flags & 1 != 0)
    }

    pub fn in_transaction(self) -> bool {
        self.flags >> 2 & 1 == 1
    }

    pub fn aborted(self) -> bool {
        self.flags >> 3 & 1 == 1
    }

    /// Since the branch before this one.
    pub fn cycles(self) -> Option<u16> {
        Some((self.flags >> 4) as u16).filter(|&cycles| cycles > 0)
    }

    pub fn kind(self) -> Option<&'static str> {
        match (self.flags >> 20 & 15) as usize {
            0 => None,
            15 => EXTENDED_KINDS.get((self.flags >> 26 & 15) as usize).copied(),
            kind => KINDS.get(kind).copied(),
        }
    }

    pub fn speculation(self) -> Option<&'static str> {
        [None, Some("wrong_path"), Some("non_speculative"), Some("correct_path")]
            [(self.flags >> 24 & 3) as usize]
    }

    pub fn privilege(self) -> Option<&'static str> {
        let level = (self.flags >> 30 & 7) as usize;
        ["user", "kernel", "hypervisor"].get(level.checked_sub(1)?).copied()
    }
}

/// How a PMU packs its branch counters into a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BranchCounters {
    slots: u32,
    width: u32,
}

impl BranchCounters {
    /// From the capabilities `branch_counter_nr` and `branch_counter_width`.
    pub fn from_caps<'a>(cap: impl Fn(&str) -> Option<&'a String>) -> Option<Self> {
        let number = |name| cap(name)?.trim().parse::<u32>().ok().filter(|&number| number > 0);
        let (slots, width) = (number("branch_counter_nr")?, number("branch_counter_width")?);
        (slots.checked_mul(width)? <= u64::BITS).then_some(Self { slots, width })
    }

    pub fn slots(self) -> usize {
        self.slots as usize
    }

    pub fn width(self) -> u32 {
        self.width
    }

    /// Each slot's count, and whether it is at its maximum and so means "at least".
    pub fn unpack(self, word: u64) -> impl Iterator<Item = (u64, bool)> {
        let maximum = u64::MAX >> (u64::BITS - self.width);
        let counts = (0..self.slots).map(move |slot| word >> (slot * self.width) & maximum);
        counts.map(move |count| (count, count == maximum))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BranchStack<'a> {
    pub hardware_index: Option<u64>,
    entries: Words<'a>,
    counters: Words<'a>,
}

impl<'a> BranchStack<'a> {
    /// `index_when_empty` settles an ambiguity: the kernel omits the index when the driver gave
    /// no stack, and writes it when the driver gave an empty one.
    pub(crate) fn take(
        cursor: &mut Cursor<'a>,
        filter: crate::BranchFilter,
        index_when_empty: bool,
    ) -> Result<Self, DecodeError> {
        let count = cursor.u64()?;
        let indexed = filter.contains(crate::BranchFilter::HW_INDEX);
        let counted = filter.contains(crate::BranchFilter::COUNTERS);
        Ok(Self {
            hardware_index: cursor.u64_if(indexed && (count > 0 || index_when_empty))?,
            entries: cursor.words(count.saturating_mul(3))?,
            counters: cursor.words(if counted { count } else { 0 })?,
        })
    }

    /// Newest first.
    pub fn iter(self) -> impl ExactSizeIterator<Item = Branch> + 'a {
        (0..self.entries.len() / 3).map(move |index| {
            let word = |at| self.entries.get(index * 3 + at).unwrap_or_default();
            let counters = self.counters.get(index);
            Branch { from: Address(word(0)), to: Address(word(1)), flags: word(2), counters }
        })
    }
}

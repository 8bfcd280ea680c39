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

//! Rewriting a sample that has a copy of the user stack.

use std::ops::Range;

use crate::{Attr, RawRecord, Sample, SampleFields as F, Words};

impl F {
    /// The last field of a sample. No AUX data is ever asked for, so it is one word of 0.
    ///
    /// Once an exiting thread has let go of its memory, some kernels, such as Debian's 6.1, write
    /// one word too many for its empty stack copy. That pushes the last word out of the record,
    /// which without this field would be the cgroup.
    pub const SPARE_WORD: Self = Self::AUX;
}

/// Where a field is in its record, from the word that starts it.
fn span(record: &[u8], part: &[u8]) -> Option<Range<usize>> {
    let start = part.as_ptr().addr().checked_sub(record.as_ptr().addr())?;
    Some(start.checked_sub(8)?..start + part.len()).filter(|span| span.end <= record.len())
}

/// Appends `record` with each span, in order, replaced by its parts.
fn splice<'p>(
    record: &[u8],
    changes: impl IntoIterator<Item = (Range<usize>, &'p [&'p [u8]])>,
    out: &mut Vec<u8>,
) {
    let (start, mut at) = (out.len(), 0);
    for (span, parts) in changes {
        out.extend_from_slice(&record[at..span.start]);
        parts.iter().for_each(|part| out.extend_from_slice(part));
        at = span.end;
    }
    out.extend_from_slice(&record[at..]);
    let size = (out.len() - start) as u16;
    out[start + 6..start + 8].copy_from_slice(&size.to_le_bytes());
}

impl RawRecord<'_> {
    /// Appends a sample that has a [`crate::DecodeError::StrayWord`] as other kernels write it: with
    /// neither user registers nor a stack copy, and with each later field in its place.
    pub fn write_realigned(self, attr: &Attr, rest: usize, out: &mut Vec<u8>) -> Option<()> {
        let (record, word) = (self.bytes(), size_of::<u64>());
        let stray_word = record.len().checked_sub(rest)?;
        // Before it come the registers' ABI, their values, and the size of the copy.
        let words_before = attr.user_registers.count_ones() as usize + 2;
        let registers = stray_word.checked_sub(word * words_before)?;
        let (no_registers_or_copy, spare_word): ([&[u8]; 1], [&[u8]; 1]) = ([&[0; 16]], [&[0; 8]]);
        let changes = [
            (registers..stray_word + word, &no_registers_or_copy[..]),
            (record.len()..record.len(), &spare_word[..]),
        ];
        splice(record, changes, out);
        Some(())
    }
}

impl Sample<'_> {
    fn stack_span(&self, record: &[u8]) -> Option<Range<usize>> {
        let start = span(record, self.user_stack?)?.start;
        let size = Words::new(&record[start..]).get(0)? as usize;
        Some(start..start + 8 + if size > 0 { size + 8 } else { 0 })
    }

    /// Appends `raw`, which this was parsed from, without the unused part of its stack copy.
    pub fn write_trimmed(&self, raw: RawRecord<'_>, out: &mut Vec<u8>) {
        let valid = self.user_stack.unwrap_or_default();
        // A size of 0 could be taken for the kernel's, which a stray word may follow.
        let size = valid.len().next_multiple_of(8).max(8);
        let parts: [&[u8]; 4] =
            [&size.to_le_bytes(), valid, &[0; 8][..size - valid.len()], &valid.len().to_le_bytes()];
        let span = self.stack_span(raw.bytes()).filter(|span| span.len() > size + 16);
        splice(raw.bytes(), span.map(|span| (span, &parts[..])), out);
    }

    /// Likewise, with `chain` for its call chain and without the `discarded` fields.
    pub fn write_unwound(&self, raw: RawRecord<'_>, chain: &[u8], discarded: F, out: &mut Vec<u8>) {
        let (record, parts): (_, [&[u8]; 2]) =
            (raw.bytes(), [&(chain.len() / 8).to_le_bytes(), chain]);
        let registers = self.user_registers.filter(|_| discarded.contains(F::REGS_USER));
        let spare_word = self.aux.filter(|_| discarded.contains(F::SPARE_WORD));
        let changes = [
            self.call_chain
                .and_then(|old| span(record, old.0.as_bytes()))
                .map(|span| (span, &parts[..])),
            registers
                .and_then(|old| span(record, old.values.as_bytes()))
                .map(|span| (span, &[][..])),
            self.stack_span(record).map(|span| (span, &[][..])),
            spare_word.and_then(|old| span(record, old)).map(|span| (span, &[][..])),
        ];
        splice(record, changes.into_iter().flatten(), out);
    }
}

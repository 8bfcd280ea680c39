//! From an offset in code to a character of the source.

use crate::cache::Positions;

/// V8's `SourcePosition`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct SourcePosition(pub u64);

impl SourcePosition {
    /// How many characters into its script it is.
    pub fn character(self) -> Option<u32> {
        let is_in_script = self.0 & 1 == 0;
        ((self.0 >> 1) as u32 & 0x3fff_ffff).checked_sub(1).filter(|_| is_in_script)
    }

    /// The inlined call that it is in.
    pub fn inlining(self) -> Option<usize> {
        ((self.0 >> 31) as usize & 0xffff).checked_sub(1)
    }
}

/// Seven bits a byte.
fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let number = bytes.split_off(..length)?.iter().rev();
    Some(number.fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

/// Each entry has the changes of the offset, above some flags, and of the position. The table of
/// bytecode starts at -1, for the function's entry.
pub(super) fn decode(mut table: &[u8], flags: u32, first_offset: i64) -> Positions<SourcePosition> {
    let (mut offset, mut position, mut entries) = (first_offset, 0_u64, Vec::new());
    while let Some((step, change)) = take_number(&mut table).zip(take_number(&mut table)) {
        offset = offset.saturating_add((step >> flags) as i64);
        // The sign is in the lowest bit.
        position = position.wrapping_add(change >> 1 ^ (change & 1).wrapping_neg());
        entries.push((offset.clamp(0, u32::MAX.into()) as u32, SourcePosition(position)));
    }
    entries.shrink_to_fit();
    Positions(entries)
}

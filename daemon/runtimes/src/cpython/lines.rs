//! The three encodings of a code object's table of lines.

use crate::cache::Positions;

/// By the bytecode's offset in bytes. Code without a line has that of the code before it.
pub(super) fn decode(minor: u8, table: &[u8], first_line: u32) -> Positions<u32> {
    let mut lines = Positions(vec![(0, first_line)]);
    let mut add = |offset, line| {
        if lines.0.last().is_some_and(|&(_, last)| last != line) {
            lines.0.push((offset, line));
        }
    };
    let (mut offset, mut line) = (0_u32, first_line);
    if minor >= 11 {
        // Only the first byte of an entry has its top bit set.
        for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
            line = line.wrapping_add_signed(line_change(entry));
            add(offset, line);
            offset += 2 * (u32::from(entry[0] & 7) + 1);
        }
    } else {
        for &[length, change] in table.as_chunks().0 {
            const NO_LINE: i8 = -128;
            if minor == 9 || change as i8 != NO_LINE {
                line = line.wrapping_add_signed((change as i8).into());
            }
            // In 3.9 a change comes after its stretch of code, and in 3.10 before it.
            add(offset + if minor == 9 { length.into() } else { 0 }, line);
            offset += u32::from(length);
        }
    }
    lines.0.shrink_to_fit();
    lines
}

fn line_change(entry: &[u8]) -> i32 {
    match entry[0] >> 3 & 15 {
        code @ 10..=12 => i32::from(code) - 10,
        13 | 14 => {
            // Six bits a byte, with the sign in the lowest.
            let mut value = 0_u32;
            for (index, byte) in entry[1..].iter().take(5).enumerate() {
                value |= u32::from(byte & 63) << (6 * index);
                if byte & 64 == 0 {
                    break;
                }
            }
            if value & 1 == 1 { -((value >> 1) as i32) } else { (value >> 1) as i32 }
        }
        _ => 0,
    }
}

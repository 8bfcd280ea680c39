//! HotSpot's compressed numbers.

use crate::cache::Positions;

pub(super) struct Stream<'a> {
    pub bytes: &'a [u8],
    /// From JDK 20, no number has a zero byte.
    pub avoids_zero: bool,
}

impl Stream<'_> {
    /// Up to five bytes. One from 192 on says that more follow, which weigh 64 times as much.
    pub fn number(&mut self) -> Option<u32> {
        let mut sum = 0_u32;
        for index in 0..5 {
            let byte = u32::from(*self.bytes.split_off_first()?);
            sum = sum.wrapping_add(byte.checked_sub(self.avoids_zero.into())? << (6 * index));
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    fn signed_number(&mut self) -> Option<i32> {
        self.number().map(|number| (number >> 1) as i32 ^ -((number & 1) as i32))
    }

    /// A method's lines by the index of the bytecode. `None` if the bytes end before the table does.
    pub fn lines(mut self) -> Option<Positions<u32>> {
        let (mut index, mut line, mut entries) = (0_u32, 0_u32, Vec::new());
        loop {
            let (further, lower) = match *self.bytes.split_off_first()? {
                0 => break,
                0xff => (self.signed_number()?, self.signed_number()?),
                both => ((both >> 3).into(), (both & 7).into()),
            };
            (index, line) = (index.wrapping_add_signed(further), line.wrapping_add_signed(lower));
            entries.push((index, line));
        }
        entries.sort_by_key(|&(index, _)| index);
        entries.shrink_to_fit();
        Some(Positions(entries))
    }
}

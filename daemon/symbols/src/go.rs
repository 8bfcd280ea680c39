//! Source lines from the `.gopclntab` of Go 1.20 and later, which `go build -pgo` needs.

use cgperf_record::SourceLine;

use crate::table::name_at;

const MAGIC: u32 = 0xffff_fff1;
// Words of a function's record.
const FILE_TABLE: usize = 5;
const LINE_TABLE: usize = 6;
const TABLE_COUNT: usize = 7;
const UNIT: usize = 8;
const START_LINE: usize = 9;
const INLINE_TABLE: usize = 13;

#[derive(Debug)]
pub struct GoLines {
    table: Box<[u8]>,
    /// The address of `runtime.text`, from which the table counts.
    text: u64,
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_le_bytes)
}

fn varint(bytes: &mut impl Iterator<Item = u8>) -> Option<u32> {
    let mut value = 0;
    for shift in (0..u32::BITS).step_by(7) {
        let byte = bytes.next()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

impl GoLines {
    pub fn new(table: &[u8], text: u64) -> Option<Self> {
        let is_64_bit = table.get(7) == Some(&8);
        (word(table, 0)? == MAGIC && is_64_bit).then(|| Self { table: table.into(), text })
    }

    pub fn bytes(&self) -> usize {
        self.table.len()
    }

    /// The part of the table that the header's 64-bit field `index` points to.
    fn part(&self, index: usize) -> Option<&[u8]> {
        self.table.get(word(&self.table, 2 * index)? as usize..)
    }

    /// Steps through a table of value and address differences, up to `target` bytes in.
    fn value_at(&self, table: u32, target: u32) -> Option<u32> {
        let mut bytes = self.part(7)?.get(table as usize..).filter(|_| table != 0)?.iter().copied();
        let (instruction_bytes, mut value, mut reached) = (*self.table.get(6)?, -1_i32, 0_u32);
        loop {
            let step = varint(&mut bytes).filter(|&step| step != 0 || reached == 0)?;
            value = value.wrapping_add((step >> 1) as i32 ^ -((step & 1) as i32));
            reached =
                reached.checked_add(varint(&mut bytes)?.checked_mul(instruction_bytes.into())?)?;
            if target < reached {
                return value.try_into().ok();
            }
        }
    }

    pub fn line_at(&self, address: u64) -> Option<SourceLine> {
        let target = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let functions = self.part(8)?;
        let index = functions.as_chunks::<8>().0.get(..word(&self.table, 2)? as usize)?;
        let after = index.partition_point(|entry| word(entry, 0) <= Some(target));
        let entry = index.get(after.checked_sub(1)?)?;
        let function = functions.get(word(entry, 1)? as usize..)?;
        let inside = target.checked_sub(word(entry, 0)?)?;
        let at = |table, inside| self.value_at(word(function, table)?, inside);
        // The line of inlined code is in another function, so it says nothing about this one.
        let inlined = word(function, TABLE_COUNT)? > 2 && at(INLINE_TABLE, inside).is_some();
        let file = word(function, UNIT)?.checked_add(at(FILE_TABLE, 0)?)?;
        let file = name_at(self.part(6)?, word(self.part(5)?, file as usize)?);
        Some(SourceLine {
            file: String::from_utf8_lossy(file).into(),
            line: at(LINE_TABLE, inside).filter(|_| !inlined).unwrap_or(0),
            function_line: word(function, START_LINE)?,
        })
    }
}

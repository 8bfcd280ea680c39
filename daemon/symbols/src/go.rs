//! Names, lines and frame sizes from the `.gopclntab` of Go 1.18 and later, which stripping keeps.

use cgperf_record::{SourceLine, Words};

use crate::binary::{Binary, Section};
use crate::table::name_at;

const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;
// Words of a function's record.
const NAME: usize = 1;
const FRAME_TABLE: usize = 4;
const FILE_TABLE: usize = 5;
const LINE_TABLE: usize = 6;
const TABLE_COUNT: usize = 7;
const UNIT: usize = 8;
const START_LINE: usize = 9;
const INLINE_TABLE: usize = 13;

#[derive(Debug)]
pub struct GoTable {
    table: Vec<u8>,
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

impl GoTable {
    pub fn section_in(binary: &Binary) -> Option<&Section> {
        binary.section(".gopclntab").or_else(|| binary.section(".data.rel.ro.gopclntab"))
    }

    pub fn read(binary: &Binary, section: &Section) -> Option<Self> {
        const TEXT_IN_MODULE: usize = 22;
        let table = binary.read(section)?;
        let address =
            |bytes: &[u8], index| Words::new(bytes).get(index).filter(|&address| address != 0);
        // Go 1.26 moved it out of the table's header.
        let text = address(&table, 3)
            .or_else(|| address(&binary.read_small(".go.module")?, TEXT_IN_MODULE));
        // An outside linker puts the C library's start-up code first.
        let first = binary.section(".text").filter(|_| binary.section(".init").is_none());
        Self::new(table, text.or(first.map(|section| section.addresses.start))?)
    }

    pub fn new(table: Vec<u8>, text: u64) -> Option<Self> {
        let is_64_bit = table.get(7) == Some(&8);
        (matches!(word(&table, 0)?, GO_1_18 | GO_1_20) && is_64_bit).then_some(Self { table, text })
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

    pub fn function_at(&self, address: u64) -> Option<GoFunction<'_>> {
        let target = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let functions = self.part(8)?;
        // The index ends in an entry for the end of the last function.
        let index = functions.as_chunks::<8>().0.get(..=word(&self.table, 2)? as usize)?;
        let after = Some(index.partition_point(|entry| word(entry, 0) <= Some(target)))
            .filter(|&after| after < index.len())?;
        let entry = index.get(after.checked_sub(1)?)?;
        Some(GoFunction {
            table: self,
            record: functions.get(word(entry, 1)? as usize..)?,
            inside: target.checked_sub(word(entry, 0)?)?,
        })
    }
}

/// A function, at one of its addresses.
pub struct GoFunction<'a> {
    table: &'a GoTable,
    record: &'a [u8],
    inside: u32,
}

impl<'a> GoFunction<'a> {
    fn value(&self, table: usize, inside: u32) -> Option<u32> {
        self.table.value_at(word(self.record, table)?, inside)
    }

    pub fn name(&self) -> &'a [u8] {
        self.table
            .part(4)
            .zip(word(self.record, NAME))
            .map_or(&[], |(names, at)| name_at(names, at))
    }

    /// Whether it has made a frame by this address.
    pub fn has_frame(&self) -> bool {
        self.value(FRAME_TABLE, self.inside) != Some(0)
    }

    pub fn line(&self) -> Option<SourceLine> {
        let has_start = word(&self.table.table, 0)? == GO_1_20;
        // The line of inlined code is in another function, so it says nothing about this one.
        let inlined = word(self.record, TABLE_COUNT)? > 2
            && self.value(INLINE_TABLE - usize::from(!has_start), self.inside).is_some();
        let file = word(self.record, UNIT)?.checked_add(self.value(FILE_TABLE, 0)?)?;
        let file = name_at(self.table.part(6)?, word(self.table.part(5)?, file as usize)?);
        Some(SourceLine {
            file: String::from_utf8_lossy(file).into(),
            line: self.value(LINE_TABLE, self.inside).filter(|_| !inlined).unwrap_or(0),
            function_line: if has_start { word(self.record, START_LINE)? } else { 0 },
        })
    }
}

//! Names, lines and frame sizes from the `.gopclntab` of Go 1.18 and later, which stripping keeps.

mod inlines;
mod module;

use cgperf_record::SourceLine;

pub use inlines::GoInlines;

use crate::Missing;
use crate::binary::Binary;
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
/// Its last byte counts the function's data. Before Go 1.20 it has the start line's place.
const FLAGS: usize = 10;
// Among the tables that follow the flags, and among the data that follow those.
const INLINE_TABLE: u32 = 2;
const INLINE_TREE: u32 = 3;

#[derive(Debug)]
pub struct GoTable {
    table: Vec<u8>,
    /// The address of `runtime.text`, from which the table counts.
    text: u64,
    function_data_candidates: Vec<u64>,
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
    pub fn read(binary: &Binary, room: u64) -> Result<Self, Missing> {
        let module::Found { table, text, function_data_candidates } = module::find(binary, room)?;
        Ok(Self { function_data_candidates, ..Self::new(table, text).ok_or(Missing::Absent)? })
    }

    pub fn new(table: Vec<u8>, text: u64) -> Option<Self> {
        let is_known = matches!(word(&table, 0)?, GO_1_18 | GO_1_20) && table.get(7) == Some(&8);
        is_known.then_some(Self { table, text, function_data_candidates: Vec::new() })
    }

    fn has_start_lines(&self) -> bool {
        word(&self.table, 0) == Some(GO_1_20)
    }

    fn names(&self) -> Option<&[u8]> {
        self.part(4)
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

    /// Each function's start and where its record is, and a last entry for the end of the last.
    fn index(&self) -> Option<&[[u8; 8]]> {
        self.part(8)?.as_chunks().0.get(..=word(&self.table, 2)? as usize)
    }

    fn function(&self, entry: &[u8; 8], inside: u32) -> Option<GoFunction<'_>> {
        Some(GoFunction {
            table: self,
            record: self.part(8)?.get(word(entry, 1)? as usize..)?,
            inside,
        })
    }

    fn functions(&self) -> impl Iterator<Item = GoFunction<'_>> {
        let entries = self.index().and_then(<[_]>::split_last).map_or(&[][..], |(_, rest)| rest);
        entries.iter().filter_map(|entry| self.function(entry, 0))
    }

    pub fn function_at(&self, address: u64) -> Option<GoFunction<'_>> {
        let (target, index) = (u32::try_from(address.checked_sub(self.text)?).ok()?, self.index()?);
        let after = Some(index.partition_point(|entry| word(entry, 0) <= Some(target)))
            .filter(|&after| after < index.len())?;
        let entry = index.get(after.checked_sub(1)?)?;
        self.function(entry, target.checked_sub(word(entry, 0)?)?)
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
            .names()
            .zip(word(self.record, NAME))
            .map_or(&[], |(names, at)| name_at(names, at))
    }

    /// Whether it has made a frame by this address.
    pub fn has_frame(&self) -> bool {
        self.value(FRAME_TABLE, self.inside) != Some(0)
    }

    /// How far into it the address is.
    pub fn inside(&self) -> u64 {
        self.inside.into()
    }

    fn flags_word(&self) -> usize {
        FLAGS - usize::from(!self.table.has_start_lines())
    }

    /// Which entry of its tree the code at `inside` is from, if that was inlined.
    fn inline_index(&self, inside: u32) -> Option<u32> {
        word(self.record, TABLE_COUNT).filter(|&count| count > INLINE_TABLE)?;
        self.value(self.flags_word() + 1 + INLINE_TABLE as usize, inside)
    }

    /// Where among the functions' data its tree of inlined calls is.
    fn inline_tree(&self) -> Option<u32> {
        word(self.record, self.flags_word()).filter(|flags| flags >> 24 > INLINE_TREE)?;
        let first = self.flags_word() + 1 + word(self.record, TABLE_COUNT)? as usize;
        word(self.record, first + INLINE_TREE as usize).filter(|&offset| offset != u32::MAX)
    }

    fn source_at(&self, inside: u32) -> Option<SourceLine> {
        let file = word(self.record, UNIT)?.checked_add(self.value(FILE_TABLE, inside)?)?;
        let file = name_at(self.table.part(6)?, word(self.table.part(5)?, file as usize)?);
        Some(SourceLine {
            file: String::from_utf8_lossy(file).into(),
            line: self.value(LINE_TABLE, inside)?,
            function_line: if self.table.has_start_lines() {
                word(self.record, START_LINE)?
            } else {
                0
            },
        })
    }

    /// The line of inlined code is in another function, so there it has none.
    pub fn line(&self) -> Option<SourceLine> {
        match self.inline_index(self.inside) {
            Some(_) => Some(SourceLine { line: 0, ..self.source_at(0)? }),
            None => self.source_at(self.inside),
        }
    }
}

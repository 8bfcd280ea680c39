//! A file's machine code, read a page at a time.

use std::ops::Range;

use hashbrown::HashMap;

use crate::Missing;
use crate::binary::{Binary, Segment, file_range};
use crate::instructions::{CALL_BYTES, Flow, Instruction, Machine};

const PAGE_BYTES: u64 = 4096;
const LONGEST_INSTRUCTION: u64 = 15;

/// Gives the bytes in a range of the file.
pub type ReadFile<'a> = &'a dyn Fn(Range<u64>) -> Option<Vec<u8>>;

pub struct Text<'a> {
    pub machine: Machine,
    read_file: ReadFile<'a>,
    segments: &'a [Segment],
    pages: HashMap<u64, Vec<u8>>,
}

impl<'a> Text<'a> {
    pub fn new(machine: Machine, read_file: ReadFile<'a>, segments: &'a [Segment]) -> Self {
        Self { machine, read_file, segments, pages: HashMap::new() }
    }

    /// Up to `size` bytes from `start`, or from its segment's start if `inside` lies in a later one.
    fn read(&self, start: u64, size: u64, inside: u64) -> Option<(u64, Vec<u8>)> {
        let segment = self.segments.iter().find(|it| it.offset_of(inside).is_some())?;
        let first = start.max(segment.address);
        let place = file_range(self.segments, first, size.checked_sub(first - start)?)?;
        Some((first, (self.read_file)(place)?))
    }

    pub fn around(&self, address: u64, reach: u64) -> Vec<u8> {
        let start = address.saturating_sub(reach);
        self.read(start, 2 * reach, address).map_or(Vec::new(), |(_, bytes)| bytes)
    }

    pub fn instruction_at(&mut self, address: u64) -> Option<Instruction> {
        let segment = self.segments.iter().find(|it| it.offset_of(address).is_some())?;
        let start = (address - address % PAGE_BYTES).max(segment.address);
        let read = || {
            (self.read_file)(file_range(self.segments, start, PAGE_BYTES + LONGEST_INSTRUCTION)?)
        };
        let page = self.pages.entry(start).or_insert_with(|| read().unwrap_or_default());
        self.machine.decode(page.get((address - start) as usize..)?, address)
    }

    /// The call that would return to `address`. It is an error if the code cannot be read.
    pub fn call_before(&self, address: u64) -> Result<Option<Flow>, Missing> {
        let start = address.saturating_sub(CALL_BYTES);
        let (_, code) =
            self.read(start, address - start, address.wrapping_sub(1)).ok_or(Missing::Absent)?;
        Ok(self.machine.call_before(&code, address))
    }
}

/// Where functions start in code that has neither symbols nor unwind tables, by what it calls.
pub struct CalledFunctions(Vec<u64>);

impl CalledFunctions {
    /// Returns them with their size.
    pub fn read(binary: &Binary) -> Result<(Self, usize), Missing> {
        const MAX_CODE_BYTES: u64 = 16 << 20;
        let (machine, text) =
            binary.machine().zip(binary.section(".text")).ok_or(Missing::Absent)?;
        if binary.size_of(text) > MAX_CODE_BYTES {
            return Err(Missing::TooLarge);
        }
        let code = binary.read(text).ok_or(Missing::Absent)?;
        let mut starts = machine.functions_used(&code, text.addresses.start);
        starts.retain(|start| text.addresses.contains(start));
        starts.extend([text.addresses.start, text.addresses.end]);
        starts.sort_unstable();
        starts.dedup();
        starts.shrink_to_fit();
        let size = size_of_val(&starts[..]);
        Ok((Self(starts), size))
    }

    pub fn start_of(&self, address: u64) -> Option<u64> {
        let after = self.0.partition_point(|&start| start <= address);
        self.0[..after].last().copied().filter(|_| after < self.0.len())
    }
}

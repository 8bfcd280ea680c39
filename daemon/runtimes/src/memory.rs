//! Bounded reads of a process's memory.

use std::cell::Cell;

/// For one batch of questions. Beyond these, frames are unverified.
const MAX_READS: usize = 100_000;
const MAX_BYTES: usize = 96 << 20;

pub trait Memory {
    /// Fills all of `into`, or returns `None`. It may block.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;

    /// Whether a read has found the process gone. What was learnt of it then stays true.
    fn is_gone(&self) -> bool;
}

pub(crate) struct Reader<'a> {
    memory: &'a dyn Memory,
    reads: Cell<usize>,
    bytes: Cell<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, reads: Cell::new(0), bytes: Cell::new(0) }
    }

    pub fn is_gone(&self) -> bool {
        self.memory.is_gone()
    }

    pub fn bytes(&self, address: u64, size: usize) -> Option<Bytes> {
        self.reads.set(self.reads.get() + 1);
        self.bytes.set(self.bytes.get().saturating_add(size));
        if self.reads.get() > MAX_READS || self.bytes.get() > MAX_BYTES || address >> 56 != 0 {
            return None;
        }
        let mut bytes = vec![0; size];
        self.memory.read(address, &mut bytes).map(|()| Bytes(bytes))
    }

    /// At least `least` bytes, and up to `most` as far as their page goes.
    pub fn bytes_up_to(&self, address: u64, least: usize, most: usize) -> Option<Bytes> {
        let left_in_page = 4096 - address as usize % 4096;
        self.bytes(address, most).or_else(|| self.bytes(address, left_in_page.clamp(least, most)))
    }

    /// An unsigned field of `width` bytes.
    pub fn number(&self, object: u64, offset: usize, width: usize) -> Option<u64> {
        self.bytes(object.checked_add(offset as u64)?, width)?.number(0, width)
    }

    pub fn word(&self, object: u64, offset: usize) -> Option<u64> {
        self.number(object, offset, 8)
    }

    /// The start of a string that ends in a NUL.
    pub fn c_string(&self, address: u64) -> Option<String> {
        let bytes = self.bytes_up_to(address, 1, 96)?;
        Some(String::from_utf8_lossy(bytes.0.split(|&byte| byte == 0).next()?).into())
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Bytes(pub Vec<u8>);

pub(crate) fn number_in(bytes: &[u8], offset: usize, width: usize) -> Option<u64> {
    let field = bytes.get(offset..)?.get(..width)?;
    Some(field.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

impl Bytes {
    pub fn number(&self, offset: usize, width: usize) -> Option<u64> {
        number_in(&self.0, offset, width)
    }

    pub fn word(&self, offset: usize) -> Option<u64> {
        self.number(offset, 8)
    }

    pub fn u32(&self, offset: usize) -> Option<u32> {
        self.number(offset, 4).map(|number| number as u32)
    }

    /// As characters of `width` bytes each.
    pub fn text(&self, width: usize) -> String {
        let units = self.0.chunks_exact(width).filter_map(|unit| number_in(unit, 0, width));
        if width == 2 {
            return String::from_utf16_lossy(&units.map(|unit| unit as u16).collect::<Vec<_>>());
        }
        units.map(|unit| char::from_u32(unit as u32).unwrap_or('\u{fffd}')).collect()
    }
}

//! The packet grammar. Input may stop and go on at any byte.

use super::{Operation, SpeRecord};
use crate::{Address, Tid};

/// An alignment packet.
const LONGEST_PACKET: usize = 16;
const ADDRESS_BITS: u64 = (1 << 56) - 1;

#[derive(Clone, Debug, Default)]
pub struct Decoder {
    /// Bytes that start no packet, and packets that say something this decoder has no name for.
    pub unknown: u64,
    /// Records that never came to their end.
    pub partial: u64,
    record: SpeRecord,
    /// The start of a packet whose end is still to come.
    held: Vec<u8>,
    position: u64,
}

#[inline(always)]
fn little_endian(payload: &[u8]) -> u64 {
    match *payload {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => payload.first_chunk().copied().map_or(0, u64::from_le_bytes),
    }
}

/// The top byte says at which level the code ran, and the kernel's addresses have it all set.
fn code_address(payload: u64) -> (Address, bool) {
    let (non_secure, level) = (payload >> 63 == 1, payload >> 61 & 3);
    let top = if non_secure && matches!(level, 1 | 2) { !ADDRESS_BITS } else { 0 };
    (Address(payload & ADDRESS_BITS | top), level > 0)
}

/// The top byte is a tag.
fn data_address(payload: u64) -> Address {
    Address(payload & ADDRESS_BITS | if payload >> 52 & 0xf == 0xf { !ADDRESS_BITS } else { 0 })
}

impl Decoder {
    pub fn feed(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&SpeRecord)) {
        if !self.held.is_empty() {
            let (mut joined, earlier) = (std::mem::take(&mut self.held), self.position);
            let held = joined.len();
            joined.extend(bytes.iter().take(LONGEST_PACKET));
            let left = self.packets(&joined, &mut emit);
            match ((self.position - earlier) as usize).checked_sub(held) {
                Some(taken) => bytes = &bytes[taken..],
                None => return self.held.extend(left),
            }
        }
        let left = self.packets(bytes, &mut emit);
        self.held.extend(left);
    }

    /// For a gap in the input, or its end.
    pub fn cut(&mut self) {
        self.partial += u64::from(self.record != SpeRecord::default() || !self.held.is_empty());
        (self.record, self.held, self.position) = Default::default();
    }

    /// Returns what is left after the last whole packet.
    fn packets<'a>(&mut self, mut bytes: &'a [u8], emit: &mut impl FnMut(&SpeRecord)) -> &'a [u8] {
        while let Some(size) = self.packet(bytes, emit) {
            self.position += size as u64;
            bytes = &bytes[size..];
        }
        bytes
    }

    /// Returns the packet's size, or `None` if it is not whole yet.
    #[inline(always)]
    fn packet(&mut self, bytes: &[u8], emit: &mut impl FnMut(&SpeRecord)) -> Option<usize> {
        let (header, start, high_index) = match *bytes.first()? {
            0x00 => return Some(1),
            0x01 => {
                emit(&std::mem::take(&mut self.record));
                return Some(1);
            }
            prefix @ 0x20..=0x23 => match *bytes.get(1)? {
                0x00 => {
                    let alignment = 2 << (prefix & 3);
                    return Some((alignment - self.position % alignment) as usize)
                        .filter(|&size| size <= bytes.len());
                }
                header @ (0xb0..=0xb7 | 0x98..=0x9f) => (header, 2, (prefix & 3) * 8),
                _ => (prefix, 1, 0),
            },
            header => (header, 1, 0),
        };
        if !matches!(header, 0x71 | 0x64..=0x67 | 0x48..=0x4b | 0xb0..=0xb7 | 0x98..=0x9f)
            && header & 0xce != 0x42
        {
            self.unknown += 1;
            return Some(1);
        }
        let end = start + (1 << (header >> 4 & 3));
        let (payload, index) = (little_endian(bytes.get(start..end)?), high_index + (header & 7));
        match header {
            0x71 => {
                emit(&SpeRecord { timestamp: Some(payload), ..std::mem::take(&mut self.record) })
            }
            0x64..=0x67 => self.record.context = Some(Tid(payload as u32)),
            0x48..=0x4b => {
                self.record.operation =
                    Some(Operation { class: header & 3, subclass: payload as u8 })
            }
            0xb0..=0xb7 => self.address(index, payload),
            0x98..=0x9f => match self.record.latencies.get_mut(usize::from(index)) {
                Some(latency) => *latency = Some(payload as u16),
                None => self.unknown += 1,
            },
            _ if header & 1 == 0 => self.record.events = payload,
            _ => self.record.source = Some(payload),
        }
        Some(end)
    }

    #[inline(always)]
    fn address(&mut self, index: u8, payload: u64) {
        match index {
            0 => {
                // A record has one instruction, so the previous record has lost its end.
                if self.record.instruction.is_some() {
                    self.partial += 1;
                    self.record = SpeRecord::default();
                }
                let (address, in_kernel) = code_address(payload);
                (self.record.instruction, self.record.in_kernel) = (Some(address), in_kernel);
            }
            1 => self.record.target = Some(code_address(payload).0),
            2 => self.record.address = Some(data_address(payload)),
            3 => self.record.physical_address = Some(payload & ADDRESS_BITS),
            // The target of the branch before, which says nothing of this operation.
            4 => {}
            _ => self.unknown += 1,
        }
    }
}

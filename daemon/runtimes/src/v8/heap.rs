//! Objects of V8's heap. A pointer to one is its address plus 1, or plus 3 if it is weak.

use hashbrown::HashMap;

use crate::memory::{Bytes, Reader};

const INSTANCE_TYPE: usize = 12;
const FIRST_OTHER_THAN_STRING: u16 = 128;
const MAX_MAPS: usize = 1024;
const MAX_ARRAY_BYTES: usize = 1 << 20;
const MAX_CHARACTERS: usize = 512;
/// Of strings that are made of other strings.
const MAX_PARTS: usize = 32;

/// Where an array or a flat string has its items.
pub(super) const ITEMS: usize = 16;

/// A small integer is the upper half of its word.
pub(super) fn small_integer(word: u64) -> Option<u32> {
    (word as u32 == 0).then_some((word >> 32) as u32)
}

/// Characters that lie one after the other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Characters {
    pub address: u64,
    pub count: usize,
    pub width: usize,
}

enum Text {
    Flat(Characters),
    Joined(u64, u64),
    Slice { whole: u64, start: usize, count: usize },
}

/// The instance types of maps. Those that we meet are in read-only memory, and never move.
#[derive(Default)]
pub(super) struct Maps(HashMap<u64, u16>);

pub(super) struct Heap<'a> {
    pub reader: &'a Reader<'a>,
    pub maps: &'a mut Maps,
}

impl Heap<'_> {
    pub fn type_of_map(&mut self, map: u64) -> Option<u16> {
        if let Some(&known) = self.maps.0.get(&map) {
            return Some(known);
        }
        let address = (map & 7 == 1).then_some(map & !7)?;
        let found = self.reader.number(address, INSTANCE_TYPE, 2)? as u16;
        if self.maps.0.len() >= MAX_MAPS {
            self.maps.0.clear();
        }
        self.maps.0.insert(map, found);
        Some(found)
    }

    /// Its type and its first bytes, of which the end may be missing at the end of a page.
    pub fn object(&mut self, pointer: u64, size: usize) -> Option<(u16, Bytes)> {
        let address = (pointer & 5 == 1).then_some(pointer & !7)?;
        let bytes = self.reader.bytes_up_to(address, 8, size)?;
        Some((self.type_of_map(bytes.word(0)?)?, bytes))
    }

    pub fn object_of(&mut self, wanted: u16, pointer: u64, size: usize) -> Option<Bytes> {
        self.object(pointer, size).filter(|(found, _)| *found == wanted).map(|(_, bytes)| bytes)
    }

    /// The items of an array, each of `width` bytes, up to `most`.
    pub fn items(&mut self, pointer: u64, width: usize, most: usize) -> Option<Bytes> {
        let (_, header) = self.object(pointer, ITEMS)?;
        let count = (small_integer(header.word(8)?)? as usize).min(most);
        let size = Some(count * width).filter(|&size| size <= MAX_ARRAY_BYTES)?;
        self.reader.bytes((pointer & !7) + ITEMS as u64, size)
    }

    fn text(&mut self, pointer: u64) -> Option<Text> {
        const IS_ONE_BYTE: u16 = 8;
        const HAS_NO_POINTER: u16 = 16;
        let (kind, string) = self.object(pointer, 32)?;
        let count = string.u32(12).filter(|_| kind < FIRST_OTHER_THAN_STRING)? as usize;
        let flat = |address| {
            let width = if kind & IS_ONE_BYTE == 0 { 2 } else { 1 };
            Text::Flat(Characters { address, count, width })
        };
        Some(match kind & 7 {
            0 => flat((pointer & !7) + ITEMS as u64),
            1 => Text::Joined(string.word(16)?, string.word(24)?),
            2 if kind & HAS_NO_POINTER == 0 => flat(string.word(24)?),
            3 => {
                let start = small_integer(string.word(24)?)? as usize;
                Text::Slice { whole: string.word(16)?, start, count }
            }
            5 => Text::Slice { whole: string.word(16)?, start: 0, count },
            _ => return None,
        })
    }

    /// `None` for what is no string.
    pub fn characters(&mut self, pointer: u64) -> Option<Vec<Characters>> {
        let (mut pending, mut parts) = (vec![(pointer, 0, usize::MAX)], Vec::new());
        for _ in 0..MAX_PARTS {
            let Some((pointer, skipped, most)) = pending.pop() else { return Some(parts) };
            match self.text(pointer)? {
                Text::Flat(all) => parts.push(Characters {
                    address: all.address.checked_add((skipped * all.width) as u64)?,
                    count: all.count.checked_sub(skipped)?.min(most),
                    ..all
                }),
                // Only flat strings are sliced.
                Text::Joined(first, second) => {
                    pending.extend([(second, 0, most), (first, 0, most)])
                }
                Text::Slice { whole, start, count } => {
                    pending.push((whole, skipped + start, count.min(most)))
                }
            }
        }
        None
    }

    /// The start of a string.
    pub fn string(&mut self, pointer: u64) -> Option<String> {
        let (mut text, mut left) = (String::new(), MAX_CHARACTERS);
        for Characters { address, count, width } in self.characters(pointer)? {
            text += &self.reader.bytes(address, count.min(left) * width)?.text(width);
            left -= count.min(left);
        }
        Some(text)
    }
}

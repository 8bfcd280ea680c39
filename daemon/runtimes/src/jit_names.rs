//! The two formats in which runtimes name the code that they make: perf maps and jitdump.

use std::collections::BTreeMap;
use std::sync::Arc;

use cgperf_record::Words;
use cgperf_symbols::{name_at, shorten};

/// Of a name in a jitdump, as far as it is read.
const MAX_NAME_BYTES: usize = 16 << 10;
const ENTRY_BYTES: usize = 96;
const DUMP_MAGIC: &[u8; 4] = b"DTiJ";

/// A later function replaces those that it overlaps.
#[derive(Debug, Default)]
pub struct JitFunctions {
    by_start: BTreeMap<u64, (u64, Arc<str>)>,
    bytes: usize,
    /// The most that `bytes` may come to.
    pub room: usize,
    /// Some function was left out for want of room.
    pub is_full: bool,
}

impl JitFunctions {
    pub fn with_room(room: usize) -> Self {
        Self { room, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn insert(&mut self, start: u64, size: u64, name: Arc<str>) {
        let end = start.saturating_add(size);
        while let Some((&old, _)) =
            self.by_start.range(..end).next_back().filter(|(_, (old_end, _))| *old_end > start)
        {
            self.bytes -=
                self.by_start.remove(&old).map_or(0, |(_, name)| ENTRY_BYTES + name.len());
        }
        let fits = self.bytes + ENTRY_BYTES + name.len() <= self.room;
        self.is_full |= !fits;
        if fits && end > start {
            self.bytes += ENTRY_BYTES + name.len();
            self.by_start.insert(start, (end, name));
        }
    }

    pub fn name(&self, address: u64) -> Option<&Arc<str>> {
        self.by_start
            .range(..=address)
            .next_back()
            .filter(|(_, (end, _))| address < *end)
            .map(|(_, (_, name))| name)
    }

    fn text(name: &[u8]) -> Arc<str> {
        shorten(String::from_utf8_lossy(name).into_owned()).into()
    }

    /// Reads lines of `START SIZE name`, and returns how many bytes were whole lines.
    pub fn add_map(&mut self, bytes: &[u8]) -> u64 {
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        for line in bytes[..whole].split(|&byte| byte == b'\n') {
            let mut parts = line.trim_ascii().splitn(3, |&byte| byte == b' ');
            let mut hex = || {
                u64::from_str_radix(
                    std::str::from_utf8(parts.next()?).ok()?.trim_start_matches("0x"),
                    16,
                )
                .ok()
            };
            if let (Some(start), Some(size), Some(name)) = (hex(), hex(), parts.next()) {
                self.insert(start, size, Self::text(name));
            }
        }
        whole as u64
    }

    /// Reads jitdump records, and returns how far they reach. The code in one need not be there.
    pub fn add_dump(&mut self, bytes: &[u8]) -> u64 {
        const LOAD: u32 = 0;
        const MOVE: u32 = 1;
        let mut at = 0;
        while let Some(record) = bytes.get(at..)
            && let Some(header) = Words::new(record).get(0)
        {
            let size = if record.starts_with(DUMP_MAGIC) {
                Words::new(record).get(1).unwrap_or(0) as u32
            } else {
                (header >> 32) as u32
            } as usize;
            let Some(record) = record.get(..size.min(56 + MAX_NAME_BYTES)).filter(|_| size >= 16)
            else {
                break;
            };
            let word = |index| Words::new(record).get(index).unwrap_or(0);
            match header as u32 {
                LOAD => self.insert(word(4), word(5), Self::text(name_at(record, 56))),
                MOVE => self
                    .name(word(4))
                    .cloned()
                    .into_iter()
                    .for_each(|name| self.insert(word(5), word(6), name)),
                _ => {}
            }
            at += size;
        }
        at as u64
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

        #[test]
        fn the_latest_function_at_an_address_names_it(functions in vec((0..60_u64, 0..9_u64), 0..12), address in 0..70_u64, junk in vec(any::<u8>(), 0..80)) {
            let (mut map, mut dump) = (Vec::new(), [*b"DTiJ\x01\0\0\0", 40_u64.to_le_bytes(), [0; 8], [0; 8], [0; 8]].concat());
            for (index, (start, size)) in functions.iter().enumerate() {
                map.extend(format!("{start:#x} {size:x} f {index:05}\r\n").bytes());
                dump.extend([64 << 32, 0, 0, *start, *start, *size, 0].map(u64::to_le_bytes).concat());
                dump.extend(format!("f {index:05}\0").bytes());
            }
            let (mut of_map, mut of_dump) = (JitFunctions::with_room(1 << 20), JitFunctions::with_room(1 << 20));
            prop_assert_eq!([of_map.add_map(&map), of_dump.add_dump(&dump)], [map.len() as u64, dump.len() as u64]);
            let latest = functions.iter().rposition(|(start, size)| (*start..start + size).contains(&address)).map(|index| format!("f {index:05}"));
            prop_assert!(of_map.name(address).is_none_or(|name| Some(&**name) == latest.as_deref()));
            prop_assert!(of_map.name(address).is_some() || functions.last().is_none_or(|(start, size)| !(*start..start + size).contains(&address)));
            prop_assert_eq!(of_map.name(address), of_dump.name(address));
            let _ = (of_map.add_map(&junk), of_dump.add_dump(&junk));
        }
    }
}

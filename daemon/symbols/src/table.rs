//! Names for address ranges.

use crate::packed_names::{NamePacker, PackedNames};

/// As it is read from its source.
#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    pub start: u64,
    /// 0 where the source does not say.
    pub size: u64,
    /// Where its NUL-terminated name starts in the strings.
    pub name: u32,
    /// Among symbols at one address the lowest wins: 0 global, 1 local, 2 weak, and from 3 likewise
    /// for a label.
    pub rank: u8,
    /// Its size is the source's, and not a guess from the next symbol.
    pub is_sized: bool,
}

impl Symbol {
    /// The rank of a global symbol without a type, as assembly has unless it says `.type`.
    pub const LABEL: u8 = 3;

    pub fn new(start: u64, size: u64, name: u32, rank: u8) -> Self {
        Self { start, size, name, rank, is_sized: size > 0 }
    }
}

/// As it is kept.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub start: u64,
    /// With [`Self::SIZED`].
    size: u32,
    name: u32,
}

impl Entry {
    const SIZED: u32 = 1 << 31;

    /// Otherwise it is taken to reach the next symbol, and may end sooner.
    pub fn is_sized(self) -> bool {
        self.size & Self::SIZED != 0
    }
}

#[derive(Debug, Default)]
pub struct SymbolTable {
    entries: Vec<Entry>,
    names: PackedNames,
}

/// Every symbol could point at one endless string.
const MAX_NAME_BYTES: usize = 64 << 10;

pub fn name_at(strings: &[u8], offset: u32) -> &[u8] {
    let rest = strings.get(offset as usize..).unwrap_or_default();
    let rest = &rest[..rest.len().min(MAX_NAME_BYTES)];
    std::ffi::CStr::from_bytes_until_nul(rest).map_or(rest, std::ffi::CStr::to_bytes)
}

impl SymbolTable {
    /// A symbol without a size runs to the next one, but not past what `limit` gives for it.
    pub fn new(
        mut symbols: Vec<Symbol>,
        strings: &[u8],
        limit: impl Fn(u64) -> Option<u64>,
    ) -> Self {
        // The choice among aliases is perf's, so that reports can be compared.
        let preference = |symbol: &Symbol| {
            let name = name_at(strings, symbol.name);
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            (symbol.size == 0, symbol.rank, underscores, std::cmp::Reverse(name.len()))
        };
        symbols
            .sort_by(|a, b| a.start.cmp(&b.start).then_with(|| preference(a).cmp(&preference(b))));
        symbols.dedup_by_key(|symbol| symbol.start);
        // A label within a function is a place in it, and no function of its own.
        let mut covered_until = 0;
        symbols.retain(|symbol| {
            let is_inside = symbol.start < covered_until;
            covered_until = covered_until.max(symbol.start.saturating_add(symbol.size));
            !is_inside || symbol.is_sized
        });
        let mut next_start = u64::MAX;
        for symbol in symbols.iter_mut().rev() {
            if symbol.size == 0 {
                symbol.size = limit(symbol.start)
                    .map_or(0, |end| end.min(next_start).saturating_sub(symbol.start));
            }
            next_start = symbol.start;
        }
        symbols.retain(|symbol| symbol.size > 0);
        Self::pack(&symbols, strings)
    }

    fn pack(symbols: &[Symbol], strings: &[u8]) -> Self {
        // Names can share their bytes, but only a hostile file's share this many.
        let most_bytes = (4 * strings.len() + MAX_NAME_BYTES).min(1 << 31);
        let mut names = NamePacker::default();
        let mut entries = Vec::with_capacity(symbols.len());
        for symbol in symbols {
            if names.size() > most_bytes {
                break;
            }
            let size = symbol.size.min(u64::from(!Entry::SIZED)) as u32;
            entries.push(Entry {
                start: symbol.start,
                size: if symbol.is_sized { size | Entry::SIZED } else { size },
                name: names.add(name_at(strings, symbol.name)),
            });
        }
        Self { entries, names: names.finish() }
    }

    pub fn find(&self, address: u64) -> Option<Entry> {
        let earlier = &self.entries[..self.entries.partition_point(|it| it.start <= address)];
        let entry = *earlier.last()?;
        (address - entry.start < u64::from(entry.size & !Entry::SIZED)).then_some(entry)
    }

    /// Where the addresses that find it end.
    pub fn end_of(&self, entry: Entry) -> u64 {
        let next = self.entries.get(self.entries.partition_point(|it| it.start <= entry.start));
        let end = entry.start.saturating_add((entry.size & !Entry::SIZED).into());
        next.map_or(end, |next| end.min(next.start))
    }

    pub fn name(&self, entry: Entry) -> Vec<u8> {
        self.names.get(entry.name)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.entries[..]) + self.names.bytes()
    }
}

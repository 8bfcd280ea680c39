//! `perf_mem_data_src`: what a memory access was, and where its data came from.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataSource(pub u64);

/// A run of bits in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BitField {
    pub shift: u32,
    pub width: u32,
}

impl BitField {
    pub const fn new(shift: u32, width: u32) -> Self {
        Self { shift, width }
    }

    pub fn mask(self) -> u64 {
        u64::MAX >> (u64::BITS - self.width)
    }

    pub fn of(self, word: u64) -> u64 {
        word >> self.shift & self.mask()
    }
}

pub const OPERATION: BitField = BitField::new(0, 5);
pub const LEGACY_LEVEL: BitField = BitField::new(5, 14);
pub const SNOOP: BitField = BitField::new(19, 5);
pub const LOCK: BitField = BitField::new(24, 2);
pub const TLB: BitField = BitField::new(26, 7);
pub const LEVEL: BitField = BitField::new(33, 4);
pub const REMOTE: BitField = BitField::new(37, 1);
pub const EXTENDED_SNOOP: BitField = BitField::new(38, 2);
pub const BLOCKED: BitField = BitField::new(40, 3);
pub const HOPS: BitField = BitField::new(43, 3);

/// The kernel's names for the values of each field, which the filter language shares.
pub type Names = &'static [(&'static str, u64)];

pub const OPERATIONS: Names = &[("na", 1), ("load", 2), ("store", 4), ("pfetch", 8), ("exec", 16)];
pub const LEVELS: Names = &[
    ("l1", 1),
    ("l2", 2),
    ("l3", 3),
    ("l4", 4),
    ("l2_mhb", 5),
    ("msc", 6),
    ("uncached", 8),
    ("cxl", 9),
    ("io", 10),
    ("any_cache", 11),
    ("lfb", 12),
    ("ram", 13),
    ("pmem", 14),
    ("na", LEVEL_NOT_AVAILABLE),
];
pub const LEVEL_NOT_AVAILABLE: u64 = 15;
/// The extended bits follow the first five.
pub const SNOOPS: Names =
    &[("na", 1), ("none", 2), ("hit", 4), ("miss", 8), ("hitm", 16), ("fwd", 32), ("peer", 64)];
pub const LOCKS: Names = &[("na", 1), ("locked", 2)];
pub const BLOCKS: Names = &[("na", 1), ("by_data", 2), ("by_addr", 4)];
pub const HOP_COUNTS: Names = &[("hops0", 1), ("hops1", 2), ("hops2", 3), ("hops3", 4)];
const TLB_BITS: Names =
    &[("na", 1), ("l1", 8), ("l2", 16), ("walk", 32), ("os", 64), ("hit", 2), ("miss", 4)];
/// Drivers older than the level number set only these.
const LEGACY_LEVELS: Names = &[
    ("l1", 1 << 3),
    ("lfb", 1 << 4),
    ("l2", 1 << 5),
    ("l3", 1 << 6),
    ("ram", 7 << 7),
    ("any_cache", 3 << 10),
    ("io", 1 << 12),
    ("uncached", 1 << 13),
];
pub const LEGACY_HIT: u64 = 1 << 1;
const LEGACY_MISS: u64 = 1 << 2;
const LEGACY_REMOTE: u64 = 0xf << 8;

/// The legacy bits for each level, nearest first, and that level's number.
pub fn legacy_levels() -> impl Iterator<Item = (u64, u64)> {
    LEGACY_LEVELS.iter().filter_map(|(name, bits)| {
        LEVELS.iter().find(|(level, _)| level == name).map(|(_, number)| (*bits, *number))
    })
}

impl DataSource {
    /// The level that had the data, as one of [`LEVELS`].
    pub fn level_number(self) -> u64 {
        let (number, legacy) = (LEVEL.of(self.0), LEGACY_LEVEL.of(self.0));
        if number != 0 && number != LEVEL_NOT_AVAILABLE {
            return number;
        }
        let hit = legacy_levels().find(|(bits, _)| legacy & LEGACY_HIT != 0 && legacy & bits != 0);
        hit.map_or(LEVEL_NOT_AVAILABLE, |(_, number)| number)
    }

    pub fn operation(self) -> String {
        bit_names(OPERATIONS, OPERATION.of(self.0))
    }

    /// Such as `l1`, `remote ram`, or `l3 miss` where all that is known is a level that missed.
    pub fn level(self) -> String {
        let (number, legacy) = (LEVEL.of(self.0), LEGACY_LEVEL.of(self.0));
        let name = match value_name(LEVELS, number) {
            Some(name) if number != LEVEL_NOT_AVAILABLE => name.to_owned(),
            _ => bit_names(LEGACY_LEVELS, legacy),
        };
        let remote = REMOTE.of(self.0) == 1 || legacy & LEGACY_REMOTE != 0;
        let missed = legacy & (LEGACY_HIT | LEGACY_MISS) == LEGACY_MISS;
        format!(
            "{}{name}{}",
            if remote { "remote " } else { "" },
            if missed { " miss" } else { "" }
        )
    }

    pub fn snoop(self) -> String {
        bit_names(SNOOPS, SNOOP.of(self.0) | EXTENDED_SNOOP.of(self.0) << SNOOP.width)
    }

    pub fn tlb(self) -> String {
        bit_names(TLB_BITS, TLB.of(self.0))
    }

    pub fn lock(self) -> String {
        bit_names(LOCKS, LOCK.of(self.0))
    }

    pub fn blocked(self) -> String {
        bit_names(BLOCKS, BLOCKED.of(self.0))
    }

    pub fn hops(self) -> &'static str {
        value_name(HOP_COUNTS, HOPS.of(self.0)).unwrap_or("na")
    }
}

fn value_name(names: Names, value: u64) -> Option<&'static str> {
    names.iter().find(|(_, named)| *named == value).map(|(name, _)| *name)
}

fn bit_names(names: Names, bits: u64) -> String {
    let set = names.iter().filter(|(name, bit)| bits & bit != 0 && *name != "na");
    let set: Vec<_> = set.map(|(name, _)| *name).collect();
    if set.is_empty() { "na".to_owned() } else { set.join("+") }
}

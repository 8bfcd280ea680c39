//! A record's data source as the word that other PMUs report, made as perf makes it.

use super::SpeRecord;
use crate::DataSource;
use crate::data_source::{
    EXTENDED_SNOOP, LEGACY_LEVEL, LEVEL, LEVELS, REMOTE, SNOOP, TLB, legacy_levels,
};

/// The register that says which model a CPU is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Midr(pub u64);

#[derive(Clone, Copy)]
enum Snoop {
    Unknown = 1,
    None = 2,
    Hit = 4,
    Modified = 16,
    /// With the older bits saying "not available".
    Peer = 65,
    PeerModified = 80,
}

/// A code, its level, whether that is on another socket, and what other caches said.
type Codes = &'static [(u64, &'static str, bool, Snoop)];

const NEOVERSE: Codes = &[
    (0, "l1", false, Snoop::None),
    (8, "l2", false, Snoop::None),
    (9, "l2", false, Snoop::Peer),
    (10, "l3", false, Snoop::Peer),
    (11, "l3", false, Snoop::Hit),
    (12, "l3", false, Snoop::Peer),
    (13, "na", true, Snoop::Peer),
    (14, "ram", false, Snoop::None),
];
const AMPERE: Codes = &[
    (0, "l2", false, Snoop::Peer),
    (3, "l3", false, Snoop::Hit),
    (5, "na", true, Snoop::Peer),
    (7, "ram", false, Snoop::None),
    (8, "l1", false, Snoop::None),
    (9, "l2", false, Snoop::None),
];
const HISILICON: Codes = &[
    (0, "l2", false, Snoop::Peer),
    (1, "l2", false, Snoop::PeerModified),
    (2, "l3", false, Snoop::Hit),
    (3, "l3", false, Snoop::Modified),
    (4, "l3", false, Snoop::Peer),
    (5, "l3", false, Snoop::PeerModified),
    (6, "any_cache", true, Snoop::Peer),
    (7, "any_cache", true, Snoop::PeerModified),
    (8, "ram", false, Snoop::None),
    (9, "ram", true, Snoop::None),
    (13, "io", false, Snoop::None),
    (16, "l2", false, Snoop::None),
    (17, "l2", false, Snoop::Modified),
    (18, "l1", false, Snoop::None),
];

impl Midr {
    /// Reads `0x00000000414fd0c1`.
    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok().map(Self)
    }

    fn codes(self) -> Codes {
        match (self.0 >> 24 & 0xff, self.0 >> 4 & 0xfff) {
            (
                0x41,
                0xd0c
                | 0xd40
                | 0xd44
                | 0xd49
                | 0xd4b..=0xd4f
                | 0xd81
                | 0xd82
                | 0xd84
                | 0xd85
                | 0xd87
                | 0xd89,
            ) => NEOVERSE,
            (0xc0, 0xac4) => AMPERE,
            (0x48, 0xd06) => HISILICON,
            _ => &[],
        }
    }
}

/// Without a code that is known, the events tell of the nearest cache that hit or the farthest that missed.
fn level_from_events(events: u64) -> (&'static str, bool) {
    let has = |bit: u32| events >> bit & 1 == 1;
    let caches = [
        ("l1", has(2), has(3)),
        ("lfb", has(22), false),
        ("l2", has(19), has(20)),
        ("l3", has(8), has(9)),
    ];
    let hit = caches.iter().find(|(_, accessed, missed)| *accessed && !missed);
    hit.or(caches.iter().rfind(|(.., missed)| *missed))
        .map_or(("na", false), |(level, _, missed)| (level, *missed))
}

impl SpeRecord {
    /// `None` for an operation that does not access memory.
    pub fn data_source(&self, cpu: Midr) -> Option<DataSource> {
        let (stores, has) = (self.operation?.stores()?, |bit: u32| self.events >> bit & 1 == 1);
        let coded = cpu.codes().iter().find(|(code, ..)| Some(*code) == self.source);
        let ((level, missed), remote, snoop) = match coded {
            _ if stores && !cpu.codes().is_empty() => (("na", false), false, Snoop::Unknown),
            Some(&(_, level, remote, snoop)) => ((level, false), remote, snoop),
            None => (level_from_events(self.events), has(10), Snoop::Unknown),
        };
        let number =
            LEVELS.iter().find(|(name, _)| *name == level).map_or(0, |(_, number)| *number);
        // Where a level has several of the older bits, the lowest is the local one.
        let legacy = legacy_levels()
            .find(|(_, known)| *known == number)
            .map_or(1, |(bits, _)| bits & bits.wrapping_neg() | if missed { 4 } else { 2 });
        let tlb = if has(5) { 32 | 4 } else { u64::from(has(4)) * (32 | 2) };
        // A level that missed did not have the data, which is what the number says.
        let number = if missed { crate::data_source::LEVEL_NOT_AVAILABLE } else { number };
        let snoop = snoop as u64;
        let fields = [
            (LEGACY_LEVEL, legacy),
            (LEVEL, number),
            (REMOTE, remote.into()),
            (SNOOP, snoop & 31),
            (EXTENDED_SNOOP, snoop >> 5),
            (TLB, tlb),
        ];
        Some(DataSource(
            fields.iter().fold(if stores { 4 } else { 2 }, |word, (field, value)| {
                word | value << field.shift
            }),
        ))
    }
}

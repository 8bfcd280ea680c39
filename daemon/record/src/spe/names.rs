//! What a record's events and operation are called.

use crate::data_source::Names;

pub const EVENTS: Names = &[
    ("exception_gen", 1 << 0),
    ("retired", 1 << 1),
    ("l1d_access", 1 << 2),
    ("l1d_refill", 1 << 3),
    ("tlb_access", 1 << 4),
    ("tlb_walk", 1 << 5),
    ("not_taken", 1 << 6),
    ("mispredicted", 1 << 7),
    ("llc_access", 1 << 8),
    ("llc_miss", 1 << 9),
    ("remote_access", 1 << 10),
    ("alignment", 1 << 11),
    ("late_prefetch", 1 << 12),
    ("transactional", 1 << 16),
    ("partial_predicate", 1 << 17),
    ("empty_predicate", 1 << 18),
    ("l2d_access", 1 << 19),
    ("l2d_miss", 1 << 20),
    ("cache_modified", 1 << 21),
    ("recently_fetched", 1 << 22),
    ("snooped", 1 << 23),
    ("streaming_sve", 1 << 24),
    ("smcu", 1 << 25),
];

/// A bit that the architecture leaves to each CPU is called by its number.
pub fn event_names(events: u64) -> impl Iterator<Item = String> {
    (0..u64::BITS).filter(move |bit| events >> bit & 1 == 1).map(|bit| {
        let known = EVENTS.iter().find(|(_, mask)| *mask == 1 << bit);
        known.map_or_else(|| format!("bit{bit}"), |(name, _)| (*name).to_owned())
    })
}

macro_rules! traits {
    ($($constant:ident $name:literal $bit:literal),*) => {
        $(const $constant: u64 = 1 << $bit;)*
        /// The first four are the classes, of which an operation has one.
        pub const OPERATION_TRAITS: Names = &[$(($name, $constant)),*];
    };
}

traits!(
    OTHER "other" 0, LOAD "load" 1, STORE "store" 2, BRANCH "branch" 3, GENERAL "general" 4, SIMD "simd" 5, SVE "sve" 6,
    SME "sme" 7, FLOAT "fp" 8, PREDICATED "predicated" 9, GATHER "gather_scatter" 10, ATOMIC "atomic" 11,
    EXCLUSIVE "exclusive" 12, ORDERED "acquire_release" 13, UNSPECIFIED "unspecified" 14, TAG "mte_tag" 15,
    MEMCPY "memcpy" 16, MEMSET "memset" 17, SYSTEM_REGISTER "nv_sysreg" 18, GUARDED "gcs" 19, CONDITIONAL "conditional" 20,
    INDIRECT "indirect" 21, CALL "call" 22, RETURN "return" 23
);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    pub class: u8,
    pub subclass: u8,
}

impl Operation {
    /// Bits of [`OPERATION_TRAITS`].
    pub fn traits(self) -> u64 {
        let (byte, flag) = (
            self.subclass,
            |bit: u8, flag: u64| if self.subclass >> bit & 1 == 1 { flag } else { 0 },
        );
        let memory = if byte & 1 == 1 { STORE } else { LOAD };
        match (self.class, byte) {
            (0, 0..8) => OTHER | flag(0, CONDITIONAL) | flag(1, FLOAT) | flag(2, SIMD),
            (0, _) if byte & 0x89 == 0x08 => OTHER | SVE | flag(1, FLOAT) | flag(2, PREDICATED),
            (0, _) if byte & 0x89 == 0x88 => OTHER | SME | flag(1, FLOAT),
            (1, 0x00 | 0x01) => memory | GENERAL,
            (1, 0x04 | 0x05) => memory | SIMD,
            (1, 0x10 | 0x11) => memory | UNSPECIFIED,
            (1, 0x14 | 0x15) => memory | TAG,
            (1, 0x20 | 0x21) => memory | MEMCPY,
            (1, 0x25) => memory | MEMSET,
            (1, 0x30 | 0x31) => memory | SYSTEM_REGISTER,
            (1, _) if byte & 0xe2 == 0x02 => {
                memory | flag(2, ATOMIC) | flag(3, EXCLUSIVE) | flag(4, ORDERED)
            }
            (1, _) if byte & 0x0a == 0x08 => memory | SVE | flag(2, PREDICATED) | flag(7, GATHER),
            (1, _) if byte & 0xfa == 0x40 => memory | GUARDED,
            (1, _) => memory,
            (2, _) => {
                BRANCH
                    | flag(0, CONDITIONAL)
                    | flag(1, INDIRECT)
                    | flag(2, GUARDED)
                    | [0, CALL, RETURN, 0][usize::from(byte >> 3 & 3)]
            }
            _ => OTHER,
        }
    }

    /// `Some(true)` for a store, and `None` for what does not access memory.
    pub fn stores(self) -> Option<bool> {
        (self.class == 1).then_some(self.subclass & 1 == 1)
    }

    /// Its class, then its other traits.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let traits = self.traits();
        OPERATION_TRAITS.iter().filter(move |(_, bit)| traits & bit != 0).map(|(name, _)| *name)
    }

    pub fn vector_bits(self) -> Option<u32> {
        let (traits, length) = (self.traits(), u32::from(self.subclass >> 4 & 7));
        (traits & SVE != 0)
            .then_some(32 << length)
            .or((traits & SME != 0)
                .then(|| 128 << (2 * length + u32::from(self.subclass >> 2 & 1))))
    }
}

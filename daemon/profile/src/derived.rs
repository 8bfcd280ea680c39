//! Keys that are worked out from others when asked for, so that rows need not store them.

use cgperf_record::DataSource;
use cgperf_record::spe::OPERATION_TRAITS;

use crate::{Key, Value};

const SMALLEST_PAGE: u64 = 4096;
const CACHE_LINE_BYTES: u64 = 64;

/// From the source's word, and the size of the page.
type Derive = fn(u64, u64) -> Value;

fn text(text: String) -> Value {
    Value::Text(text.into())
}

fn traits(bits: u64) -> impl Iterator<Item = &'static str> {
    OPERATION_TRAITS.iter().filter(move |(_, bit)| bits & bit != 0).map(|(name, _)| *name)
}

static DERIVED: [(Key, Key, Derive); 15] = [
    (Key::fixed("page"), Key::ADDRESS, |address, page| Value::Address(address & !(page - 1))),
    (Key::CACHE_LINE, Key::ADDRESS, |address, _| Value::Address(address & !(CACHE_LINE_BYTES - 1))),
    (Key::CACHE_LINE_OFFSET, Key::ADDRESS, |address, _| Value::Number(address % CACHE_LINE_BYTES)),
    (Key::fixed("phys_page"), Key::PHYSICAL_ADDRESS, |address, page| {
        Value::Address(address & !(page - 1))
    }),
    (Key::PHYSICAL_CACHE_LINE, Key::PHYSICAL_ADDRESS, |address, _| {
        Value::Address(address & !(CACHE_LINE_BYTES - 1))
    }),
    (Key::fixed("mem_op"), Key::DATA_SOURCE, |word, _| text(DataSource(word).operation())),
    (Key::fixed("mem_lvl"), Key::DATA_SOURCE, |word, _| text(DataSource(word).level())),
    (Key::fixed("mem_snoop"), Key::DATA_SOURCE, |word, _| text(DataSource(word).snoop())),
    (Key::fixed("mem_dtlb"), Key::DATA_SOURCE, |word, _| text(DataSource(word).tlb())),
    (Key::fixed("mem_lock"), Key::DATA_SOURCE, |word, _| text(DataSource(word).lock())),
    (Key::fixed("mem_blk"), Key::DATA_SOURCE, |word, _| text(DataSource(word).blocked())),
    (Key::fixed("mem_hops"), Key::DATA_SOURCE, |word, _| DataSource(word).hops().into()),
    (Key::SPE_OPERATION, Key::SPE_OPERATION_BITS, |bits, _| {
        traits(bits).next().unwrap_or_default().into()
    }),
    (Key::fixed("spe_subclass"), Key::SPE_OPERATION_BITS, |bits, _| {
        text(traits(bits).collect::<Vec<_>>().join("+"))
    }),
    // A query then gives each bit a row.
    (Key::SPE_EVENT, Key::SPE_EVENT_BITS, |bits, _| Value::Number(bits)),
];

impl Key {
    /// The keys that a profile offers wherever it has this one.
    pub fn derived(&self) -> Vec<Key> {
        DERIVED
            .iter()
            .filter(|(_, source, _)| source == self)
            .map(|(key, ..)| key.clone())
            .collect()
    }

    /// The key that it is worked out from, or else itself.
    pub fn source(&self) -> &Key {
        Derivation::of(self).map_or(self, |derivation| derivation.source)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Derivation {
    source: &'static Key,
    derive: Derive,
}

impl Derivation {
    pub fn of(key: &Key) -> Option<Self> {
        DERIVED
            .iter()
            .find(|(derived, ..)| derived == key)
            .map(|(_, source, derive)| Self { source, derive: *derive })
    }

    pub fn apply(self, source: Value, page_size: Option<&Value>) -> Value {
        let page = match page_size {
            Some(&Value::Number(size)) if size.is_power_of_two() => size,
            _ => SMALLEST_PAGE,
        };
        match source {
            Value::Address(word) | Value::Number(word) => (self.derive)(word, page),
            other => other,
        }
    }
}

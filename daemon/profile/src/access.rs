//! Data addresses and latencies, which nearly every sample has its own of.
//!
//! They refine a profile's rows and have a budget of their own, so that when it runs out the rows
//! themselves lose nothing.

use indexmap::IndexSet;

use crate::{Hasher, Key, Text, Value};

#[derive(Clone, Copy, Debug, Default)]
pub struct Access<'a> {
    pub address: Option<u64>,
    pub physical: Option<u64>,
    pub node: Option<u32>,
    pub mapping: Option<&'a Text>,
    pub variable: Option<&'a Text>,
    pub weights: [Option<u64>; 3],
}

/// A value for each of [`KEYS`], of which text is an index. Its size decides how many fit in a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoredAccess {
    pub row: u32,
    present: u8,
    lost_weights: bool,
    addresses: [u64; 2],
    /// The two texts and the node.
    places: [u32; 3],
    weight: u64,
    /// Only a weight in parts has these.
    minor_weights: [u16; 2],
}

impl std::hash::Hash for StoredAccess {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (
            self.row,
            self.addresses[0],
            self.addresses[1],
            self.weight
                ^ u64::from(self.minor_weights[0]) << 32
                ^ u64::from(self.minor_weights[1]) << 48,
        )
            .hash(state);
    }
}

const KEYS: [&Key; 8] = [
    &Key::ADDRESS,
    &Key::PHYSICAL_ADDRESS,
    &Key::DATA_DSO,
    &Key::DATA_SYMBOL,
    &Key::NUMA_NODE,
    &Key::WEIGHTS[0],
    &Key::WEIGHTS[1],
    &Key::WEIGHTS[2],
];
const FIRST_WEIGHT: usize = 5;

#[derive(Clone, Debug, Default)]
pub(crate) struct Accesses {
    pub stored: IndexSet<StoredAccess, Hasher>,
    /// Laid out as the profile's.
    pub sums: Vec<u64>,
    pub budget: usize,
    names: IndexSet<Text, Hasher>,
    pub bytes: usize,
}

impl Accesses {
    /// Where an access keeps the key, if it does.
    pub fn slot_of(key: &Key) -> Option<usize> {
        KEYS.iter().position(|known| *known == key)
    }

    fn number(&mut self, name: &Text) -> Option<u64> {
        let index = self.names.get_index_of(name).or_else(|| {
            self.bytes += (self.bytes < self.budget).then_some(64 + name.len())?;
            Some(self.names.insert_full(name.clone()).0)
        });
        Some(index? as u64)
    }

    /// Returns its index, and whether it was kept whole. Weights go before addresses do.
    pub fn find_or_add(
        &mut self,
        row: u32,
        access: &Access<'_>,
        stride: usize,
    ) -> Option<(usize, bool)> {
        let mut number =
            |name: Option<&Text>| name.map_or(Some(None), |name| self.number(name).map(Some));
        let ([first, second, third], node) = (access.weights, access.node.map(u64::from));
        let words = [
            access.address,
            access.physical,
            number(access.mapping)?,
            number(access.variable)?,
            node,
            first,
            second,
            third,
        ];
        let present =
            words.iter().zip(0..).map(|(word, slot)| u8::from(word.is_some()) << slot).sum();
        let [address, physical, mapping, variable, node, weight, second, third] =
            words.map(|word| word.unwrap_or(0));
        let (places, minor_weights) = (
            [mapping, variable, node].map(|word| word as u32),
            [second, third].map(|word| word as u16),
        );
        let mut stored = StoredAccess {
            row,
            present,
            lost_weights: false,
            addresses: [address, physical],
            places,
            weight,
            minor_weights,
        };
        let has_weights = present >> FIRST_WEIGHT != 0;
        if let Some(index) =
            self.index_of(stored, if has_weights { self.budget / 2 } else { self.budget }, stride)
        {
            return Some((index, true));
        }
        (stored.weight, stored.minor_weights) = Default::default();
        stored.lost_weights = has_weights;
        Some((self.index_of(stored, self.budget, stride)?, false))
    }

    fn index_of(&mut self, stored: StoredAccess, room: usize, stride: usize) -> Option<usize> {
        if self.bytes >= room {
            return self.stored.get_index_of(&stored);
        }
        let (index, is_new) = self.stored.insert_full(stored);
        if is_new {
            // Growing tables hold up to twice what they use.
            self.bytes += 2 * (size_of::<StoredAccess>() + 16 + 8 * stride);
            self.sums.resize(self.sums.len() + stride, 0);
        }
        Some(index)
    }

    pub fn value(&self, access: &StoredAccess, slot: usize) -> Value {
        let word = match slot {
            0 | 1 => access.addresses[slot],
            2..FIRST_WEIGHT => access.places[slot - 2].into(),
            FIRST_WEIGHT => access.weight,
            _ => access.minor_weights[slot - FIRST_WEIGHT - 1].into(),
        };
        match slot {
            _ if access.present >> slot & 1 == 0 => Value::Absent,
            FIRST_WEIGHT.. if access.lost_weights => Value::OTHER.into(),
            0 | 1 => Value::Address(word),
            2 | 3 => Value::Text(self.names[word as usize].clone()),
            _ => Value::Number(word),
        }
    }
}

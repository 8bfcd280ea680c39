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

/// A word for each of [`KEYS`], of which text is an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoredAccess {
    pub row: u32,
    present: u8,
    lost_weights: bool,
    words: [u64; KEYS.len()],
}

impl std::hash::Hash for StoredAccess {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (
            self.row,
            self.words[0],
            self.words[1],
            self.words[5] ^ self.words[6] << 32 ^ self.words[7] << 48,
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

#[derive(Debug, Default)]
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
        let mut stored = StoredAccess {
            row,
            present,
            lost_weights: false,
            words: words.map(|word| word.unwrap_or(0)),
        };
        let has_weights = present >> FIRST_WEIGHT != 0;
        if let Some(index) =
            self.index_of(stored, if has_weights { self.budget / 2 } else { self.budget }, stride)
        {
            return Some((index, true));
        }
        stored.words[FIRST_WEIGHT..].fill(0);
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
        let word = access.words[slot];
        match slot {
            _ if access.present >> slot & 1 == 0 => Value::Absent,
            FIRST_WEIGHT.. if access.lost_weights => Value::OTHER.into(),
            0 | 1 => Value::Address(word),
            2 | 3 => Value::Text(self.names[word as usize].clone()),
            _ => Value::Number(word),
        }
    }
}

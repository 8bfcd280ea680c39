//! What walkers keep between samples.

use std::collections::BTreeMap;
use std::ops::Range;

/// Counts batches of questions. Code can be replaced, so what is kept of it is checked once in each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Batch(pub u64);

impl Batch {
    /// Once a process is gone nothing can be checked, and only what was checked lately is trusted.
    pub fn is_just_before(self, now: Self) -> bool {
        now.0 - self.0 <= 4
    }
}

/// Pieces of compiled code, by their addresses.
pub(crate) struct CodeMap<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for CodeMap<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> CodeMap<T> {
    pub fn get(&mut self, address: u64) -> Option<&mut T> {
        let (_, (end, code)) = self.0.range_mut(..=address).next_back()?;
        (address < *end).then_some(code)
    }

    pub fn remove(&mut self, range: Range<u64>) {
        while let Some((&start, (end, _))) = self.0.range(..range.end).next_back()
            && *end > range.start
        {
            self.0.remove(&start);
        }
    }

    /// It takes the place of all that it overlaps.
    pub fn insert(&mut self, range: Range<u64>, code: T) {
        self.remove(range.clone());
        self.0.insert(range.start, (range.end, code));
    }
}

/// Source lines or positions, each from some offset in the code on.
#[derive(Default)]
pub(crate) struct Positions<T>(pub Vec<(u32, T)>);

impl<T: Copy> Positions<T> {
    pub fn at(&self, offset: u32) -> Option<T> {
        let after = self.0.partition_point(|&(start, _)| start <= offset);
        Some(self.0[after.checked_sub(1)?].1)
    }

    pub fn bytes(&self) -> usize {
        self.0.capacity() * size_of::<(u32, T)>()
    }
}

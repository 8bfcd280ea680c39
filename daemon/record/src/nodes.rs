//! Which NUMA node holds a physical address.

use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeMap(Vec<(Range<u64>, u32)>);

impl NodeMap {
    /// `blocks` gives each block of memory by its number, with its node.
    pub fn new(block_bytes: u64, blocks: impl IntoIterator<Item = (u64, u32)>) -> Self {
        let mut blocks: Vec<_> = blocks.into_iter().collect();
        blocks.sort_unstable();
        // A block that two nodes share belongs to neither for sure.
        let sure: Vec<_> =
            blocks.chunk_by(|a, b| a.0 == b.0).filter(|same| same.len() == 1).flatten().collect();
        let runs = sure.chunk_by(|a, b| a.0 + 1 == b.0 && a.1 == b.1).filter_map(|run| {
            let (first, node) = *run[0];
            let end = first.checked_add(run.len() as u64)?;
            Some((first.checked_mul(block_bytes)?..end.checked_mul(block_bytes)?, node))
        });
        Self(runs.collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The kernel reports 0 for an address that it could not translate.
    pub fn node_of(&self, physical: u64) -> Option<u32> {
        let (range, node) =
            self.0.get(self.0.partition_point(|(range, _)| range.end <= physical))?;
        (physical != 0 && range.contains(&physical)).then_some(*node)
    }
}

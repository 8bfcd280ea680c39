//! Inputs for profile-guided optimisers. Each describes one build of one file, in the addresses
//! that its consumer expects: with any others, the consumer silently writes an empty profile.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::{Dso, Frame, LinkLayout, Table, Value};

/// What one file executed, by link-time address.
pub struct Execution {
    layout: LinkLayout,
    /// Times taken and times mispredicted.
    branches: BTreeMap<(u64, u64), (u64, u64)>,
    blocks: BTreeMap<(u64, u64), u64>,
    /// Sampled instructions, for want of branch records.
    instructions: BTreeMap<u64, u64>,
}

/// The code that each row's first cell names, and the row's sums.
fn code_rows(table: &Table) -> impl Iterator<Item = (&[std::sync::Arc<Frame>], &crate::Counts)> {
    table.rows.iter().filter_map(|row| match row.cells.first()? {
        Value::Stack(stack) => Some((stack.frames(), &row.own)),
        _ => None,
    })
}

/// Every file in which a row of the table starts, busiest first.
pub fn files(table: &Table) -> Vec<Dso> {
    let mut weights = indexmap::IndexMap::<&Dso, u64, crate::Hasher>::default();
    for (frames, own) in code_rows(table) {
        if let Some(leaf) = frames.first().filter(|leaf| leaf.dso.path.starts_with('/')) {
            *weights.entry(&leaf.dso).or_default() += own.samples;
        }
    }
    weights.sort_by(|_, a, _, b| b.cmp(a));
    weights.into_keys().cloned().collect()
}

impl Execution {
    /// `None` for a file that the daemon could not read.
    fn empty(dso: &Dso) -> Option<Self> {
        let (branches, blocks, instructions) = Default::default();
        Some(Self { layout: dso.layout?, branches, blocks, instructions })
    }

    fn address(&self, frame: &Frame, dso: &Dso) -> Option<u64> {
        let same =
            frame.dso == *dso || dso.build_id.is_some() && frame.dso.build_id == dso.build_id;
        same.then(|| frame.offset.wrapping_add(self.layout.bias))
    }

    fn pair(&self, frames: &[std::sync::Arc<Frame>], dso: &Dso) -> Option<(u64, u64)> {
        Some((self.address(frames.first()?, dso)?, self.address(frames.get(1)?, dso)?))
    }

    /// From tables by `branch` and by `block`.
    pub fn from_branches(dso: &Dso, branches: &Table, blocks: &Table) -> Option<Self> {
        let mut execution = Self::empty(dso)?;
        let missed = branches.events.iter().position(|column| &*column.name == "mispredicted");
        for (frames, own) in code_rows(branches) {
            if let Some(pair) = execution.pair(frames, dso) {
                let (taken, mispredicted) = execution.branches.entry(pair).or_default();
                *taken += own.samples;
                *mispredicted += missed.map_or(0, |column| own.weight(Some(column)));
            }
        }
        for (frames, own) in code_rows(blocks) {
            if let Some(pair) = execution.pair(frames, dso) {
                *execution.blocks.entry(pair).or_default() += own.samples;
            }
        }
        Some(execution)
    }

    /// From a table by `stack`.
    pub fn from_samples(dso: &Dso, stacks: &Table) -> Option<Self> {
        let mut execution = Self::empty(dso)?;
        for (frames, own) in code_rows(stacks).filter(|(_, own)| own.samples > 0) {
            if let Some(address) = frames.first().and_then(|leaf| execution.address(leaf, dso)) {
                *execution.instructions.entry(address).or_default() += own.samples;
            }
        }
        Some(execution)
    }

    pub fn is_empty(&self) -> bool {
        self.branches.is_empty() && self.blocks.is_empty() && self.instructions.is_empty()
    }

    /// For `llvm-profgen --unsymbolized-profile`.
    pub fn write_autofdo(&self, mut out: impl Write) -> io::Result<()> {
        let at = |address: &u64| address.wrapping_sub(self.layout.code_start);
        writeln!(out, "{}", self.blocks.len() + self.instructions.len())?;
        let blocks = self.blocks.iter().map(|((first, last), count)| (first, last, count));
        let lone = self.instructions.iter().map(|(address, count)| (address, address, count));
        for (first, last, count) in blocks.chain(lone) {
            writeln!(out, "{:x}-{:x}:{count}", at(first), at(last))?;
        }
        writeln!(out, "{}", self.branches.len())?;
        (self.branches.iter()).try_for_each(|((from, to), (count, _))| {
            writeln!(out, "{:x}->{:x}:{count}", at(from), at(to))
        })
    }

    /// For `perf2bolt --pa`, with `--ba` too where there are no branches.
    pub fn write_bolt(&self, event: &str, mut out: impl Write) -> io::Result<()> {
        let at = |address: &u64| address.wrapping_sub(self.layout.image_start);
        for ((from, to), (count, mispredicted)) in &self.branches {
            writeln!(out, "B {:x} {:x} {count} {mispredicted}", at(from), at(to))?;
        }
        for ((first, last), count) in &self.blocks {
            writeln!(out, "F {:x} {:x} {count}", at(first), at(last))?;
        }
        if !self.instructions.is_empty() {
            writeln!(out, "E {}", event.replace(|c: char| !c.is_ascii_graphic(), "_"))?;
        }
        (self.instructions.iter())
            .try_for_each(|(address, count)| writeln!(out, "S {:x} {count}", at(address)))
    }
}

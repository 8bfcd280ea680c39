//! The calls that Go's compiler inlined, from each function's tree of them.

use super::{GoFunction, GoTable, word};
use crate::Call;
use crate::Missing;
use crate::binary::Binary;
use crate::demangle::demangle;
use crate::table::name_at;

const MAX_INLINED: usize = 64;
/// A tree does not say how long it is.
const LARGEST_TREE_BYTES: u64 = 256 << 10;
const FUNCTIONS_CHECKED: usize = 64;

struct InlinedCall {
    name: u32,
    /// An offset in the function whose file and line are those of the call.
    parent: u32,
    start_line: u32,
}

impl GoTable {
    fn inlined_call_bytes(&self) -> usize {
        if self.has_start_lines() { 16 } else { 20 }
    }

    fn inlined_call(&self, entry: &[u8]) -> Option<InlinedCall> {
        Some(match self.has_start_lines() {
            true => InlinedCall {
                name: word(entry, 1)?,
                parent: word(entry, 2)?,
                start_line: word(entry, 3)?,
            },
            false => InlinedCall { name: word(entry, 3)?, parent: word(entry, 4)?, start_line: 0 },
        })
    }
}

impl GoFunction<'_> {
    /// Whether its tree's first entry, if it lay at `base`, names a function and a place in this one.
    fn has_tree_at(&self, binary: &Binary, base: u64) -> Option<bool> {
        let address = base.checked_add(self.inline_tree()?.into())?;
        let call = self
            .table
            .inlined_call(&binary.read_at(address, self.table.inlined_call_bytes() as u64)?)?;
        let names = self.table.names()?;
        let starts_name = call.name == 0 || names.get(call.name as usize - 1) == Some(&0);
        Some(
            starts_name
                && name_at(names, call.name).contains(&b'.')
                && call.parent > 0
                && self.source_at(call.parent).is_some(),
        )
    }
}

/// The functions' data, as far as it holds trees.
pub struct GoInlines(Vec<u8>);

impl GoInlines {
    /// Returns them with their size.
    pub fn read(binary: &Binary, table: &GoTable, room: u64) -> Result<(Self, usize), Missing> {
        let with_trees = || table.functions().filter(|function| function.inline_tree().is_some());
        let is_base = |&base: &u64| {
            let checked = with_trees().take(FUNCTIONS_CHECKED);
            let fits: Vec<_> =
                checked.map(|it| it.has_tree_at(binary, base) == Some(true)).collect();
            // A call may be inlined at a function's very start, which looks like no data at all.
            fits.iter().filter(|&&fits| fits).count() * 4 > fits.len() * 3
        };
        let base =
            table.function_data_candidates.iter().copied().find(is_base).ok_or(Missing::Absent)?;
        let last = with_trees().filter_map(|function| function.inline_tree()).max();
        let size = u64::from(last.unwrap_or(0)) + LARGEST_TREE_BYTES;
        if size > room {
            return Err(Missing::TooLarge);
        }
        let data = binary.read_at(base, size).ok_or(Missing::Absent)?;
        let size = data.len();
        Ok((Self(data), size))
    }

    /// Innermost first. The last is the function itself, and has no name.
    pub fn calls_in(&self, function: &GoFunction<'_>) -> Option<Vec<Call>> {
        let (table, mut inside, mut calls) = (function.table, function.inside, Vec::new());
        while let Some(index) = function.inline_index(inside) {
            let entry =
                function.inline_tree()? as usize + index as usize * table.inlined_call_bytes();
            let call =
                table.inlined_call(self.0.get(entry..)?).filter(|_| calls.len() < MAX_INLINED)?;
            let source = function
                .source_at(inside)
                .map(|at| cgperf_record::SourceLine { function_line: call.start_line, ..at });
            calls.push(Call {
                function: Some(demangle(name_at(table.names()?, call.name))),
                source,
            });
            inside = call.parent;
        }
        calls.push(Call { function: None, source: function.source_at(inside) });
        Some(calls)
    }
}

//! Calls, indented under their callers.

use cgperf_profile::export::{Call, CallTree};
use cgperf_profile::{Stack, Table, Value};

use super::Grid;
use crate::arguments::Grouping;

/// Without --limit, lighter calls merge into one line, which is left out if it is as light.
const LEAST_SHARE: f64 = 0.005;
const REST: &str = "(others)";

/// Each stack from its leaf.
fn inverted(table: &Table) -> Table {
    let mut inverted = table.clone();
    for cell in inverted.rows.iter_mut().flat_map(|row| &mut row.cells) {
        if let Value::Stack(stack) = cell {
            *stack = Stack::new(&stack.frames().iter().rev().cloned().collect::<Vec<_>>());
        }
    }
    inverted
}

pub struct Drawing {
    pub lines: Vec<String>,
    /// That of each line below the heading, unless it stands for several.
    pub functions: Vec<Option<String>>,
}

/// Of one table, or of two side by side. With --callers, those are indented under what they call.
pub fn draw(tables: &[&Table], weight: Option<usize>, grouping: &Grouping) -> Drawing {
    let turned: Vec<_> =
        tables.iter().filter(|_| grouping.callers.is_some()).map(|it| inverted(it)).collect();
    let shown =
        tables.iter().enumerate().map(|(side, &table)| (turned.get(side).unwrap_or(table), weight));
    let tree = CallTree::of(&shown.collect::<Vec<_>>());
    let (sums, most) = (
        tree.totals(),
        grouping.limit.map_or_else(|| tree.wider_than(LEAST_SHARE), |rows| rows + 1),
    );
    let share =
        |weights: [u64; 2], side: usize| 100.0 * weights[side] as f64 / sums[side].max(1) as f64;
    let row = |Call { depth, name, totals, own }: Call| {
        let numbers = match tables.len() {
            1 => vec![format!("{:.2}%", share(totals, 0)), format!("{:.2}%", share(own, 0))],
            _ => {
                let [before, after] = [0, 1].map(|side| share(totals, side));
                vec![
                    format!("{before:.2}%"),
                    format!("{after:.2}%"),
                    format!("{:+.2}%", after - before),
                ]
            }
        };
        [numbers, vec![format!("{}{name}", "  ".repeat(depth))]].concat()
    };
    let heading: &[_] = if tables.len() == 1 {
        &["total", "self", "function"]
    } else {
        &["A", "B", "change", "function"]
    };
    let is_shown = |call: &Call| {
        let is_heavy = |side| share(call.totals, side) >= 100.0 * LEAST_SHARE;
        grouping.limit.is_some() || (0..tables.len()).any(is_heavy)
    };
    let pruned = tree.pruned(most, REST);
    let calls: Vec<_> = pruned.calls().into_iter().filter(is_shown).collect();
    let function = |call: &Call| Some(call.name.to_string()).filter(|name| name != REST);
    let functions = calls.iter().map(function).collect();
    let grid = Grid::new(heading, calls.into_iter().map(row));
    Drawing { lines: Grid { right_aligned: heading.len() - 1, ..grid }.lines(false), functions }
}

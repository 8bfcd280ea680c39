//! The web page: as the daemon serves it, or with one profile inside it.

use std::cmp::Reverse;
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::{Value as Json, json};

use super::CallTree;
use crate::{Frame, Hasher, Key, Row, Table, Value, printable};

const MAX_NODES: usize = 16_384;
/// As many as the page lists without a search.
const TOP_FUNCTIONS: usize = 50;
/// Stands for the frames that are too narrow to draw.
const NARROW: &str = "…";

/// The sums of one function.
#[derive(Default)]
struct Function {
    own: u64,
    total: u64,
    /// The last row to add to the total: recursion adds once.
    last_row: usize,
}

fn frames_of(row: &Row) -> impl DoubleEndedIterator<Item = &Arc<Frame>> {
    row.cells
        .iter()
        .flat_map(|cell| if let Value::Stack(stack) = cell { stack.frames() } else { &[] })
}

/// Every stack, merged from its root: for each node its parent, its function and its own weight.
/// Node 0 is the root, and is left out.
fn all_calls(
    table: &Table,
    weight: Option<usize>,
    functions: &IndexMap<&str, Function, Hasher>,
) -> Vec<u64> {
    let mut nodes = IndexMap::<(usize, usize), u64, Hasher>::default();
    for row in table.rows.iter().filter(|row| row.own.weight(weight) > 0) {
        let mut node = 0;
        for function in
            frames_of(row).rev().filter_map(|frame| functions.get_index_of(&*frame.name))
        {
            let entry = nodes.entry((node, function));
            node = entry.index() + 1;
            entry.or_default();
        }
        if node > 0 {
            nodes[node - 1] += row.own.weight(weight);
        }
    }
    nodes
        .into_iter()
        .flat_map(|((parent, function), own)| [parent as u64, function as u64, own])
        .collect()
}

fn functions_in_stacks(table: &Table, weight: Option<usize>) -> IndexMap<&str, Function, Hasher> {
    let mut functions = IndexMap::<&str, Function, Hasher>::default();
    for (number, row) in (1..).zip(&table.rows) {
        for (depth, frame) in frames_of(row).enumerate() {
            let function = functions.entry(&frame.name).or_default();
            if depth == 0 {
                function.own += row.own.weight(weight);
            }
            if std::mem::replace(&mut function.last_row, number) != number {
                function.total += row.own.weight(weight);
            }
        }
    }
    functions
}

fn functions_in_rows(table: &Table, weight: Option<usize>) -> IndexMap<&str, Function, Hasher> {
    let mut functions = IndexMap::default();
    for Row { cells, own, total } in &table.rows {
        if let Some(Value::Text(name)) = cells.first() {
            let total = total.as_ref().unwrap_or(own).weight(weight);
            functions.insert(&**name, Function { own: own.weight(weight), total, last_row: 0 });
        }
    }
    functions
}

/// What the page draws of a table that has stacks. `page.js` describes the fields. A search needs
/// every stack and function, which can be far more than is drawn. `by_function` is for the same
/// samples, where their stacks are not whole.
pub fn view(
    table: &Table,
    by_function: Option<&Table>,
    weight: Option<usize>,
    is_searchable: bool,
) -> Json {
    let mut functions = match by_function {
        Some(exact) => functions_in_rows(exact, weight),
        None => functions_in_stacks(table, weight),
    };
    functions.sort_by_cached_key(|_, function| Reverse((function.own, function.total)));
    let top = functions
        .iter()
        .take(if is_searchable { usize::MAX } else { TOP_FUNCTIONS })
        .map(|(name, function)| json!([printable(name), function.own, function.total]));
    let (names, levels) = CallTree::of(&[(table, weight)]).pruned(MAX_NODES, NARROW).levels();
    let event = weight.and_then(|event| table.events.get(event));
    json!({
        "event": event.map_or("samples", |event| &event.name),
        "is_time": event.is_some_and(|event| event.is_time),
        "functions": top.collect::<Vec<_>>(),
        "names": names,
        "levels": levels,
    "label_levels": table.keys.iter().take_while(|key| **key != Key::STACK).count(),
    "calls": is_searchable.then(|| all_calls(table, weight, &functions)),
    })
}

/// With `null` for its view, the page asks the daemon for one.
pub fn page(view: &Json) -> String {
    // Nothing in a name may close the script element.
    let view = view.to_string().replace('<', "\\u003c");
    include_str!("../../page/page.html")
        .replace("/*STYLE*/", include_str!("../../page/page.css"))
        .replace("/*SCRIPT*/", include_str!("../../page/page.js"))
        .replace("\"VIEW\"", &view)
}

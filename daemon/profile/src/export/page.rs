//! The web page: as the daemon serves it, or with one profile inside it.

use std::cmp::Reverse;

use indexmap::IndexMap;
use serde_json::{Value as Json, json};

use super::CallTree;
use crate::{Hasher, Table, Value, printable};

const MAX_NODES: usize = 16_384;
const MAX_FUNCTIONS: usize = 1000;

/// What the page draws of a table that has stacks. `page.js` describes the fields.
pub fn view(table: &Table, weight: Option<usize>) -> Json {
    // Own weight, total weight, and the last row to add to the total: recursion adds once.
    let mut functions = IndexMap::<&str, (u64, u64, usize), Hasher>::default();
    for (number, row) in (1..).zip(&table.rows) {
        let frames = row
            .cells
            .iter()
            .flat_map(|cell| if let Value::Stack(stack) = cell { stack.frames() } else { &[] });
        for (depth, frame) in frames.enumerate() {
            let (own, total, last) = functions.entry(&frame.name).or_default();
            *own += if depth == 0 { row.own.weight(weight) } else { 0 };
            *total +=
                if std::mem::replace(last, number) == number { 0 } else { row.own.weight(weight) };
        }
    }
    functions.sort_by_cached_key(|_, &(own, total, _)| Reverse((own, total)));
    let top = functions
        .iter()
        .take(MAX_FUNCTIONS)
        .map(|(name, (own, total, _))| json!([printable(name), own, total]));
    let (names, levels) = CallTree::of(&[(table, weight)]).pruned(MAX_NODES).levels();
    let event = weight.and_then(|event| table.events.get(event));
    json!({
        "event": event.map_or("samples", |event| &event.name),
        "is_time": event.is_some_and(|event| event.is_time),
        "functions": top.collect::<Vec<_>>(),
        "names": names,
        "levels": levels,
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

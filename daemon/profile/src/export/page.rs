//! The web page: as the daemon serves it, or with one profile inside it. `page/api.d.ts` has the types of its data.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Map, Value as Json, json};

use crate::{Counts, Event, Frame, Hasher, Row, Table, Text, Value, printable};

/// Each comes after those that it imports.
const MODULES: [&str; 12] = [
    include_str!("../../page/dom.js"),
    include_str!("../../page/state.js"),
    include_str!("../../page/daemon.js"),
    include_str!("../../page/tree.js"),
    include_str!("../../page/flame.js"),
    include_str!("../../page/functions.js"),
    include_str!("../../page/timeline.js"),
    include_str!("../../page/heat.js"),
    include_str!("../../page/profile.js"),
    include_str!("../../page/choices.js"),
    include_str!("../../page/served.js"),
    include_str!("../../page/main.js"),
];
const SAMPLES: &str = "samples";
/// Stands for the frames that a tree has no room for.
const NARROW: &str = "…";
/// The kinds of name that are no frame's.
const LABEL: &str = "label";
const PLACEHOLDER: &str = "placeholder";

fn frames_of(row: &Row) -> impl DoubleEndedIterator<Item = &Arc<Frame>> {
    row.cells
        .iter()
        .flat_map(|cell| if let Value::Stack(stack) = cell { stack.frames() } else { &[] })
}

/// Each row's labels, and then its stack from the root.
struct Tree {
    /// By whether it is a label too.
    names: IndexMap<(Text, bool), &'static str, Hasher>,
    /// Each one's parent and name. The root is left out, so the first of these is node 1.
    nodes: IndexSet<(usize, usize), Hasher>,
    /// For each column, and each node.
    own: Vec<Vec<u64>>,
    is_whole: bool,
}

impl Tree {
    fn name(&mut self, name: Text, kind: &'static str) -> usize {
        let entry = self.names.entry((name, kind == LABEL));
        let index = entry.index();
        entry.or_insert(kind);
        index
    }

    fn node_of(&mut self, row: &Row, most_nodes: usize) -> usize {
        let labels = row.cells.iter().filter(|cell| !matches!(cell, Value::Stack(_)));
        let of_frame = |it: &Arc<Frame>| {
            // The history's frames for drawing have no file to be told by.
            let is_placeholder = it.name.starts_with('[') && it.name.ends_with(']');
            (it.name.clone(), if is_placeholder { PLACEHOLDER } else { it.kind.name() })
        };
        let mut node = 0;
        for (name, kind) in labels
            .map(|it| (it.to_string().into(), LABEL))
            .chain(frames_of(row).rev().map(of_frame))
        {
            let child = (node, self.name(name, kind));
            if self.nodes.len() >= most_nodes && !self.nodes.contains(&child) {
                let rest = (node, self.name(NARROW.into(), PLACEHOLDER));
                self.is_whole = false;
                return self.nodes.insert_full(rest).0 + 1;
            }
            node = self.nodes.insert_full(child).0 + 1;
        }
        node
    }

    fn of(table: &Table, columns: &[Option<usize>], most_nodes: usize) -> Self {
        let (names, nodes) = Default::default();
        let mut tree = Self { names, nodes, own: vec![vec![0]; columns.len()], is_whole: true };
        for row in table.rows.iter().filter(|row| columns.iter().any(|&it| row.own.weight(it) > 0))
        {
            let node = tree.node_of(row, most_nodes);
            for (own, &column) in tree.own.iter_mut().zip(columns) {
                own.resize(tree.nodes.len() + 1, 0);
                own[node] = own[node].saturating_add(row.own.weight(column));
            }
        }
        tree
    }
}

fn name_of(table: &Table, column: Option<usize>) -> &str {
    column.map_or(SAMPLES, |column| &table.events[column].name)
}

/// Those that can be chosen. Counts have no samples.
fn columns_of(table: &Table) -> Vec<Option<usize>> {
    let has_samples = table.events.is_empty() || table.rows.iter().any(|row| row.own.samples > 0);
    (0..table.events.len()).map(Some).chain(has_samples.then_some(None)).collect()
}

/// With whether its tree is whole.
fn view_of(
    table: &Table,
    weight: Option<usize>,
    columns: &[Option<usize>],
    most_nodes: usize,
) -> (Json, bool) {
    let Tree { names, nodes, own, is_whole } = Tree::of(table, columns, most_nodes);
    let event = |column: Option<usize>| json!({"name": name_of(table, column), "unit": column.map_or("count", |it| Event::unit(&table.events[it]))});
    let of_nodes = |part: fn(&(usize, usize)) -> usize| {
        [0].into_iter().chain(nodes.iter().map(part)).collect::<Json>()
    };
    let own: Map<_, _> =
        columns.iter().zip(own).map(|(&it, own)| (name_of(table, it).into(), own.into())).collect();
    let mut tree = json!({});
    tree["names"] = names.iter().map(|((name, _), kind)| json!([printable(name), kind])).collect();
    (tree["parents"], tree["name_of"], tree["own"]) =
        (of_nodes(|it| it.0), of_nodes(|it| it.1), own.into());
    let events: Json = columns_of(table).into_iter().map(event).collect();
    let mut view = json!({"events": events, "event": name_of(table, weight), "functions": null});
    view["tree"] = tree;
    (view, is_whole)
}

/// Of one column, for a page that can ask for more. The rows must be heaviest first, since the last may find no room.
pub fn served_view(table: &Table, weight: Option<usize>, most_nodes: usize) -> (Json, bool) {
    view_of(table, weight, &[weight], most_nodes)
}

/// Each function at a row's leaf, with its line there.
pub fn lines_at_leaf(row: &Row) -> impl Iterator<Item = (&Text, String)> {
    let inlined = frames_of(row).take_while(|frame| frame.inlined).count();
    let line = |frame: &Frame| if frame.has_place() { frame.line() } else { Value::OTHER.into() };
    let mut seen = IndexSet::<_, Hasher>::default();
    let distinct = frames_of(row).take(inlined + 1).filter(move |frame| seen.insert(&frame.name));
    distinct.map(move |frame| (&frame.name, line(frame)))
}

/// With every column, frame and line, for a page that stands by itself.
pub fn saved_view(table: &Table, weight: Option<usize>) -> Json {
    let (columns, mut lines) = (columns_of(table), IndexMap::<_, Counts, Hasher>::default());
    for row in &table.rows {
        lines_at_leaf(row)
            .for_each(|line| lines.entry(line).or_default().add(row.own.samples, &row.own.values));
    }
    let describe = |((function, line), counts): (&(&Text, String), &Counts)| {
        json!([
            printable(function),
            printable(line),
            columns.iter().map(|&it| counts.weight(it)).collect::<Json>()
        ])
    };
    let mut view = view_of(table, weight, &columns, usize::MAX).0;
    view["lines"] = lines.iter().map(describe).collect();
    view
}

/// With `null` for its view, the page asks the daemon for one.
pub fn page(view: &Json) -> String {
    // The modules become one, since the page is one file. So no two may have a name in common.
    let lines = MODULES
        .iter()
        .flat_map(|module| module.lines())
        .filter(|line| !line.starts_with("import "));
    let script: Vec<_> = lines.map(|line| line.strip_prefix("export ").unwrap_or(line)).collect();
    // Nothing in a name may close the script element.
    let view = view.to_string().replace('<', "\\u003c");
    include_str!("../../page/page.html")
        .replace("/*STYLE*/", include_str!("../../page/page.css"))
        .replace("/*SCRIPT*/", &script.join("\n"))
        .replace("\"VIEW\"", &view)
}

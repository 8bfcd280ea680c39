//! Folded stacks, and the flame graph drawn from them.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::sync::Arc;

use inferno::flamegraph;

use crate::{Hasher, Table, Value, printable};

const EMPTY_GRAPH: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="400" height="60"><text x="20" y="35">No samples</text></svg>"#;

/// Each row's cells in order, a stack from its root, and its weight. Rows that read the same merge.
fn lines(table: &Table, weight: Option<usize>) -> BTreeMap<String, u64> {
    // Semicolons part the frames, so those in a name (Rust's `[u8; 4]`) become colons, as in perf.
    let part = |name: &str| printable(name).replace(';', ":");
    let mut weights = BTreeMap::<String, u64>::new();
    let mut parts = HashMap::<_, _, Hasher>::default();
    for row in table.rows.iter().filter(|row| row.own.weight(weight) > 0) {
        let mut line = String::new();
        for cell in &row.cells {
            let Value::Stack(stack) = cell else {
                line.extend([&part(&cell.to_string()), ";"]);
                continue;
            };
            for frame in stack.frames().iter().rev() {
                let name = parts.entry(Arc::as_ptr(frame)).or_insert_with(|| part(&frame.name));
                line.extend([name.as_str(), ";"]);
            }
        }
        line.pop();
        *weights.entry(line).or_default() += row.own.weight(weight);
    }
    weights
}

pub fn folded(table: &Table, weight: Option<usize>, mut out: impl Write) -> io::Result<()> {
    lines(table, weight).iter().try_for_each(|(stack, weight)| writeln!(out, "{stack} {weight}"))
}

/// inferno reads a name that ends in a number as a second count, and a line that starts with
/// `# ` as a comment. A no-break space looks the same and means neither.
fn guarded(stack: &str) -> String {
    let stack = stack.replacen("# ", "#\u{a0}", 1);
    match stack
        .rsplit_once(' ')
        .filter(|(_, last)| last.chars().all(|c| c.is_ascii_digit() || c == '.'))
    {
        Some((name, number)) => format!("{name}\u{a0}{number}"),
        None => stack,
    }
}

pub struct FlameOptions<'a> {
    pub weight: Option<usize>,
    pub title: &'a str,
    pub subtitle: &'a str,
    /// Frames are red where their share has risen since this, and blue where it has fallen.
    pub before: Option<&'a Table>,
}

/// An SVG that zooms on a click and searches on Ctrl-F.
pub fn flame_graph(
    table: &Table,
    wanted: &FlameOptions<'_>,
    mut out: impl Write,
) -> io::Result<()> {
    let event = wanted.weight.and_then(|event| table.events.get(event));
    let mut options = flamegraph::Options::default();
    options.title = printable(wanted.title).into_owned();
    options.subtitle = Some(printable(wanted.subtitle).into_owned());
    options.count_name =
        event.map_or("samples".into(), |event| printable(&event.name).into_owned());
    options.deterministic = true;

    let (after, before) =
        (lines(table, wanted.weight), wanted.before.map(|table| lines(table, wanted.weight)));
    if after.is_empty() {
        return out.write_all(EMPTY_GRAPH.as_bytes());
    }
    let sum = |lines: &BTreeMap<_, u64>| lines.values().sum::<u64>().max(1) as f64;
    let before = before.map(|lines| (sum(&after) / sum(&lines), lines));
    let line = |(stack, count): (&String, _)| match &before {
        Some((scale, earlier)) => format!(
            "{} {:.0} {count}",
            guarded(stack),
            *earlier.get(stack).unwrap_or(&0) as f64 * scale
        ),
        None => format!("{} {count}", guarded(stack)),
    };
    let lines: Vec<_> = after.iter().map(line).collect();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
        .map_err(io::Error::other)
}

//! Folded stacks, and the flame graph drawn from them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use inferno::flamegraph;

use crate::{Table, Value, printable};

const EMPTY_GRAPH: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="400" height="60"><text x="20" y="35">No samples</text></svg>"#;

/// Each row's cells in order, a stack from its root, and its weight. Rows that read the same merge.
fn lines(table: &Table, weight: Option<usize>) -> Vec<String> {
    // Semicolons part the frames, so those in a name (Rust's `[u8; 4]`) become colons, as in perf.
    let part = |name: &str| printable(name).replace(';', ":");
    let mut weights = BTreeMap::<String, u64>::new();
    for row in table.rows.iter().filter(|row| row.own.weight(weight) > 0) {
        let parts = row.cells.iter().flat_map(|cell| match cell {
            Value::Stack(stack) => {
                stack.frames().iter().rev().map(|frame| part(&frame.name)).collect()
            }
            other => vec![part(&other.to_string())],
        });
        *weights.entry(parts.collect::<Vec<_>>().join(";")).or_default() += row.own.weight(weight);
    }
    weights.into_iter().map(|(stack, weight)| format!("{stack} {weight}")).collect()
}

pub fn folded(table: &Table, weight: Option<usize>, mut out: impl Write) -> io::Result<()> {
    lines(table, weight).iter().try_for_each(|line| writeln!(out, "{line}"))
}

/// An SVG that zooms on a click and searches on Ctrl-F.
pub fn flame_graph(
    table: &Table,
    weight: Option<usize>,
    title: &str,
    subtitle: &str,
    mut out: impl Write,
) -> io::Result<()> {
    let event = weight.and_then(|event| table.events.get(event));
    let mut options = flamegraph::Options::default();
    options.title = printable(title).into_owned();
    options.subtitle = Some(printable(subtitle).into_owned());
    options.count_name =
        event.map_or("samples".into(), |event| printable(&event.name).into_owned());
    options.deterministic = true;
    // inferno reads a name that ends in a number as a second count, and a line that starts with
    // `# ` as a comment. A no-break space looks the same and means neither.
    let guard = |line: String| {
        let (stack, count) = line.rsplit_once(' ').unwrap_or_default();
        let mut stack = stack.replacen("# ", "#\u{a0}", 1);
        if let Some((name, number)) = stack
            .rsplit_once(' ')
            .filter(|(_, last)| last.chars().all(|c| c.is_ascii_digit() || c == '.'))
        {
            stack = format!("{name}\u{a0}{number}");
        }
        format!("{stack} {count}")
    };
    let lines: Vec<_> = lines(table, weight).into_iter().map(guard).collect();
    if lines.is_empty() {
        return out.write_all(EMPTY_GRAPH.as_bytes());
    }
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
        .map_err(io::Error::other)
}

//! A function's lines, with their text where its file can be read here.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use cgperf_profile::{Counts, Key, Row, SourceLine, Table, Value};

/// The path is whatever the program's debug information says.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// So many lines are shown around each that has samples.
const CONTEXT: u32 = 3;

/// The path itself, and then ever shorter ends of it in each directory.
fn read(path: &str, directories: &[PathBuf]) -> Option<String> {
    let parts: Vec<_> =
        Path::new(path).components().filter(|it| matches!(it, Component::Normal(_))).collect();
    let ends = (0..parts.len()).map(|start| parts[start..].iter().collect::<PathBuf>());
    let inside = ends.flat_map(|end| directories.iter().map(move |directory| directory.join(&end)));
    let is_readable = |path: &PathBuf| {
        path.metadata().is_ok_and(|it| it.is_file() && (1..=MAX_FILE_BYTES).contains(&it.len()))
    };
    let found = inside.chain([path.into()]).find(is_readable)?;
    Some(String::from_utf8_lossy(&std::fs::read(found).ok()?).into_owned())
}

/// `heading` has the columns. Files that cannot be read get a note.
pub fn table<'a>(
    heading: &Table,
    samples: impl Iterator<Item = (Option<&'a SourceLine>, &'a Counts)>,
    directories: &[PathBuf],
    notes: &mut Vec<String>,
) -> Table {
    let mut files = BTreeMap::<Option<&str>, BTreeMap<u32, Counts>>::new();
    for (source, counts) in samples {
        let source = source.filter(|it| it.line > 0);
        let lines = files.entry(source.map(|it| &*it.file)).or_default();
        lines
            .entry(source.map_or(0, |it| it.line))
            .or_default()
            .add(counts.samples, &counts.values);
    }
    let mut rows = Vec::new();
    for (file, mut lines) in files.into_iter().rev() {
        let text = file.and_then(|file| read(file, directories));
        let text: Vec<_> =
            text.iter().flat_map(|it| it.trim_start_matches('\u{feff}').lines()).collect();
        if let Some(file) = file.filter(|_| text.is_empty()) {
            notes.push(format!(
                "{file} is not here; give the directory that has it as --source-path."
            ));
        }
        for line in lines.keys().copied().collect::<Vec<_>>() {
            let around = line.saturating_sub(CONTEXT).max(1)
                ..=line.saturating_add(CONTEXT).min(text.len() as u32);
            around.for_each(|near| _ = lines.entry(near).or_insert_with(|| heading.sum()));
        }
        for (line, own) in lines {
            let source =
                text.get((line as usize).wrapping_sub(1)).map(|it| it.replace('\t', "    "));
            let cells = vec![
                file.map_or(Value::Absent, Value::from),
                file.map_or(Value::Absent, |_| Value::Number(line.into())),
                source.as_deref().map_or(Value::Absent, Value::from),
            ];
            rows.push(Row { cells, own, total: None });
        }
    }
    Table { keys: ["file", "line", "source"].map(Key::fixed).into(), rows, ..heading.clone() }
}

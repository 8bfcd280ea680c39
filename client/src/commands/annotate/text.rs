//! An annotation as text, and as JSON.

use cgperf_profile::{Row, Table, Value, printable};
use serde_json::{Value as Json, json};

use super::Annotation;
use crate::render::session::footnotes;
use crate::render::{Grid, rows};

fn offset_of(row: &Row) -> u64 {
    if let Some(Value::Address(offset)) = row.cells.first() { *offset } else { 0 }
}

fn text_of(cell: &Value) -> String {
    if *cell == Value::Absent { String::new() } else { cell.to_string() }
}

/// `a.c:12` of `/src/a.c:12`.
fn without_directory(place: &str) -> &str {
    place.rsplit('/').next().unwrap_or_default()
}

impl Annotation {
    /// The numbers of each row, which are blank where nothing was sampled, and then the cells given.
    fn grid(
        &self,
        table: &Table,
        heading: Vec<String>,
        cells: impl Fn(&Row) -> Vec<String>,
    ) -> Grid {
        let mut grid = rows::grid(table, self.weight, usize::MAX);
        grid.heading.splice(grid.right_aligned.., heading);
        for (line, row) in grid.rows.iter_mut().zip(&table.rows) {
            line.splice(grid.right_aligned.., cells(row));
            if row.own.samples == 0 && row.own.values.iter().all(|&value| value == 0) {
                line[..grid.right_aligned].fill(String::new());
            }
        }
        grid
    }

    fn source_lines(&self) -> Vec<String> {
        if self.lines.rows.iter().all(|row| row.cells[0] == Value::Absent) {
            return vec![format!("{} has no source lines here.", printable(self.file.file_name()))];
        }
        let cells = |row: &Row| match &row.cells[..] {
            [Value::Text(file), line, source] => {
                vec![format!("{}:{line}", without_directory(file)), text_of(source)]
            }
            _ => vec!["(no line)".into()],
        };
        self.grid(&self.lines, vec!["line".into(), "source".into()], cells).lines(false)
    }

    fn instruction_lines(&self) -> Vec<String> {
        let of_branches = self.branches.heading();
        let has_code = self.instructions.rows.iter().any(|row| row.cells[1] != Value::Absent);
        let own =
            [if has_code { "address" } else { "offset" }, "instruction", "line"].map(String::from);
        let cells = |row: &Row| {
            let place = match (&row.cells[0], &row.cells[1]) {
                (Value::Absent, _) => "(no address)".into(),
                (offset, Value::Absent) if has_code => format!("offset {offset}"),
                (offset, Value::Absent) => offset.to_string(),
                (_, address) => address.to_string(),
            };
            let own = vec![
                place,
                text_of(&row.cells[2]),
                without_directory(&text_of(&row.cells[3])).into(),
            ];
            [self.branches.cells(offset_of(row)), own].concat()
        };
        let mut grid = self.grid(&self.instructions, [&of_branches[..], &own].concat(), cells);
        grid.right_aligned += of_branches.len();
        grid.lines(false)
    }

    pub fn to_lines(&self) -> Vec<String> {
        let event = self.weight.map_or("the samples", |event| &self.lines.events[event].name);
        let title = format!(
            "{} in {}: {:.2}% of {event}. Shares are of that.",
            self.function,
            self.file.path,
            100.0 * self.share
        );
        let instructions = (!self.instructions.rows.is_empty()).then(|| self.instruction_lines());
        let parts = [
            Some(vec![printable(&title).into_owned()]),
            Some(self.source_lines()),
            instructions,
            Some(footnotes(&self.session)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(&String::new())
    }

    pub fn to_json(&self) -> Json {
        let mut instructions = rows::rows_json(&self.instructions);
        for (json, row) in
            instructions.as_array_mut().into_iter().flatten().zip(&self.instructions.rows)
        {
            self.branches.json(offset_of(row)).into_iter().for_each(|it| json["branch"] = it);
        }
        let mut json =
            json!({"function": self.function, "dso": *self.file.path, "share": self.share});
        self.file.build_id.iter().for_each(|id| json["build_id"] = (**id).into());
        for (key, sums) in rows::sums_json(&self.lines, &self.lines.sum()) {
            json[key] = sums;
        }
        (json["lines"], json["instructions"]) = (rows::rows_json(&self.lines), instructions);
        (json["accounting"], json["notes"]) =
            (json!(self.session.accounting), json!(self.session.notes));
        json
    }
}

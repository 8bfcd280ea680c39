//! What the browser can show, and the lines of each.

use cgperf_profile::{Key, Query, Relatives, StackQuestion, Table, Value, printable};
use cgperf_proto::{self as api, StreamAggregatesRequest};

use super::recent::Summary;
use crate::arguments::Grouping;
use crate::render::{rows, tree};

/// More than anyone scrolls through. A search looks at all.
const MAX_ROWS: usize = 2000;

#[derive(Clone, PartialEq)]
pub enum Item {
    Service(String),
    Function(String),
}

pub struct Line {
    pub text: String,
    /// What Enter opens.
    pub item: Option<Item>,
}

impl Line {
    pub fn plain(text: impl Into<String>) -> Self {
        Self { text: text.into(), item: None }
    }
}

#[derive(Clone)]
pub enum View {
    /// The rows that the request asks for.
    Rows,
    /// The stacks that it asks for.
    Tree,
    Relatives(String),
    Text(Vec<String>),
}

/// In a regular expression.
fn escaped(name: &str) -> String {
    name.chars()
        .flat_map(|c| r"\.+*?()|[]{}^$".contains(c).then_some('\\').into_iter().chain([c]))
        .collect()
}

/// For the stacks that have the function.
pub fn request_for_relatives(
    function: &str,
    rows: &StreamAggregatesRequest,
) -> StreamAggregatesRequest {
    let asked = rows.stacks.clone().unwrap_or_default();
    let focus =
        if asked.focus.is_empty() { format!("^{}$", escaped(function)) } else { asked.focus };
    let stacks = Some(api::StackQuestion { focus, ignore: asked.ignore, ..Default::default() });
    StreamAggregatesRequest {
        by: vec![Key::STACK.to_string()],
        callers: false,
        stacks,
        ..rows.clone()
    }
}

/// A heading, and the rows that have `search` in some cell. Shares stay those of the whole.
fn lines_of(mut table: Table, weight: Option<usize>, search: &str) -> Vec<Line> {
    let search = search.to_lowercase();
    table.whole = Some(table.sum());
    table
        .rows
        .retain(|row| row.cells.iter().any(|it| it.to_string().to_lowercase().contains(&search)));
    let place_of = |key: Key| table.keys.iter().position(|known| *known == key);
    let item = |cells: &[Value]| match (
        place_of(Key::FUNCTION),
        place_of(Key::SERVICE).map(|it| &cells[it]),
    ) {
        (Some(place), _) => Some(Item::Function(rows::unmarked(&cells[place].to_string()).into())),
        (None, Some(Value::Text(service))) => Some(Item::Service(service.to_string())),
        _ => None,
    };
    let items =
        [None].into_iter().chain(table.rows.iter().take(MAX_ROWS).map(|row| item(&row.cells)));
    let texts = rows::grid(&table, weight, MAX_ROWS).lines(false);
    texts.into_iter().zip(items.chain([None])).map(|(text, item)| Line { text, item }).collect()
}

impl View {
    pub fn lines(&self, summary: Option<Summary>, grouping: &Grouping, search: &str) -> Vec<Line> {
        match (self, summary) {
            (Self::Text(lines), _) => lines.iter().map(Line::plain).collect(),
            (_, None) => vec![Line::plain("Waiting for the first samples.")],
            (Self::Rows, Some(Summary { mut table, weight, .. })) => {
                if grouping.keys().is_empty() {
                    rows::mark_frames(&mut table);
                }
                grouping.sort(&mut table, weight);
                lines_of(table, weight, search)
            }
            (Self::Tree, Some(Summary { table, weight, .. })) => {
                let tree::Drawing { lines, functions } = tree::draw(&[&table], weight, grouping);
                let items = functions.into_iter().map(|name| name.map(Item::Function));
                let lines = lines.into_iter().zip([None].into_iter().chain(items));
                let search = search.to_lowercase();
                let is_found = |&(index, (ref text, _)): &(usize, (String, _))| {
                    index == 0 || text.to_lowercase().contains(&search)
                };
                lines
                    .enumerate()
                    .filter(is_found)
                    .map(|(_, (text, item))| Line { text, item })
                    .collect()
            }
            (Self::Relatives(function), Some(Summary { table, weight, .. })) => {
                let section = |title: &str, relatives| {
                    let stacks =
                        StackQuestion { relatives: Some(relatives), ..StackQuestion::default() };
                    let mut rows =
                        table.ask_of_stacks(&Query { stacks, ..Query::by(&[Key::FUNCTION]) });
                    rows.sort(weight);
                    let title = Line::plain(format!("{title} of {}", printable(function)));
                    [title]
                        .into_iter()
                        .chain(lines_of(rows, weight, search))
                        .chain([Line::plain("")])
                };
                let callers = section("Callers", Relatives::Callers(function.as_str().into()));
                callers
                    .chain(section("Callees", Relatives::Callees(function.as_str().into())))
                    .collect()
            }
        }
    }
}

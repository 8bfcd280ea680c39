//! Text and JSON. Names that came from profiled programs are escaped on the way out.

pub mod changes;
pub mod host;
pub mod plan;
pub mod rows;
pub mod sample_json;
pub mod sample_text;
pub mod session;
pub mod threads;
pub mod topdown;
pub mod tree;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use cgperf_profile::{Counts, Ratio, printable};
use crossterm::style::Stylize;

/// Writes a line to standard error, which may be closed.
pub fn tell(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    print(serde_json::to_string(value)?)
}

pub fn stdout_takes_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// `1,234,567`.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn seconds(ns: u64) -> String {
    format!("{:.3?}", Duration::from_nanos(ns)).replace("0.000ns", "0s")
}

/// `1.50 MiB`.
pub fn bytes(number: u64) -> String {
    indicatif::HumanBytes(number).to_string()
}

pub fn ratio(ratio: &Ratio, counts: &Counts) -> String {
    match ratio.of(counts) {
        None => "-".into(),
        Some(share) if ratio.is_share => format!("{:.1}%", 100.0 * share),
        Some(value) => format!("{value:.3}"),
    }
}

/// In the local zone, as --since takes it.
pub fn time(unix_ns: u64) -> String {
    let time = jiff::Timestamp::from_nanosecond(unix_ns.into()).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%F %T").to_string()
}

/// With its milliseconds, where it has any.
pub fn exact_time(unix_ms: u64) -> String {
    let whole = time(unix_ms.saturating_mul(1_000_000));
    if unix_ms.is_multiple_of(1000) { whole } else { format!("{whole}.{:03}", unix_ms % 1000) }
}

/// Rows in columns. The first `right_aligned` columns hold numbers.
pub struct Grid {
    pub heading: Vec<String>,
    pub rows: Vec<Vec<String>>,
    pub right_aligned: usize,
}

impl Grid {
    pub fn new(heading: &[&str], rows: impl IntoIterator<Item = impl Into<Vec<String>>>) -> Self {
        Self {
            heading: heading.iter().map(|&title| title.into()).collect(),
            rows: rows.into_iter().map(Into::into).collect(),
            right_aligned: 0,
        }
    }

    pub fn lines(&self, colour: bool) -> Vec<String> {
        let all =
            Some(&self.heading).filter(|heading| !heading.is_empty()).into_iter().chain(&self.rows);
        let escaped: Vec<Vec<_>> =
            all.map(|row| row.iter().map(|cell| printable(cell)).collect()).collect();
        let width = |column| {
            escaped
                .iter()
                .filter_map(|row| row.get(column))
                .map(|cell: &std::borrow::Cow<str>| cell.chars().count())
                .max()
        };
        // One long name must not push every other row's next column off the screen.
        let widths: Vec<_> = (0..).map_while(width).map(|width: usize| width.min(72)).collect();
        let line = |(index, row): (usize, &Vec<_>)| {
            let pad = |(column, (cell, width))| {
                if column < self.right_aligned {
                    format!("{cell:>width$}")
                } else {
                    format!("{cell:<width$}")
                }
            };
            let line = row
                .iter()
                .zip(widths.iter().copied())
                .enumerate()
                .map(pad)
                .collect::<Vec<_>>()
                .join("  ")
                .trim_end()
                .to_owned();
            if colour && index == 0 && !self.heading.is_empty() {
                line.bold().to_string()
            } else {
                line
            }
        };
        escaped.iter().enumerate().map(line).collect()
    }

    pub fn print(&self) -> io::Result<()> {
        print(self.lines(stdout_takes_colour()).join("\n"))
    }
}

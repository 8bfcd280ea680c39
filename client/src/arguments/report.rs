//! The flags that shape a report.

use std::path::PathBuf;

use cgperf_profile::Table;
use clap::{Args, ValueEnum};
use tonic::Code;

use crate::failure::Failure;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    /// comm;root;...;leaf WEIGHT
    Folded,
    Pprof,
    /// An interactive flame graph
    Svg,
    /// The web page, as one file
    Html,
    /// Needs kept samples
    #[value(name = "perf.data")]
    PerfData,
    /// For llvm-profgen --unsymbolized-profile
    Autofdo,
    /// For perf2bolt --pa
    Bolt,
}

#[derive(Args)]
pub struct Grouping {
    /// The keys to group by; `perfctl show` lists a session's [default: function]
    #[arg(long, alias = "sort", value_name = "KEY,...")]
    pub by: Vec<String>,
    /// Rank rows, and size flames, by this event or by `samples` [default: the first event]
    #[arg(long, value_name = "EVENT")]
    pub weight_by: Option<String>,
    /// The most rows in a table [default: all, or on a terminal a screenful]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Also show the waits of threads that have no work
    #[arg(long)]
    pub idle: bool,
}

impl Grouping {
    /// The column asked for, where `None` stands for samples.
    pub fn weight(&self, table: &Table, default: Option<usize>) -> Result<Option<usize>, Failure> {
        let Some(typed) = self.weight_by.as_deref().map(str::trim) else {
            return Ok(default.filter(|_| !table.events.is_empty()));
        };
        match table.events.iter().position(|event| event.name.eq_ignore_ascii_case(typed)) {
            None if !typed.eq_ignore_ascii_case("samples") => {
                let names: Vec<_> =
                    table.events.iter().map(|event| &*event.name).chain(["samples"]).collect();
                Err(Failure::new(
                    Code::InvalidArgument,
                    format!(
                        "there are no values of `{typed}` to weight by; use one of {}",
                        names.join(", ")
                    ),
                ))
            }
            found => Ok(found),
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Report")]
pub struct ReportOptions {
    #[command(flatten)]
    pub grouping: Grouping,
    /// [default: from the name given to -o, or else table]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Add totals that include callees to the JSON too, with rows for pure callers
    #[arg(long)]
    pub children: bool,
    /// For autofdo and bolt: the file to export, by path or name
    #[arg(long, value_name = "FILE")]
    pub dso: Option<String>,
    /// For autofdo and bolt: the build to export, by the start of its id
    #[arg(long, value_name = "HEX")]
    pub build_id: Option<String>,
}

impl ReportOptions {
    /// Whether the name given to -o promises what a table of text is not.
    pub fn is_misnamed(&self, json: bool) -> bool {
        let ending = self
            .output
            .as_ref()
            .and_then(|path| Some(path.extension()?.to_str()?.to_lowercase()))
            .unwrap_or_default();
        self.format.is_none()
            && (["png", "jpg", "pdf", "csv"].contains(&&*ending) || ending == "json" && !json)
    }

    pub fn format(&self) -> Format {
        Format::choose(self.format, self.output.as_deref())
    }
}

impl Format {
    pub fn choose(asked: Option<Self>, output: Option<&std::path::Path>) -> Self {
        const ENDINGS: [(&str, Format); 7] = [
            (".html", Format::Html),
            (".svg", Format::Svg),
            (".folded", Format::Folded),
            (".pprof", Format::Pprof),
            (".pb.gz", Format::Pprof),
            (".pgo", Format::Pprof),
            (".data", Format::PerfData),
        ];
        let name = output.map(|path| path.to_string_lossy().to_lowercase()).unwrap_or_default();
        let implied = ENDINGS.into_iter().find(|(ending, _)| name.ends_with(ending));
        asked.or(implied.map(|(_, format)| format)).unwrap_or(Format::Table)
    }
}

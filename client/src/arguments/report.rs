//! The flags that shape a report.

use std::path::PathBuf;

use cgperf_profile::Table;
use cgperf_proto::{QueryRequest, StackQuestion};
use clap::{Args, ValueEnum};
use tonic::Code;

use crate::failure::Failure;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    /// Calls, indented under their callers
    Tree,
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
    by: Vec<String>,
    /// Rank rows, and size flames, by this event, a tracepoint's field or `samples` [default: the first event]
    #[arg(long, value_name = "EVENT")]
    pub weight_by: Option<String>,
    /// The most rows in a table [default: all, or on a terminal a screenful]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Also show the waits of threads that have no work
    #[arg(long)]
    pub idle: bool,
    /// Rank rows by their totals, which include what they call
    #[arg(long, alias = "by-total")]
    cum: bool,
    /// Only stacks with a function that matches this
    #[arg(long, value_name = "REGEX")]
    focus: Option<String>,
    /// Only stacks without one
    #[arg(long, value_name = "REGEX")]
    ignore: Option<String>,
    /// Who calls this function
    #[arg(long, value_name = "FUNCTION", conflicts_with = "callees")]
    pub callers: Option<String>,
    /// What this function calls
    #[arg(long, value_name = "FUNCTION")]
    pub callees: Option<String>,
}

/// Among the keys of perf's --sort, these say how rows are ranked.
const RANKS_BY_OWN: [&str; 2] = ["overhead", "self"];
const RANKS_BY_TOTAL: [&str; 3] = ["overhead_children", "children", "total"];

impl Grouping {
    fn words(&self) -> impl Iterator<Item = &str> {
        self.by.iter().flat_map(|list| list.split(',')).map(str::trim)
    }

    pub fn keys(&self) -> Vec<String> {
        let is_key = |word: &&str| {
            RANKS_BY_OWN.iter().chain(&RANKS_BY_TOTAL).all(|it| !it.eq_ignore_ascii_case(word))
        };
        self.words().filter(is_key).map(String::from).collect()
    }

    pub fn ranks_by_total(&self) -> bool {
        self.cum
            || self
                .words()
                .any(|word| RANKS_BY_TOTAL.iter().any(|it| it.eq_ignore_ascii_case(word)))
    }

    pub fn sort(&self, table: &mut Table, weight: Option<usize>) {
        if self.ranks_by_total() { table.sort_by_total(weight) } else { table.sort(weight) }
    }

    pub fn stacks(&self) -> Option<StackQuestion> {
        let [focus, ignore, callers_of, callees_of] =
            [&self.focus, &self.ignore, &self.callers, &self.callees]
                .map(|it| it.clone().unwrap_or_default());
        Some(StackQuestion { focus, ignore, callers_of, callees_of })
            .filter(|it| *it != StackQuestion::default())
    }

    /// What the rows are, where they are of a function's relatives.
    pub fn about_relatives(&self) -> Option<String> {
        let of_callees =
            |name| format!("Rows are what {name} calls, and its own row is its own work.");
        self.callers
            .as_ref()
            .map(|name| format!("Rows are the callers of {name}."))
            .or(self.callees.as_ref().map(of_callees))
    }

    /// With all that these flags ask of the daemon.
    pub fn refine(&self, subject: &QueryRequest) -> QueryRequest {
        QueryRequest {
            idle: self.idle,
            stacks: self.stacks(),
            weight_by: self.weight_by.clone().unwrap_or_default(),
            ..subject.clone()
        }
    }

    pub fn weight(&self, table: &Table, default: Option<usize>) -> Result<Option<usize>, Failure> {
        column_named(self.weight_by.as_deref(), table, default)
    }
}

/// The column that --weight-by asks for, where `None` stands for samples.
pub fn column_named(
    typed: Option<&str>,
    table: &Table,
    default: Option<usize>,
) -> Result<Option<usize>, Failure> {
    let Some(typed) = typed.map(str::trim) else {
        return Ok(default.filter(|_| !table.events.is_empty()));
    };
    let named =
        |name: &str| table.events.iter().position(|event| event.name.eq_ignore_ascii_case(name));
    match named(typed).or_else(|| named(&format!("field_{typed}"))) {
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
    /// Leave the totals out of a table of text
    #[arg(long, conflicts_with_all = ["children", "cum"])]
    pub no_children: bool,
    #[arg(long, hide = true)]
    stdio: bool,
    /// For autofdo and bolt: the file to export, by path or name
    #[arg(long, value_name = "FILE")]
    pub dso: Option<String>,
    /// For autofdo and bolt: the build to export, by the start of its id
    #[arg(long, value_name = "HEX")]
    pub build_id: Option<String>,
}

impl ReportOptions {
    /// Whether the name given to -o promises what a table of text is not.
    pub fn is_misnamed(&self) -> bool {
        self.format.is_none()
            && ["png", "jpg", "pdf", "csv"].contains(&&*ending_of(self.output.as_deref()))
    }

    pub fn format(&self) -> Format {
        Format::choose(self.format, self.output.as_deref())
    }
}

/// In lower case.
pub fn ending_of(output: Option<&std::path::Path>) -> String {
    output.and_then(|path| Some(path.extension()?.to_str()?.to_lowercase())).unwrap_or_default()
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

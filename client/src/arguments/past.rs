//! The arguments of the commands that read what a session has summed.

use std::path::PathBuf;
use std::time::Duration;

use cgperf_proto::QueryRequest;
use clap::Args;

use super::{Format, Grouping, habits, subject};
use crate::failure::Failure;

/// Where perf looks when it is given no file.
const USUAL_RECORDING: &str = "perf.data";

#[derive(Args)]
pub struct Subject {
    /// A session; a cgroup's path or labels, in the always-on session; NAME:TARGET; or a perf.data file
    #[arg(value_name = "NAME|TARGET")]
    pub subject: Option<String>,
    #[command(flatten)]
    pub part: Part,
}

#[derive(Args, Clone)]
pub struct Part {
    /// Only this process
    #[arg(short, long)]
    pid: Option<u32>,
    /// Only this thread. The history has no tids
    #[arg(short, long)]
    tid: Option<u32>,
    /// The whole cgroup that this process is in
    #[arg(long, value_name = "PID")]
    cgroup_of: Option<u32>,
    /// The whole host. The same as the target /
    #[arg(short, long = "all-cpus")]
    all: bool,
    /// Only the samples that pass this. A session must have kept them
    #[arg(long, value_name = "EXPR")]
    filter: Option<String>,
    /// Only the samples of these CPUs, likewise
    #[arg(short = 'C', long, value_parser = habits::cpu_filter, value_name = "LIST")]
    cpu: Option<String>,
}

impl Subject {
    pub fn is_given(&self) -> bool {
        let Part { pid, tid, cgroup_of, all, .. } = self.part;
        all || self.subject.is_some() || pid.or(tid).or(cgroup_of).is_some()
    }

    pub fn request(&self) -> QueryRequest {
        let Part { pid, tid, cgroup_of, all, filter, cpu } = &self.part;
        QueryRequest {
            process: *pid,
            thread: *tid,
            pid: *cgroup_of,
            filter: habits::both(filter, cpu),
            ..subject(self.subject.as_deref().or(all.then_some("/")).unwrap_or_default())
        }
    }

    /// The file that is meant, if one is. `input` is that of -i.
    pub fn recording(&self, input: Option<&PathBuf>) -> Result<Option<PathBuf>, Failure> {
        let typed = self.subject.as_deref().or((!self.is_given()).then_some(USUAL_RECORDING));
        match (input, typed.map(PathBuf::from).filter(|path| habits::is_recording(path))) {
            (Some(_), _) if self.subject.is_some() => {
                Err(Failure::usage("give either -i FILE or a session, and not both"))
            }
            (None, None) if !self.is_given() => Err(Failure::usage(
                "there is nothing to read; give a session's name, a target such as unit=nginx.service, or a perf.data file",
            )),
            (input, found) => Ok(input.cloned().or(found)),
        }
    }
}

#[derive(Args)]
pub struct Reading {
    /// Read this perf.data file, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Read the history from this time: 10m, 03:12, 03:12:07.25, '2026-01-31 03:12' or RFC 3339
    #[arg(long, value_parser = subject::moment, allow_hyphen_values = true, value_name = "TIME")]
    since: Option<u64>,
    /// Up to this time
    #[arg(long, value_parser = subject::moment, allow_hyphen_values = true, value_name = "TIME")]
    until: Option<u64>,
}

impl Reading {
    pub fn request(&self, subject: &Subject) -> QueryRequest {
        QueryRequest { since_unix_ns: self.since, until_unix_ns: self.until, ..subject.request() }
    }
}

#[derive(Args)]
pub struct Detail {
    /// How long a row of --by time lasts: 100ms, 1m or any other multiple of 10ms [default: 10s]
    #[arg(long, value_parser = cgperf_proto::text::duration::parse, value_name = "TIME")]
    pub step: Option<Duration>,
    /// In the history, show the calls that were inlined at each leaf, as --by line does
    #[arg(long)]
    pub inline: bool,
}

#[derive(Args)]
pub struct Annotate {
    /// What to read, as for report, and then the function as a report names it
    #[arg(value_names = ["NAME|TARGET", "FUNCTION"], num_args = 1..=2, required = true)]
    words: Vec<String>,
    #[command(flatten)]
    part: Part,
    #[command(flatten)]
    pub reading: Reading,
    #[command(flatten)]
    pub options: AnnotateOptions,
    #[arg(long, hide = true)]
    stdio: bool,
}

#[derive(Args, Clone, Default)]
pub struct AnnotateOptions {
    /// Shares are of this event, or of `samples` [default: the first event]
    #[arg(long, value_name = "EVENT")]
    pub weight_by: Option<String>,
    /// The file that has the function, by path or name [default: the busiest]
    #[arg(long, value_name = "FILE")]
    pub dso: Option<String>,
    /// Also look for source files in this directory
    #[arg(long, value_name = "DIR")]
    pub source_path: Vec<PathBuf>,
}

impl Annotate {
    pub fn subject(&self) -> Result<Subject, Failure> {
        let (subject, last) = (self.words.iter().rev().nth(1).cloned(), self.function());
        // A C++ operator has no letter after its sign.
        let is_label =
            last.split_once('=').is_some_and(|(_, value)| value.starts_with(char::is_alphanumeric));
        if subject.is_none() && (is_label || last.starts_with('/')) {
            return Err(Failure::usage(format!(
                "name a function after the target; `perfctl report {last}` lists them"
            )));
        }
        Ok(Subject { subject, part: self.part.clone() })
    }

    pub fn function(&self) -> &str {
        self.words.last().map_or("", |name| name.trim())
    }
}

#[derive(Args)]
pub struct Diff {
    /// A session or a target, optionally with @SINCE or @SINCE..UNTIL
    #[arg(value_name = "A[@RANGE]", value_parser = subject::subject_in_range)]
    pub before: QueryRequest,
    /// Likewise. A range alone is another range of A
    #[arg(value_name = "B[@RANGE]", value_parser = subject::subject_in_range, required_unless_present = "by_build")]
    pub after: Option<QueryRequest>,
    /// Compare the last two builds of A's program that ran
    #[arg(long, conflicts_with = "after")]
    by_build: bool,
    #[command(flatten)]
    pub grouping: Grouping,
    /// Only the samples that pass this, of two sessions that have kept them
    #[arg(long, value_name = "EXPR")]
    pub filter: Option<String>,
    /// table, tree or svg [default: from the name given to -o, or else table]
    #[arg(long, ignore_case = true, hide_possible_values = true)]
    pub format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Why {
    /// A cgroup's path, or labels such as unit=nginx.service
    #[arg(value_name = "TARGET")]
    pub target: String,
    /// When the trouble began: 10m, 03:12 or '2026-01-31 03:12' [default: five minutes before --until]
    #[arg(long, value_parser = subject::moment, allow_hyphen_values = true, value_name = "TIME")]
    pub since: Option<u64>,
    /// When it ended [default: now]
    #[arg(long, value_parser = subject::moment, allow_hyphen_values = true, value_name = "TIME")]
    pub until: Option<u64>,
}

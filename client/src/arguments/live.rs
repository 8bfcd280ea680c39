//! The arguments of the commands that follow a session as it runs.

use std::ffi::OsString;
use std::time::Duration;

use cgperf_proto::text::{Named, duration};
use cgperf_proto::{Attach, SessionSpec};
use clap::Args;

use super::{Grouping, Subject, Target};

#[derive(Args)]
pub struct Stat {
    #[command(flatten)]
    pub target: Target,
    /// Events in perf's syntax [default: as for perf stat]
    #[arg(short, long = "event", value_name = "EVENTS")]
    pub events: Vec<String>,
    /// Take the events of a preset, such as ipc or cache
    #[arg(long)]
    pub preset: Option<String>,
    /// Show the shares of retiring, bad speculation, front-end bound and back-end bound
    #[arg(long, conflicts_with = "preset")]
    pub topdown: bool,
    /// Also print each interval, such as 1s. A bare number is milliseconds
    #[arg(short = 'I', long, value_parser = interval, value_name = "TIME")]
    pub interval: Option<Duration>,
    /// Stop after this long, such as 5s
    #[arg(long, value_parser = duration::parse, value_name = "TIME")]
    pub duration: Option<Duration>,
    /// cgroup or shared [default: the plan's choice]
    #[arg(long, value_parser = Attach::from_name, value_name = "MODE")]
    pub attach: Option<Attach>,
    /// Print what would be opened, and open nothing
    #[arg(long)]
    pub dry_run: bool,
    #[arg(short = 'C', long, hide = true)]
    pub cpu: Option<String>,
    /// A program to count, or with a target one that says for how long
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

impl Stat {
    pub fn spec(&self) -> SessionSpec {
        SessionSpec {
            counting: true,
            events: self
                .topdown
                .then(|| "topdown".into())
                .into_iter()
                .chain(self.events.clone())
                .collect(),
            preset: self.preset.clone().unwrap_or_default(),
            attach: self.attach.unwrap_or_default().into(),
            duration_ns: self.duration.map(|time| time.as_nanos() as u64),
            ..self.target.spec()
        }
    }
}

fn interval(typed: &str) -> Result<Duration, String> {
    duration::parse(&if typed.trim().parse::<u32>().is_ok() {
        format!("{typed}ms")
    } else {
        typed.into()
    })
}

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    pub subject: Subject,
    /// How often to redraw
    #[arg(short = 'I', long, value_parser = interval, default_value = "1s", value_name = "TIME")]
    pub interval: Duration,
    /// Leave after this many intervals
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub iterations: Option<u64>,
    /// table or tree [default: table]
    #[arg(long, ignore_case = true, hide_possible_values = true)]
    pub format: Option<super::Format>,
    #[command(flatten)]
    pub grouping: Grouping,
}

impl Top {
    pub fn is_tree(&self) -> bool {
        self.format == Some(super::Format::Tree)
    }
}

#[derive(Args)]
pub struct Stream {
    /// A session, or a target to sample for as long as this runs
    #[arg(value_name = "NAME|TARGET")]
    pub name: String,
    /// Print sums for each interval instead of samples
    #[arg(long, conflicts_with = "filter")]
    pub aggregates: bool,
    /// With --aggregates: the keys to group by
    #[arg(long, value_name = "KEY,...", requires = "aggregates")]
    pub by: Vec<String>,
    /// With --aggregates: the interval [default: 1s]
    #[arg(short = 'I', long, value_parser = interval, value_name = "TIME", requires = "aggregates")]
    pub interval: Option<Duration>,
    /// Only the samples that pass this. Other readers still get all
    #[arg(long, value_name = "EXPR")]
    pub filter: Option<String>,
    /// Leave after this many samples, or intervals
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
}

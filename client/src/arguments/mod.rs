//! The command line.

mod fleet;
mod report;
mod session;
mod subject;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use cgperf_proto::text::{Named, duration};
use cgperf_proto::{Attach, QueryRequest, SessionSpec};
use clap::{Args, Parser, Subcommand, ValueEnum};

pub use fleet::{Certs, Connection};
pub use report::{Format, Grouping, ReportOptions};
pub use session::{SessionOptions, Target};
pub use subject::subject;

const EXAMPLES: &str = "\
Examples:
  sudo perfctl run -o cpu.svg -- ./app             a flame graph, with no set-up
  perfctl record /system.slice --duration 10s      the hottest functions of a cgroup
  perfctl top -p 1234                              those of one process, live
  perfctl stat /system.slice -I 1s                 counts for each cgroup
  perfctl why unit=db.service --since 03:10        what was different in an incident
  perfctl threads unit=db.service                  what each of its threads is doing now
  perfctl start /db --name db --preset ipc         a session that runs until it is stopped
  perfctl report db --by comm,function
  perfctl report unit=nginx.service --since 10m    what the always-on session saw
  perfctl diff unit=nginx.service@2h..1h @1h       what has changed since the hour before
  perfctl --addr @prod top pod=shop/checkout-7d9   wherever in a fleet that pod is

Exit status: 0 success, 1 failure, 2 usage, 3 some hosts failed.";

const START_EXAMPLES: &str = "\
Examples:
  perfctl start /system.slice --name all -F 19
  perfctl start /db -e '{cycles,instructions,cache-misses}:S'
  perfctl start /db -e minor-faults -c 1 -d --filter 'data_pgsz == 2M' --stream
  perfctl start /db -e cycles -j any,u --keep-samples --dry-run";

const REPORT_EXAMPLES: &str = "\
Examples:
  perfctl report db --by dso,function
  perfctl report / --by service_name --since 03:10 --until 03:15
  perfctl report counters:unit=db.service --by time --since 'yesterday 09:00'
  perfctl report waits:unit=db.service --since 03:10 --until 03:15
  perfctl report unit=db.service --by time --step 100ms --since 03:12 --until 03:13
  perfctl report unit=db.service --by line --since 03:12:07.2 --until 03:12:07.6
  perfctl report namespace=prod --since 1h -o prod.html
  perfctl report db -o db.svg --weight-by cache-misses
  perfctl report db --format bolt --dso server -o server.preagg";

/// Profiles cgroups through the cgperfd daemon.
#[derive(Parser)]
#[command(name = "perfctl", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    pub connection: Connection,
    /// Print JSON, for errors too
    #[arg(long, global = true, help_heading = "Common")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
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
    /// table or svg [default: from the name given to -o, or else table]
    #[arg(long, ignore_case = true, hide_possible_values = true)]
    pub format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Subject {
    /// A session; a cgroup's path or labels, in the always-on session; or NAME:TARGET
    #[arg(value_name = "NAME|TARGET", required_unless_present_any = ["pid", "tid", "cgroup_of"])]
    subject: Option<String>,
    /// Only this process
    #[arg(short, long)]
    pid: Option<u32>,
    /// Only this thread. The history has no tids
    #[arg(short, long)]
    tid: Option<u32>,
    /// The whole cgroup that this process is in
    #[arg(long, value_name = "PID")]
    cgroup_of: Option<u32>,
}

impl Subject {
    pub fn request(&self) -> QueryRequest {
        QueryRequest {
            process: self.pid,
            thread: self.tid,
            pid: self.cgroup_of,
            ..subject(self.subject.as_deref().unwrap_or_default())
        }
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// What this host can and cannot do, and why
    Info,
    /// The events that -e can name
    Events {
        /// Only names that contain this
        pattern: Option<String>,
    },
    /// The cgroups that can be profiled, with their labels
    Cgroups {
        /// Only this cgroup and its descendants, or those with these labels
        cgroup: Option<String>,
    },
    /// Start a session, and print its name
    #[command(after_help = START_EXAMPLES)]
    Start {
        #[command(flatten)]
        target: Target,
        /// Print each sample until the session ends. Ctrl-C stops it
        #[arg(long)]
        stream: bool,
        #[command(flatten)]
        session: SessionOptions,
    },
    /// Profile a cgroup until --duration or Ctrl-C, and report
    #[command(after_help = "Example:\n  perfctl record /system.slice --duration 10s -o system.svg")]
    Record {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        session: SessionOptions,
        #[command(flatten)]
        report: ReportOptions,
    },
    /// Run a program in a cgroup of its own, report, and exit as it did
    #[command(after_help = "Starts a private daemon if none is running. Under sudo, the program \
                            runs as you.\n\nExample:\n  sudo perfctl run -o cpu.svg -- ./app \
                            --its-flag")]
    Run {
        #[command(flatten)]
        session: SessionOptions,
        #[command(flatten)]
        report: ReportOptions,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND", help_heading = None)]
        command: Vec<OsString>,
    },
    /// Count events for each cgroup, until --duration or Ctrl-C
    #[command(after_help = "Example:\n  perfctl stat /system.slice -e cycles,instructions -I 1s \
                            --duration 5s")]
    Stat(Stat),
    /// The hottest functions, live. Press q to leave
    #[command(
        after_help = "Examples:\n  perfctl top db --by comm,function\n  perfctl top /system.slice"
    )]
    Top(Top),
    /// What each thread is doing now, who holds the locks that they wait for, and any deadlock
    #[command(
        after_help = "Examples:\n  perfctl threads unit=db.service\n  perfctl threads -p 1234 --json"
    )]
    Threads {
        #[command(flatten)]
        target: Target,
        /// Keep the frames of a runtime's own machinery
        #[arg(long)]
        runtime_frames: bool,
    },
    /// Set a range of the history beside the time before it, and say what changed most
    #[command(after_help = "Example:\n  perfctl why unit=db.service --since 03:10 --until 03:15")]
    Why(Why),
    /// Check this host's counters, precise events, branch records and filters against known answers
    #[command(
        after_help = "Needs root, and starts a private daemon if none is running. Exits with 1 if a check failed.\n\n\
                            Example:\n  sudo perfctl selftest --json > selftest.json"
    )]
    Selftest,
    /// Every session
    List,
    /// One session, and what became of each of its samples
    Show { name: String },
    /// Return once a session has ended
    Wait { name: String },
    /// End a session. It can be reported on until it is removed or expires
    Stop { name: String },
    /// Stop a session, and discard its data
    Rm { name: String },
    /// Print a session's samples as they come, or replay those that it kept
    #[command(
        after_help = "Example:\n  perfctl stream db --json --filter 'tid == 1234' --limit 100"
    )]
    Stream(Stream),
    /// Sum up a session, as a table or in another tool's format
    #[command(after_help = REPORT_EXAMPLES)]
    Report {
        #[command(flatten)]
        subject: Subject,
        /// Read the history from this time: 10m, 03:12, 03:12:07.25, '2026-01-31 03:12' or RFC 3339
        #[arg(long, value_parser = subject::moment, allow_hyphen_values = true, value_name = "TIME")]
        since: Option<u64>,
        /// Up to this time
        #[arg(long, value_parser = subject::moment, allow_hyphen_values = true, value_name = "TIME")]
        until: Option<u64>,
        /// How long a row of --by time lasts: 100ms, 1m or any other multiple of 10ms [default: 10s]
        #[arg(long, value_parser = cgperf_proto::text::duration::parse, value_name = "TIME")]
        step: Option<std::time::Duration>,
        /// In the history, show the calls that were inlined at each leaf, as --by line does
        #[arg(long)]
        inline: bool,
        #[command(flatten)]
        report: ReportOptions,
    },
    /// Compare two sessions, ranges of time, sets of labels or builds, by shares and by rates
    #[command(after_help = "Examples:\n  perfctl diff before after\n  perfctl diff \
                            unit=db.service@2h..1h @1h -o change.svg\n  perfctl diff \
                            pod=shop/web-1 pod=shop/web-2\n  perfctl diff unit=db.service --by-build")]
    Diff(Diff),
    /// Make an authority, and certificates for hosts and users
    #[command(after_help = "Example:\n  perfctl certs pki --host web1.example.org --host \
                            web2.example.org,10.0.0.2 --user ops")]
    Certs(Certs),
    /// Turn a perf.data file into a stopped session
    #[command(after_help = "Example:\n  perf record -b -o - ./app | perfctl import - --name app")]
    Import {
        /// The file, or - for standard input
        file: PathBuf,
        /// The session's name [default: made up]
        #[arg(long)]
        name: Option<String>,
        /// Keep only the samples that pass this
        #[arg(long, value_name = "EXPR")]
        filter: Option<String>,
    },
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(perfctl completions bash)")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    #[command(name = "internal-exec", hide = true)]
    Exec(Launch),
    #[command(name = "internal-workload", hide = true)]
    Workload { work: Work },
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
    #[command(flatten)]
    pub grouping: Grouping,
}

#[derive(Args)]
pub struct Stream {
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

/// What one of `selftest`'s programs does.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Work {
    /// Touches fresh pages.
    Faults,
    /// The same in two threads, which then compute.
    TwoThreads,
    /// Goes round a loop of one branch, for a while.
    Spin,
    /// The same, a fixed number of times.
    CountedSpin,
    /// Follows a chain through more memory than a core's caches hold.
    Chase,
}

/// What must be done between a fork and an exec, which safe code can do only in a new program.
#[derive(Args)]
pub struct Launch {
    /// End with the parent, instead of waiting to be put in a cgroup
    #[arg(long)]
    pub tethered: bool,
    #[arg(required = true, last = true)]
    pub command: Vec<OsString>,
}

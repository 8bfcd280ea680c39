//! The command line.

mod fleet;
pub mod habits;
mod live;
mod past;
mod report;
mod session;
mod subject;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

pub use fleet::{Certs, Connection};
pub use live::{Stat, Stream, Top};
pub use past::{Annotate, AnnotateOptions, Detail, Diff, Reading, Subject, Why};
pub use report::{Format, Grouping, ReportOptions, column_named, ending_of};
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
  perfctl annotate db parse_query                  its lines and instructions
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
  perfctl report db --callers malloc
  perfctl report db --focus '^parse_' --ignore json --format tree
  perfctl report perf.data --filter 'comm == worker'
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
        /// A program to profile, as `run` does, or with a target one that says for how long
        #[arg(last = true, value_name = "COMMAND", help_heading = None)]
        command: Vec<OsString>,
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
    /// Browse the hottest functions live, or without a target the host's services. Press ? for the keys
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
        #[command(flatten)]
        reading: Reading,
        #[command(flatten)]
        detail: Detail,
        #[command(flatten)]
        report: ReportOptions,
    },
    /// A function's source lines and instructions, with their shares
    #[command(
        after_help = "Examples:\n  perfctl annotate db parse_query\n  perfctl annotate unit=db.service parse_query --since 10m --source-path ~/src/db"
    )]
    Annotate(Annotate),
    /// Print the samples of a perf.data file, or as `stream` does
    #[command(after_help = "Example:\n  perfctl script -i perf.data")]
    Script {
        #[command(flatten)]
        subject: Subject,
        /// Read this perf.data file, or - for standard input
        #[arg(short, long, value_name = "FILE")]
        input: Option<PathBuf>,
    },
    /// Compare two sessions, ranges of time, sets of labels or builds, by shares and by rates
    #[command(after_help = "Examples:\n  perfctl diff before after\n  perfctl diff \
                            unit=db.service@2h..1h @1h -o change.svg\n  perfctl diff \
                            pod=shop/web-1 pod=shop/web-2\n  perfctl diff unit=db.service --by-build")]
    Diff(Box<Diff>),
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

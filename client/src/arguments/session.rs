//! The flags that make up a session's spec.

use std::time::Duration;

use bytesize::ByteSize;
use cgperf_proto::text::{Named, duration};
use cgperf_proto::{Attach, CallGraph, FilterPlace, SessionSpec};
use clap::Args;

#[derive(Args, Default)]
#[group(id = "target", multiple = false)]
pub struct Target {
    /// A cgroup's path, or labels such as unit=nginx.service or pod=prod/checkout-7d9
    #[arg(value_name = "TARGET")]
    pub cgroup: Option<String>,
    /// A process, with the threads and processes that it starts from now on
    #[arg(short, long)]
    pub pid: Option<u32>,
    /// One thread
    #[arg(short, long)]
    pub tid: Option<u32>,
    /// The whole cgroup that this process is in
    #[arg(long, value_name = "PID")]
    pub cgroup_of: Option<u32>,
    /// The whole host. The same as the target /
    #[arg(short, long = "all-cpus")]
    pub all: bool,
}

impl Target {
    pub fn is_given(&self) -> bool {
        self.all || self.cgroup.is_some() || self.pid.or(self.tid).or(self.cgroup_of).is_some()
    }

    pub fn spec(&self) -> SessionSpec {
        SessionSpec {
            cgroup: self.cgroup.clone().or(self.all.then(|| "/".into())).unwrap_or_default(),
            process: self.pid,
            thread: self.tid,
            pid: self.cgroup_of,
            ..SessionSpec::default()
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Session")]
pub struct SessionOptions {
    /// The session's name [default: made up]
    #[arg(long, default_value = "", hide_default_value = true)]
    pub name: String,
    /// Start from a preset: ipc, cache, branch-misses, faults, topdown, pgo, spe, memory, off-cpu, waits, growth, or one in the daemon's config
    #[arg(long)]
    preset: Option<String>,
    /// Events in perf's syntax [default: cycles, or without a PMU cpu-clock]
    #[arg(short, long = "event", value_name = "EVENTS")]
    events: Vec<String>,
    /// Samples a second [default: 99, or every occurrence of a tracepoint or a software event such as page-faults]
    #[arg(short = 'F', long = "freq", value_name = "HZ", conflicts_with = "period")]
    frequency: Option<u64>,
    /// One sample for this many occurrences
    #[arg(short = 'c', long = "count")]
    period: Option<u64>,
    /// auto, fp, dwarf[,BYTES], lbr or none [default: auto]
    #[arg(long, value_parser = call_graph, value_name = "KIND")]
    call_graph: Option<(CallGraph, Option<u32>)>,
    /// Read no source lines or inlined calls, which take much memory
    #[arg(long, alias = "no-inline")]
    symbols_only: bool,
    /// Keep the frames of Python's, the JVM's and Node's own machinery
    #[arg(long)]
    runtime_frames: bool,
    /// The same as --call-graph auto
    #[arg(short = 'g', conflicts_with = "call_graph")]
    stacks: bool,
    /// Stop after this long, such as 30s
    #[arg(long, value_parser = duration::parse, value_name = "TIME")]
    duration: Option<Duration>,
    /// Keep only the samples that pass this, such as 'mem_lvl > l2, weight > 100'
    #[arg(long, value_name = "EXPR")]
    filter: Option<String>,
    /// Keep only the samples of these CPUs, such as 0,4-7
    #[arg(short = 'C', long, value_parser = super::habits::cpu_filter, value_name = "LIST")]
    pub cpu: Option<String>,
    /// kernel or daemon [default: the kernel where it can]
    #[arg(long, value_parser = FilterPlace::from_name, value_name = "PLACE")]
    filter_in: Option<FilterPlace>,
    /// cgroup, shared or tasks [default: the plan's choice]
    #[arg(long, value_parser = Attach::from_name, value_name = "MODE")]
    attach: Option<Attach>,
    /// Count the events for each cgroup, and take no samples
    #[arg(long)]
    counting: bool,
    /// Spool the samples, for a replay or --format perf.data
    #[arg(long)]
    keep_samples: bool,
    /// Write the sums to disk every ten seconds, for --since and Grafana
    #[arg(long)]
    history: bool,
    /// The size of each CPU's ring, such as 4MiB [default: the plan's choice]
    #[arg(long, value_name = "SIZE")]
    ring_size: Option<ByteSize>,
    /// Print what would be opened, and open nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    fields: Fields,
}

#[derive(Args)]
#[command(next_help_heading = "Sample fields")]
struct Fields {
    /// The data address and its source
    #[arg(short, long)]
    data: bool,
    /// The physical data address
    #[arg(long)]
    phys_data: bool,
    /// The size of the page that holds the data
    #[arg(long)]
    data_page_size: bool,
    /// The size of the page that holds the code
    #[arg(long)]
    code_page_size: bool,
    /// The weight, which is usually a latency
    #[arg(short = 'W', long)]
    weight: bool,
    /// The transaction flags
    #[arg(long)]
    transaction: bool,
    /// User registers: all, or some as in --user-regs=ax,sp
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "all", value_name = "NAMES")]
    user_regs: Vec<String>,
    /// Registers at the interrupt, likewise
    #[arg(short = 'I', long, num_args = 0..=1, require_equals = true, default_missing_value = "all", value_name = "NAMES")]
    intr_regs: Vec<String>,
    /// A copy of this much of the user stack
    #[arg(long, value_name = "BYTES")]
    user_stack: Option<u32>,
    /// The last taken branches. The same as -j any
    #[arg(short, long, conflicts_with = "branch_filter")]
    branch_any: bool,
    /// The last branches of these kinds, such as any,u,counter
    #[arg(short = 'j', long, value_name = "KINDS")]
    branch_filter: Vec<String>,
}

fn call_graph(text: &str) -> Result<(CallGraph, Option<u32>), String> {
    let (kind, bytes) = text
        .split_once(',')
        .map_or((text, None), |(kind, bytes)| (kind, Some(bytes.trim().parse())));
    match (CallGraph::from_name(kind)?, bytes.transpose()) {
        (kind @ (CallGraph::Dwarf | CallGraph::Auto), Ok(bytes)) | (kind, Ok(bytes @ None)) => {
            Ok((kind, bytes))
        }
        _ => Err("only dwarf and auto take a size, in bytes, as in dwarf,16384".into()),
    }
}

impl SessionOptions {
    pub fn spec(&self, target: &Target) -> SessionSpec {
        let fields = &self.fields;
        SessionSpec {
            preset: self.preset.clone().unwrap_or_default(),
            events: self.events.clone(),
            frequency: self.frequency,
            period: self.period,
            unwind_bytes: self.call_graph.and_then(|(_, bytes)| bytes),
            symbols_only: self.symbols_only,
            runtime_frames: self.runtime_frames,
            call_graph: self
                .call_graph
                .map(|(kind, _)| kind)
                .or(self.stacks.then_some(CallGraph::Auto))
                .unwrap_or_default()
                .into(),
            attach: self.attach.unwrap_or_default().into(),
            duration_ns: self.duration.map(|time| time.as_nanos() as u64),
            counting: self.counting,
            history: self.history,
            filter: super::habits::both(&self.filter, &self.cpu),
            filter_in: self.filter_in.unwrap_or_default().into(),
            keep_samples: self.keep_samples,
            ring_bytes: self.ring_size.map(|size| size.0),
            data: fields.data,
            phys_data: fields.phys_data,
            data_page_size: fields.data_page_size,
            code_page_size: fields.code_page_size,
            weight: fields.weight,
            transaction: fields.transaction,
            user_regs: fields.user_regs.clone(),
            intr_regs: fields.intr_regs.clone(),
            user_stack_bytes: fields.user_stack,
            branch_filter: if fields.branch_any {
                vec!["any".into()]
            } else {
                fields.branch_filter.clone()
            },
            ..target.spec()
        }
    }
}

//! All that a profiler costs a host of 200 containers, beside the OpenTelemetry eBPF profiler.

mod staging;

use std::process::{Command, Stdio};
use std::time::Duration;

use cgperf_tests::{Collector, Owned, Rig, Scratch, Workload, number, shipped_config, words};
use serde_json::Value;

use crate::always_on::cpus;
use crate::{RUNS, summarize};
use staging::{BuildJob, Host};

/// For the programs to start, and then for a profiler to read what runs.
const WARM_UP: Duration = Duration::from_secs(25);
/// Any minute has six windows and a rollup.
const MEASURED: Duration = Duration::from_secs(60);
const FREQUENCY: u64 = 99;
/// The function in which each language's service does its work.
const HANDLERS: [&str; 4] =
    ["main.handleRequest", "handle_request", "Service.handleRequest", "handleRequest"];

#[derive(Clone, Debug, PartialEq)]
enum Profiler {
    OpenTelemetry { program: String },
    CpuProfile,
    ShippedConfig,
}

enum Running {
    Ours(Box<Rig>),
    Peer(Owned),
}

impl Running {
    fn pid(&self) -> u32 {
        match self {
            Self::Ours(rig) => rig.daemon.0.id(),
            Self::Peer(process) => process.0.id(),
        }
    }

    fn cpu_time(&self) -> Duration {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(self.pid() as i32));
        clock.unwrap().now().unwrap().into()
    }

    /// With the whole of each perf ring, and without BPF maps.
    fn memory(&self) -> u64 {
        let smaps = std::fs::read_to_string(format!("/proc/{}/smaps", self.pid())).unwrap();
        let (mut counted, mut kibibytes) = ("", 0);
        for line in smaps.lines() {
            let mut fields = line.split_whitespace();
            match fields.next().unwrap() {
                field if field == counted => {
                    kibibytes += fields.next().unwrap().parse::<u64>().unwrap()
                }
                field if field.ends_with(':') => {}
                _ if line.ends_with("[perf_event]") => counted = "Size:",
                _ if line.ends_with("bpf-map") => counted = "",
                _ => counted = "Rss:",
            }
        }
        kibibytes << 10
    }
}

impl Profiler {
    /// Each sends what it finds to the collector.
    fn start(&self, host: &Host, collector: &Collector) -> Running {
        if let Self::OpenTelemetry { program } = self {
            let options = format!(
                "-collection-agent {} -disable-tls -samples-per-second {FREQUENCY} -reporter-interval 10s",
                collector.grpc
            );
            // It needs tracefs, which only it gets to see.
            let script = "mount -t tracefs none /sys/kernel/tracing; exec \"$0\" \"$@\"";
            let mut peer = Command::new("unshare");
            peer.args(["--mount", "sh", "-c", script, program]);
            return Running::Peer(Owned::spawn(peer.args(words(&options)).stderr(Stdio::null())));
        }
        let mut config = shipped_config(&host.top)
            .replace("log_dir: /var/log", &format!("log_dir: {}", host.logs().display()));
        if *self == Self::CpuProfile {
            config.replace_range(
                config.find("  waits:").unwrap()..config.find("listeners:").unwrap(),
                "",
            );
        }
        config += &format!("push: {{o: {{protocol: otlp, url: 'http://{}'}}}}", collector.http);
        Running::Ours(Rig::with_config(&config).unwrap().into())
    }
}

/// Of all programs or maps on the host. The kernel keeps the time while someone asks it to.
fn bpf_total(what: &str) -> u64 {
    Workload::outside(&format!("print-bpf-{what}")).finish().parse().unwrap()
}

#[derive(Clone, Copy)]
struct Cost {
    /// In per cent of the machine.
    process: f64,
    bpf: f64,
    /// In MB, the largest of a reading each second.
    memory: f64,
    maps: f64,
    /// The build job's CPU time for a file, in ms.
    compile: f64,
}

fn compile_time_during(build: &BuildJob, wait: impl FnOnce()) -> f64 {
    let before = build.progress();
    wait();
    let after = build.progress();
    (after.0 - before.0).as_secs_f64() * 1e3 / (after.1 - before.1) as f64
}

/// In samples: all of the CPU profile, and those with each of the handlers.
fn received(samples: &[Value]) -> (u64, [u64; 4]) {
    let with = |is_wanted: &dyn Fn(&str) -> bool| -> u64 {
        let has = |sample: &&Value| {
            let mut stack = sample["stack"].as_array().into_iter().flatten();
            sample["type"] == "samples" && stack.any(|name| is_wanted(name.as_str().unwrap()))
        };
        samples.iter().filter(has).map(|sample| number(&sample["value"])).sum()
    };
    // The peer writes a Java method with its types.
    let is_named = |name: &str, handler: &str| {
        name == handler || handler.starts_with("Service") && name.contains(handler)
    };
    (with(&|_| true), HANDLERS.map(|handler| with(&|name| is_named(name, handler))))
}

fn measure(profiler: &Profiler, host: &Host, build: &BuildJob) -> Cost {
    let (collector, maps_before) = (Collector::start().unwrap(), bpf_total("memory"));
    let running = profiler.start(host, &collector);
    std::thread::sleep(WARM_UP);
    let (process, bpf, mut memory) = (running.cpu_time(), bpf_total("time"), 0);
    let began = std::time::Instant::now();
    let compile = compile_time_during(build, || {
        while began.elapsed() < MEASURED {
            std::thread::sleep(Duration::from_secs(1));
            memory = memory.max(running.memory());
        }
    });
    let share = |time: Duration| 100.0 * time.div_duration_f64(began.elapsed()) / cpus() as f64;
    let cost = Cost {
        process: share(running.cpu_time() - process),
        bpf: share(Duration::from_nanos(bpf_total("time") - bpf)),
        memory: memory as f64 / 1e6,
        maps: bpf_total("memory").saturating_sub(maps_before) as f64 / 1e6,
        compile,
    };
    let (all, in_handlers) = received(&collector.samples());
    println!(
        "  {profiler:?} sent {all} samples; in Go's, Python's, Java's and Node's handlers {in_handlers:?}"
    );
    assert!(all > 0, "it profiled nothing");
    cost
}

pub fn cost() {
    let peer =
        std::env::var("OTEL_PROFILER").ok().map(|program| Profiler::OpenTelemetry { program });
    if peer.is_none() {
        println!(
            "There is no peer; set OTEL_PROFILER to the OpenTelemetry eBPF profiler's program."
        );
    }
    let profilers: Vec<_> =
        peer.into_iter().chain([Profiler::CpuProfile, Profiler::ShippedConfig]).collect();
    let (host, _timing) = (Host::prepare(), Workload::outside("time-bpf pause").paused());
    let (mut costs, mut unprofiled) = (vec![Vec::new(); profilers.len()], Vec::new());
    host.run(|build| {
        std::thread::sleep(WARM_UP);
        for _ in 0..RUNS {
            unprofiled.push(compile_time_during(build, || std::thread::sleep(WARM_UP)));
            for (profiler, costs) in profilers.iter().zip(&mut costs) {
                costs.push(measure(profiler, &host, build));
            }
        }
    });
    println!(
        "a host of 200 containers; unprofiled, a compile takes {} ms",
        summarize(unprofiled).1
    );
    type Figure = fn(&Cost) -> f64;
    let figures: [(&str, Figure); 5] = [
        ("CPU, % of the machine", |it| it.process + it.bpf),
        ("  of that in BPF", |it| it.bpf),
        ("memory, MB", |it| it.memory + it.maps),
        ("  of that in BPF maps", |it| it.maps),
        ("a compile, ms", |it| it.compile),
    ];
    for (what, figure) in figures {
        let all: Vec<_> =
            costs.iter().map(|it| summarize(it.iter().map(figure).collect())).collect();
        println!("{what}:");
        for (profiler, (median, text)) in profilers.iter().zip(&all) {
            println!("  {profiler:?}: {text}; ratio {:.3}", median / all[0].0);
        }
    }
}

/// For profiling the daemon by hand.
pub fn stage() {
    let host = Host::prepare();
    host.run(|_| {
        println!("The host runs in {}, with logs in {:?}. Enter ends it.", host.top, host.logs());
        std::io::stdin().read_line(&mut String::new()).unwrap();
    });
}

/// The shipped config, over cgroups that each have a process which sleeps.
pub fn idle_cgroups() {
    let top = Scratch::create();
    let cgroups: Vec<_> = (0..2000).map(|index| top.child(&format!("{index}.service"))).collect();
    for (what, sleepers) in [("empty", 0), ("with a process each", cgroups.len())] {
        let sleep = |cgroup: &Scratch| Owned::spawn(&mut cgroup.shell("exec sleep 9999"));
        let _sleepers: Vec<_> = cgroups.iter().take(sleepers).map(sleep).collect();
        let rig = Rig::with_config(&shipped_config(&top)).unwrap();
        std::thread::sleep(WARM_UP);
        let before = rig.cpu_time();
        std::thread::sleep(MEASURED);
        let share = 100.0 * (rig.cpu_time() - before).div_duration_f64(MEASURED);
        let memory = Running::Ours(rig.into()).memory() as f64 / 1e6;
        println!("2,000 idle cgroups, {what}: {share:.3}% of a CPU, {memory:.1} MB");
    }
}

pub fn execs_elsewhere() {
    const EXECS: u32 = 5000;
    let (rig, profiled, other) = (Rig::start().unwrap(), Scratch::create(), Scratch::create());
    rig.run(&format!("start {profiled} --name s"));
    let script = format!("for each in $(seq {EXECS}); do /bin/true; done");
    crate::series("the daemon's CPU for an exec elsewhere, µs", &["one session"], |_| {
        let before = rig.cpu_time();
        cgperf_tests::output_of(&mut other.shell(&script));
        // It forgets them a while later.
        std::thread::sleep(Duration::from_secs(5));
        (rig.cpu_time() - before).as_secs_f64() * 1e6 / f64::from(EXECS)
    });
}

pub fn small_session() {
    crate::series(
        "a session with default options on a small C program, peak MB",
        &["with rings"],
        |_| {
            let (rig, cgroup) = (Rig::start().unwrap(), Scratch::create());
            rig.run(&format!("start {cgroup} --name s"));
            Workload::run(&cgroup, "split=2000 faults=20000");
            let rings = rig.ring_bytes();
            rig.run("stop s");
            cgperf_tests::assert_mentions(&rig.run("report s"), &["sixty"]);
            (rig.peak_resident_bytes() + rings) as f64 / 1e6
        },
    );
}

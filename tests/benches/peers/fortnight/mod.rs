//! Fourteen days of a busy host's history: its size, and what reading it costs.
//!
//! It is made in the directory `FORTNIGHT` if that is set, and then stays. A later run with the same
//! directory only reads it.

mod host;

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use cgperf_history::{Appender, Protection, Retention, Roller, Span, Store, UnixMs, WINDOW, Work};
use cgperf_tests::{Rig, Scratch, Spike, number};
use host::{Host, Totals};
use rustix::process::Signal;

const SESSION: &str = "always-on";
const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);
const FORTNIGHT: Duration = Duration::from_hours(14 * 24);
/// The daemon's own default.
const RETENTION: Retention =
    Retention { max_age: FORTNIGHT, max_bytes: 2 << 30, coarsen_after: None };
/// The daemon makes the last rollups itself.
const LEFT_TO_SUM: Duration = Duration::from_mins(11);

fn files(store: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        std::fs::read_dir(store.join(SESSION)).unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    files
}

fn of_kind(store: &Path, ending: &str) -> Vec<PathBuf> {
    files(store).into_iter().filter(|it| it.to_str().unwrap().ends_with(ending)).collect()
}

fn start_of(file: &Path) -> UnixMs {
    let name = file.file_name().unwrap().to_str().unwrap();
    UnixMs(name.split(['-', '.']).next().unwrap().parse().unwrap())
}

fn megabytes(files: &[PathBuf]) -> f64 {
    files.iter().map(|file| file.metadata().unwrap().blocks() * 512).sum::<u64>() as f64 / 1e6
}

/// The last two hours or so have each sample. The others are written as sums: of hours, and of six
/// hours where the store would have dropped the hours anyway.
fn generate(root: &Path, span: Span) -> Totals {
    let fine_from = span.end.minus(2 * HOUR).floor(HOUR);
    let hours_from = span.end.minus(4 * DAY).floor(6 * HOUR);
    let (windows, inbox) = mpsc::sync_channel(1);
    let generator = std::thread::spawn(move || {
        let (mut host, mut start, mut stacks) = (Host::new(), span.start, HashSet::new());
        let hasher = std::hash::RandomState::new();
        while start < span.end {
            let end = start.plus(match start {
                _ if start < hours_from => 6 * HOUR,
                _ if start < fine_from => HOUR,
                _ => WINDOW,
            });
            let window = host.window(Span { start, end });
            if (fine_from..fine_from.plus(HOUR)).contains(&start) {
                stacks.extend(window.entries.iter().map(|entry| hasher.hash_one(&entry.stack)));
            }
            windows.send(window).unwrap();
            start = end;
        }
        println!(
            "the host: {} deploys, and {} distinct stacks in an hour",
            host.deploys,
            stacks.len()
        );
        host.into_totals()
    });

    let (store, mut roller) = (Arc::new(Store::open(root, RETENTION)), Roller::default());
    let mut appender =
        Appender::new(&store, SESSION, Box::new(|file, at, bytes| file.write_all_at(&bytes, at)));
    let (mut writing, mut summing) = (Duration::ZERO, Duration::ZERO);
    for window in inbox {
        let before = cgperf_kernel::thread_cpu_time();
        appender.append(&window).unwrap();
        let written = cgperf_kernel::thread_cpu_time();
        while window.span.end.plus(LEFT_TO_SUM) < span.end && roller.step(&store, Work::Current) {}
        store
            .coarsen(window.span.end, Protection { windows_from: UnixMs::MAX, trusts_clock: true });
        if (fine_from..fine_from.plus(HOUR)).contains(&window.span.start) {
            writing += written - before;
            summing += cgperf_kernel::thread_cpu_time() - written;
        }
    }
    let totals = generator.join().unwrap();
    let percent = |time: Duration| 100.0 * time.div_duration_f64(HOUR);
    println!("writing: {:.2}% of one CPU; rollups: {:.2}%", percent(writing), percent(summing));
    totals
}

/// The oldest segments have sums, and only fill the room that more slots would.
fn print_reach(root: &Path, end: UnixMs) {
    let hour = Span { start: end.floor(HOUR).minus(HOUR), end: end.floor(HOUR) };
    let mut segments = of_kind(root, ".seg");
    segments.retain(|file| hour.contains(start_of(file)));
    let bytes = megabytes(&segments) * 1e6;
    println!(
        "slots: {:.1} bytes a sample, so a third of max_size lasts {:.1} hours",
        bytes / (host::SAMPLES_A_SECOND * HOUR.as_secs()) as f64,
        RETENTION.max_bytes as f64 / 3.0 / bytes
    );
    for ending in [".1m", ".10m", ".1h", ".6h"] {
        let reach = end.since(start_of(&of_kind(root, ending)[0]));
        println!(
            "  rollups of {} reach back {:.1} hours",
            &ending[1..],
            reach.div_duration_f64(HOUR)
        );
    }
}

/// What the daemon grows by while it makes a rollup of each kind that is still to make.
fn sum_up(rig: &mut Rig, root: &Path, end: UnixMs) {
    let longest = of_kind(root, ".4d").pop().unwrap();
    std::fs::remove_file(&longest).unwrap();
    rig.restart(Signal::TERM);
    let before = rig.resident_bytes();
    let last = format!("-{}.1.1m", end.floor(Duration::from_mins(1)).0);
    while !longest.exists() || of_kind(root, &last).is_empty() {
        std::thread::sleep(Duration::from_secs(1));
    }
    std::thread::sleep(Duration::from_secs(10));
    println!("making rollups: {:.0} MB", (rig.peak_resident_bytes() - before) as f64 / 1e6);
    let sizes = [".seg", ".1m", ".10m", ".1h", ".6h", ".1d", ".4d"]
        .map(|ending| format!("{ending} {:.0}", megabytes(&of_kind(root, ending))));
    println!(
        "on disk: {:.0} MB of {} ({})",
        megabytes(&files(root)),
        RETENTION.max_bytes / 1_000_000,
        sizes.join(", ")
    );
}

/// Prints the time and the memory of a query, in a daemon that has just started. Returns the time.
fn measure(rig: &mut Rig, what: &str, ask: impl Fn(&Rig)) -> f64 {
    rig.restart(Signal::TERM);
    let before = rig.resident_bytes();
    let timed = |_| {
        let began = Instant::now();
        ask(rig);
        began.elapsed().as_secs_f64() * 1e3
    };
    let (median, text) = crate::summarize((0..5).map(timed).collect());
    println!("{what}: {text} ms, {:.0} MB", (rig.peak_resident_bytes() - before) as f64 / 1e6);
    median
}

fn check_totals(rig: &Rig, expected: &Totals) {
    let mut found = Totals::new();
    for service in (0..host::SERVICES).map(|number| format!("prod/svc{number}")) {
        let report = rig.json(&format!("report service_name={service} --since 15d"));
        for row in report["rows"].as_array().unwrap() {
            found.insert(
                (service.clone(), row["function"].as_str().unwrap().into()),
                number(&row["samples"]),
            );
        }
    }
    assert!(found == *expected, "the sums by service and function are not the generator's");

    for name in ["service_name", "function"] {
        let mut sums = std::collections::HashMap::<&str, u64>::new();
        for ((service, function), samples) in expected {
            *sums.entry(if name == "function" { function } else { service }).or_default() +=
                samples;
        }
        let report = rig.json(&format!("report {SESSION} --by {name} --since 15d"));
        let rows = report["rows"].as_array().unwrap();
        let is_right = |row: &serde_json::Value| {
            sums.get(row[name].as_str().unwrap()) == Some(&number(&row["samples"]))
        };
        assert!(
            rows.len() == sums.len() && rows.iter().all(is_right),
            "the sums by {name} are wrong"
        );
        println!("exact: {} rows by {name}, of {} samples", rows.len(), sums.values().sum::<u64>());
    }
}

fn queries(rig: &mut Rig, end: UnixMs) {
    let tenth = r#"'{service_name=~"prod/svc.*5"}'"#;
    let subjects = [
        ("the busiest service", "service_name=prod/svc0"),
        ("a middling service", "service_name=prod/svc40"),
        ("a tenth of the services", tenth),
        ("the host", SESSION),
    ];
    // No range starts on a round time, so each has pieces of every size.
    let ranges = [
        ("an hour", HOUR),
        ("a day", DAY),
        ("1.4 days", FORTNIGHT / 10),
        ("the fortnight", FORTNIGHT - 7 * HOUR),
    ];
    for (format, options) in [("by function", "--limit 40"), ("flame graph", "-o flames.svg")] {
        let times = subjects.map(|(whose, subject)| {
            ranges.map(|(range, length)| {
                let line = format!(
                    "report {subject} {options} --since {} --until {}",
                    end.minus(length).0 + 1230,
                    end.0
                );
                measure(rig, &format!("{format}, {whose}, {range}"), |rig| drop(rig.run(&line)))
            })
        });
        let [.., of_tenth, of_host] = times;
        println!(
            "{format}: ten times the services cost {:.1} times as much, and ten times the range {:.1}",
            of_host[3] / of_tenth[3],
            of_host[3] / of_host[2]
        );
    }
    // Its ranges start on a whole minute.
    for (range, length) in
        [("its first view", Duration::from_mins(15)), ("the fortnight", FORTNIGHT)]
    {
        measure(rig, &format!("the page, {range}"), |rig| {
            let since = end.minus(length).floor(Duration::from_mins(1));
            rig.shell(&format!(
                "curl -fsS -o view.json --oauth2-bearer {} 'http://{}/api/view?since={}&until={}'",
                rig.token(),
                rig.http,
                since.0,
                end.0
            ));
        });
    }
    for (what, options) in
        [("folded stacks", "--format folded"), ("by line", "--by line --limit 40")]
    {
        let line = format!("report {SESSION} {options} --since {}", end.minus(FORTNIGHT).0);
        rig.restart(Signal::TERM);
        let (before, began) = (rig.resident_bytes(), Instant::now());
        rig.run(&line);
        println!(
            "{what}, the host, the fortnight: {:.1?}, {:.0} MB",
            began.elapsed(),
            (rig.peak_resident_bytes() - before) as f64 / 1e6
        );
    }
}

pub fn run() {
    let mut rig = Rig::start().unwrap();
    let root = std::env::var_os("FORTNIGHT").map_or_else(|| rig.file("fortnight"), PathBuf::from);
    // Half of its last minute is in no rollup.
    let (end, totals) = if root.exists() {
        (start_of(of_kind(&root, ".1m").last().unwrap()).plus(9 * WINDOW), None)
    } else {
        std::fs::create_dir(&root).unwrap();
        let end = UnixMs::now().floor(Duration::from_mins(1)).minus(3 * WINDOW);
        (end, Some(generate(&root, Span { start: end.minus(FORTNIGHT).ceil(6 * HOUR), end })))
    };
    std::fs::create_dir_all(rig.file("state")).unwrap();
    std::os::unix::fs::symlink(&root, rig.file("state/history")).unwrap();

    sum_up(&mut rig, &root, end);
    print_reach(&root, end);
    totals.inspect(|totals| check_totals(&rig, totals));
    queries(&mut rig, end);

    let Spike { share, line, length_ms, .. } =
        Spike::find_after_restart(&mut rig, &Scratch::create());
    println!(
        "a spike of 400 ms: {:.1}% of the {length_ms} ms in which it was found, at {line}",
        100.0 * share
    );
}

//! Python's, Java's and JavaScript's own functions, from programs that were started with no flags.

use std::collections::HashSet;
use std::process::Command;

use cgperf_tests::languages::{Installed, Language};
use cgperf_tests::{
    Rig, Scratch, assert_mentions, binary, has_root, number, repository, sum_where,
};
use serde_json::Value;

use crate::{lines_of, list, start_in, weight_with};

const CLOCK: &str = "-e cpu-clock -F 1499";
const EVERY_FAULT: &str = "-e page-faults";

/// Without a class or a package.
fn short_name(frame: &Value) -> &str {
    frame["function"].as_str().unwrap().rsplit('.').next().unwrap()
}

fn find<'a>(row: &'a Value, function: &str) -> Option<&'a Value> {
    list(&row["stack"]).iter().find(|frame| short_name(frame) == function)
}

fn samples<'a>(rows: impl IntoIterator<Item = &'a Value>) -> f64 {
    rows.into_iter().map(|row| number(&row["samples"])).sum::<u64>() as f64
}

/// Profiles `split` between its pauses, in the session `s`. It runs before the session does.
fn profile_split(rig: &Rig, runtime: &Installed, options: &str, arguments: &str) {
    let cgroup = Scratch::create();
    let program = runtime.start_split(rig, &cgroup, arguments);
    rig.run(&format!("start {cgroup} --name s {options}"));
    let program = program.resume().paused();
    rig.run("stop s");
    program.resume().finish();
}

/// The first line of the source that has the text, after the start of `function`.
fn line_of(language: Language, function: &str, text: &str) -> u64 {
    let path = repository().join("tests/workload/runtimes").join(language.source("split"));
    let source = std::fs::read_to_string(path).unwrap();
    let lines = (1..).zip(source.lines());
    let mut own = lines.skip_while(|(_, line)| !line.contains(&format!(" {function}(")));
    own.find(|(_, line)| line.contains(text)).unwrap().0
}

fn check_split(
    rig: &Rig,
    runtime: &Installed,
    options: &str,
    arguments: &str,
) -> Result<(), String> {
    let language = runtime.language;
    profile_split(rig, runtime, options, arguments);
    let (report, top) = (rig.json("report s --by tid,stack"), rig.json("report s"));
    rig.run("rm s");
    let works = |row: &&Value| find(row, "heavy").is_some();
    let threads: HashSet<_> =
        list(&report["rows"]).iter().filter(works).map(|row| &row["tid"]).collect();
    let rows: Vec<_> =
        list(&report["rows"]).iter().filter(|row| threads.contains(&row["tid"])).collect();
    let with = |function| samples(rows.iter().copied().filter(|row| find(row, function).is_some()));
    let is_whole = |row: &&Value| {
        let has_entry = find(row, "main")
            .or(find(row, "_bootstrap"))
            .is_some_and(|it| it["kind"] == language.kind());
        has_entry && find(row, "[truncated]").is_none()
    };
    let whole =
        100.0 * samples(rows.iter().copied().filter(is_whole)) / samples(rows.iter().copied());
    let share = 100.0 * with("heavy") / (with("heavy") + with("light"));
    let least = if language == Language::Java { 98.0 } else { 99.0 };
    if !(72.0..=78.0).contains(&share) || whole < least {
        let broken: Vec<_> = rows.iter().filter(|row| !is_whole(row)).take(3).collect();
        return Err(format!(
            "heavy has {share:.1}%, and {whole:.1}% are whole, but not {broken:?}"
        ));
    }
    println!("{runtime:?} {options}: heavy has {share:.1}%, and {whole:.1}% are whole");

    let (first, last) = (line_of(language, "heavy", "heavy"), line_of(language, "heavy", "return"));
    for frame in rows.iter().filter_map(|row| find(row, "heavy")) {
        let is_in_file =
            frame["file"].as_str().is_some_and(|it| it.ends_with(&language.source("split")));
        if frame["kind"] != language.kind()
            || !is_in_file
            || !(first..=last).contains(&number(&frame["line"]))
        {
            return Err(format!("{frame} is not in lines {first} to {last}"));
        }
    }
    // A JVM inlines a buffer's methods, and Node and a JVM inline `mix`.
    let busiest = &top["rows"][0];
    let is_own = ["heavy", "mix"].contains(&short_name(busiest))
        || language == Language::Java && options != CLOCK;
    is_own.then_some(()).ok_or(format!("the table starts with {busiest}"))
}

/// The rounds take some seconds, so that neither chance nor a stall of the machine moves a share by 3 points.
fn check_splits(language: Language, rounds: u32) {
    let Some(rig) = Rig::start() else { return };
    let mut failures = String::new();
    for runtime in language.installed() {
        let faults = format!("{EVERY_FAULT} -c 11");
        for (options, arguments) in
            [(CLOCK, format!("compute {rounds}")), (&faults, "faults 150".into())]
        {
            if let Err(why) = check_split(&rig, &runtime, options, &arguments) {
                failures += &format!("{runtime:?} {options}: {why}\n");
            }
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn a_known_split_is_read_in_python() {
    check_splits(Language::Python, 1200);
}

#[test]
fn a_known_split_is_read_in_java() {
    check_splits(Language::Java, 3000);
}

#[test]
fn a_known_split_is_read_in_javascript() {
    check_splits(Language::JavaScript, 1200);
}

#[test]
fn functions_that_were_inlined_appear() {
    for runtime in [Language::Java, Language::JavaScript].into_iter().flat_map(Language::installed)
    {
        let Some(rig) = Rig::start() else { return };
        profile_split(&rig, &runtime, CLOCK, "compute 200");
        let report = rig.json("report s --by stack");
        let call = line_of(runtime.language, "heavy", "mix(");
        let is_inlined_call = |pair: &[Value]| {
            let names = [short_name(&pair[0]), short_name(&pair[1])];
            names == ["mix", "heavy"] && pair[0]["inlined"] == true && pair[1]["line"] == call
        };
        let rows = list(&report["rows"]);
        assert!(
            rows.iter().any(|row| list(&row["stack"]).windows(2).any(is_inlined_call)),
            "{runtime:?}: {report}"
        );
    }
}

/// The faults of 4 rounds on the line where `heavy` stores, and a few in the interpreter's own pages.
const STORES: std::ops::Range<usize> = 1200..1220;

#[track_caller]
fn assert_has_faults_of_heavy(rig: &Rig, subject: &str) {
    let line = format!("split.py:{}", line_of(Language::Python, "heavy", "] = 1"));
    let report = rig.json(&format!("report {subject} --by line"));
    let is_there = |row: &&Value| row["line"].as_str().unwrap().ends_with(&line);
    let found = samples(list(&report["rows"]).iter().filter(is_there));
    assert!(
        STORES.contains(&(found as usize)),
        "{subject}: {report} {}",
        rig.run(&format!("report {subject} --format folded"))
    );
}

#[test]
fn pythons_frames_are_wherever_frames_are() {
    let (Some(rig), Some(python)) = (Rig::start(), Language::Python.of_system()) else { return };
    let cgroup = Scratch::create();
    let program = python.start_split(&rig, &cgroup, "faults 4");
    rig.run(&format!(
        "start {cgroup} --name s {EVERY_FAULT} --history --keep-samples --symbols-only"
    ));
    rig.run(&format!("start {cgroup} --name group -e '{{minor-faults,page-faults}}:S'"));
    rig.run(&format!("start {cgroup} --name calls -e syscalls:sys_enter_mmap"));
    rig.run(&format!("start {cgroup} --name waits --preset off-cpu"));
    let reader = rig.subscribe("s", "", 1);
    let reader = std::thread::spawn(|| lines_of(&reader.finish().0));
    let program = program.resume().paused();
    ["s", "group", "calls", "waits"].iter().for_each(|name| drop(rig.run(&format!("stop {name}"))));
    program.resume().finish();

    rig.run("report s -o kept.data");
    rig.run("import kept.data --name imported");
    ["s", "s --since 5m", "imported"]
        .iter()
        .for_each(|subject| assert_has_faults_of_heavy(&rig, subject));
    let past = rig.json("report s --since 5m --by stack");
    let caller = find(&past["rows"][0], "work").unwrap();
    assert_eq!(
        (&caller["kind"], number(&caller["line"])),
        (&"python".into(), line_of(Language::Python, "work", "map(function"))
    );

    let store = line_of(Language::Python, "heavy", "] = 1");
    let is_store = |sample: &&Value| {
        sample["stack"][0]["line"] == store && sample["stack"][0]["kind"] == "python"
    };
    for streamed in [reader.join().unwrap(), rig.json_lines("stream s")] {
        assert!(STORES.contains(&streamed.iter().filter(is_store).count()));
    }
    rig.run("report s -o s.pb.gz");
    assert_mentions(&rig.shell("gunzip < s.pb.gz | strings"), &["heavy", "split.py"]);

    let counted = sum_where(&rig.json("report group"), "function", "heavy", "/values/page-faults");
    assert!(STORES.contains(&(counted as usize)), "{counted}");

    assert!(weight_with(&rig, "calls", &[";work"]) >= 8);
    assert!(weight_with(&rig, "waits", &["<module>;main;Thread.join", "schedule"]) > 0);
}

#[test]
fn a_flag_shows_the_interpreters_own_frames_in_their_places() {
    for python in Language::Python.installed() {
        let Some(rig) = Rig::start() else { return };
        profile_split(
            &rig,
            &python,
            &format!("{EVERY_FAULT} --runtime-frames --symbols-only"),
            "faults 2",
        );
        let report = rig.json("report s --by stack");
        let row = list(&report["rows"]).iter().find(|row| find(row, "heavy").is_some()).unwrap();
        let is_told = |frame: &&Value| {
            frame["kind"] == "python" || short_name(frame) == "_PyEval_EvalFrameDefault"
        };
        let names: Vec<_> = list(&row["stack"]).iter().filter(is_told).map(short_name).collect();
        // `map` calls the interpreter anew.
        assert_eq!(names[..3], ["heavy", "_PyEval_EvalFrameDefault", "work"], "{python:?}");
        assert_eq!(
            (&row["stack"][0]["kind"], &report["notes"].to_string().contains("-X perf")),
            (&"native".into(), &false)
        );
    }
}

#[test]
fn a_script_that_lives_200_ms_in_a_container_is_named() {
    let scripts = [
        (
            Language::Python,
            "-c 'import time\ndef brief():\n  while time.process_time() < end: sum(range(999))\nend = time.process_time() + .2\nbrief()'",
        ),
        (
            Language::JavaScript,
            "-e 'const used = () => process.cpuUsage().user; function brief(end) { while (used() < end) for (let i = 0; i < 1e5; i++); }; brief(used() + 2e5)'",
        ),
    ];
    for (language, script) in scripts {
        let (Some(runtime), cgroup) = (language.of_system(), Scratch::create()) else { return };
        // Its rounds are a second apart, so the script is gone before its samples are read.
        let config = format!(
            "sessions: {{s: {{cgroup: {cgroup}, events: cpu-clock, frequency: 249, history: true}}}}"
        );
        let Some(rig) = Rig::with_config(&config) else { return };
        crate::sleep_ms(2100);
        let line = format!(
            "exec unshare --pid --fork --mount-proc {} {script}",
            runtime.program.display()
        );
        start_in(&rig, &cgroup, &line).finish();
        let named = weight_with(&rig, "s --weight-by samples", &[";brief"]);
        assert!(named >= 25, "{language:?}: {}", rig.run("report s --format folded"));
    }
}

#[test]
fn functions_that_come_and_go_get_no_wrong_names() {
    for runtime in Language::ALL.into_iter().flat_map(Language::installed) {
        let (Some(rig), cgroup) = (Rig::start(), Scratch::create()) else { return };
        let line = format!(
            "exec {} 200",
            runtime.prepare(&rig, "churn").replace("node ", "node --expose-gc ")
        );
        rig.run(&format!("start {cgroup} --name s {CLOCK}"));
        start_in(&rig, &cgroup, &line).finish();
        rig.run("stop s");
        let (mut right, mut wrong, mut unknown) = (0, Vec::new(), 0);
        for row in list(&rig.json("report s --by comm,stack")["rows"]) {
            let (generation, count) =
                (&row["comm"].as_str().unwrap()[1..], number(&row["samples"]));
            for frame in
                list(&row["stack"]).iter().filter(|frame| frame["kind"] == runtime.language.kind())
            {
                let name = short_name(frame);
                match name.strip_prefix("inner_").or(name.strip_prefix("outer_")) {
                    Some(own) if own == generation => right += count,
                    Some(_) => wrong.extend((0..count).map(|_| format!("{name} in {generation}"))),
                    None => unknown += count * u64::from(name == "[unknown]"),
                }
            }
        }
        println!(
            "{runtime:?}: {right} frames are right, {} wrong and {unknown} marked",
            wrong.len()
        );
        assert!(
            right > 100 && 1000 * wrong.len() as u64 <= right,
            "{runtime:?}: {right} right, and {wrong:?}"
        );
    }
}

#[test]
fn without_bpf_java_is_named_and_python_is_told_of() {
    let (true, Some(java), Some(python)) =
        (has_root(), Language::Java.of_system(), Language::Python.of_system())
    else {
        return;
    };
    let mut daemon = Command::new(binary("workload"));
    daemon.args([&format!("forbid={}", nix::libc::SYS_bpf), "exec"]).arg(binary("cgperfd"));
    let rig = Rig::launch(daemon, "");
    profile_split(&rig, &java, "-e cpu-clock", "compute 100");
    assert!(weight_with(&rig, "s", &["Split.main;Split.work;Split.heavy"]) > 0);
    rig.run("rm s");
    profile_split(&rig, &python, "-e cpu-clock", "compute 50");
    assert!(weight_with(&rig, "s", &["_start", "_PyEval_EvalFrameDefault"]) > 0);
    assert_mentions(
        &rig.run("report s"),
        &["functions are missing, since the daemon cannot load a BPF program"],
    );
}

#[test]
fn other_runtimes_keep_their_native_frames_and_the_report_says_so() {
    for (file, function, note) in [
        ("python2.7", "_PyEval_EvalFrameDefault", "a version that is not known"),
        ("ruby3.1", "vm_exec", "Ruby's and PHP's"),
        ("php-fpm8.2", "execute_ex", "Ruby's and PHP's"),
    ] {
        let (Some(rig), cgroup) = (Rig::start(), Scratch::create()) else { return };
        rig.shell(&format!("cc -O2 -pthread -DNAME={function} $W/stacks.c -o {file}"));
        rig.run(&format!("start {cgroup} --name s -e page-faults"));
        let program = start_in(&rig, &cgroup, &format!("exec ./{file} faults pause")).paused();
        assert_eq!(crate::faults_in(&rig, function), 100);
        assert_mentions(&rig.run("report s"), &[note]);
        program.resume().finish();
    }
}

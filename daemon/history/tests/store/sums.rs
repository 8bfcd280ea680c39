//! Answers, against sums of the same samples taken one by one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cgperf_history::*;
use cgperf_profile::{
    Counts, Detail, Dso, Frame, FrameKind, Key, SourceLine, Stack, SymbolsOnly, Value,
};
use fastrand::Rng;

use crate::fixture::*;

const KEY_SETS: [&str; 16] = [
    "",
    "function",
    "dso",
    "dso,function",
    "build_id",
    "line",
    "pid,function",
    "comm,stack",
    "service_name",
    "service_name,line",
    "time",
    "time,service_name",
    "time,function",
    "time,pid",
    "event,cgroup",
    "exe_build_id",
];

/// With recursion, and with equal names in different files.
fn sample(random: &mut Rng, start: UnixMs) -> Entry {
    let (service, pid) = (random.u8(..3), random.u64(1..4));
    let task = labels(&[
        ("cgroup", &format!("/s{service}/{}", pid % 2)),
        ("service_name", &format!("s{service}")),
        ("exe_build_id", &format!("b{}", start.0 / 100_000_000)),
        ("comm", &format!("t{}", random.u8(..2))),
    ]);
    let depth = random.usize(1..5);
    let frames: Vec<_> = (0..depth)
        .map(|_| frame(&format!("d{}", random.u8(..2)), &format!("f{}", random.u8(..3))))
        .collect();
    let line = random.u32(1..4);
    Entry {
        further_slots: 0,
        task: task.iter().cloned().chain([(Key::PID, Value::Number(pid))]).collect(),
        event: 0,
        stack: Stack::new(&frames),
        leaf: Place {
            offset: line.into(),
            source: Some(SourceLine { file: "a.c".into(), line, function_line: 1 }),
        },
        slot: Some(start.plus(SLOT * random.u32(..1000))),
        counts: Counts { samples: random.u64(1..3), values: vec![random.u64(1..1000)] },
    }
}

/// Some ten days of them, in bursts. The clock is set back twice.
fn scattered_windows(random: &mut Rng) -> Vec<Window> {
    let (mut windows, mut time) = (Vec::new(), START);
    for burst in 0..40 {
        for _ in 0..random.usize(1..20) {
            windows.push(window_of(time, (0..6).map(|_| sample(random, time)).collect()));
            time = time.plus(WINDOW);
        }
        let pause = WINDOW * random.choice([3, 40, 500, 3000, 8000]).unwrap();
        time = if burst % 15 == 14 { time.minus(pause) } else { time.plus(pause) };
    }
    windows
}

fn cell(key: &Key, entry: &Entry, frame: &Frame, step: Duration) -> String {
    match key.as_ref() {
        "function" => frame.name.to_string(),
        "dso" => frame.dso.path.to_string(),
        "build_id" => frame.dso.build_id.as_deref().unwrap().to_owned(),
        "line" => format!("a.c:{}", entry.leaf.offset),
        "stack" => Value::Stack(entry.stack.clone()).to_string(),
        "time" => entry.slot.unwrap().floor(step).0.to_string(),
        "event" => "cycles".into(),
        _ => entry.task.get(key).unwrap().to_string(),
    }
}

/// For each row its samples, its value, and its samples with callees.
type Expected = BTreeMap<String, (u64, u64, u64)>;

fn expected(windows: &[Window], request: &Request, has_totals: bool) -> Expected {
    let mut rows = Expected::new();
    for entry in windows.iter().flat_map(|window| &window.entries) {
        let is_of_process = request
            .process
            .is_none_or(|pid| entry.task.get(&Key::PID) == Some(&Value::Number(pid.into())));
        if !request.span.contains(entry.slot.unwrap())
            || !request.selector.matches(&entry.task)
            || !is_of_process
        {
            continue;
        }
        let name = |frame: &Arc<Frame>| {
            let cells: Vec<_> = request
                .query
                .keys
                .iter()
                .map(|key| cell(key, entry, frame, request.steps.length))
                .collect();
            cells.join("|")
        };
        let own = rows.entry(name(&entry.stack.frames()[0])).or_default();
        (own.0, own.1) = (own.0 + entry.counts.samples, own.1 + entry.counts.values[0]);
        for row in
            entry.stack.frames().iter().filter(|_| has_totals).map(name).collect::<BTreeSet<_>>()
        {
            rows.entry(row).or_default().2 += entry.counts.samples;
        }
    }
    rows
}

fn check(answer: &Answer, windows: &[Window], request: &Request, what: &str) {
    let (keys, mut found) = (&request.query.keys, Expected::new());
    for row in &answer.table.rows {
        let sums = found.entry(row_text(&row.cells)).or_default();
        let total = row.total.as_ref().map_or(0, |it| it.samples);
        *sums = (sums.0 + row.own.samples, sums.1 + row.own.values[0], sums.2 + total);
    }
    let has_totals =
        request.query.callers && (keys.contains(&Key::FUNCTION) || keys.contains(&Key::DSO));
    assert_eq!(
        found,
        expected(windows, request, has_totals),
        "{what} by {keys:?} in {:?}",
        request.span
    );
    assert_eq!(answer.coverage.samples, answer.table.sum().samples);
}

fn random_request(random: &mut Rng, windows: &[Window], keys: &str) -> Request {
    let mut time = || {
        let within = random.choice(windows).unwrap().span.start.plus(SLOT * random.u32(..1000));
        within.floor(random.choice([SLOT, SLOT, WINDOW, MINUTE, HOUR]).unwrap())
    };
    let (a, b) = (time(), time());
    let mut request = by(
        keys,
        if random.u8(..5) == 0 { Span::ALL } else { Span { start: a.min(b), end: a.max(b) } },
    );
    request.query.callers = random.bool();
    request.selector = random
        .choice(["", "", "service_name=s1", "cgroup=/s2/0", "comm=t1"])
        .unwrap()
        .parse()
        .unwrap();
    request.process = (random.u8(..5) == 0).then_some(2);
    request.steps = Steps::of(random.choice([10 * SLOT, WINDOW, 7 * MINUTE, HOUR, DAY]).unwrap());
    request
}

#[test]
fn any_range_by_any_keys_is_exact_from_memory_from_segments_and_from_rollups() {
    for seed in 0..3 {
        let (mut random, root) = (Rng::with_seed(seed), directory());
        let windows = scattered_windows(&mut random);
        let store = holding(root.path(), KEEP, windows.clone());
        let unwritten: Vec<_> = windows.iter().cloned().map(Arc::new).collect();
        let mut ask_some = |what: &str, ask: &dyn Fn(&Request) -> Answer| {
            for keys in KEY_SETS.repeat(3) {
                let request = random_request(&mut random, &windows, keys);
                let answer = ask(&request);
                check(&answer, &windows, &request, what);
                assert_eq!(
                    (answer.coverage.uncut, answer.coverage.folded, answer.coverage.coarse),
                    (None, 0, None)
                );
            }
        };
        ask_some("memory", &|request| {
            let (stored, disk) = (&Selection::default(), &PlainDisk);
            summarize(
                request,
                &Sources { stored, unwritten: &unwritten, disk, symbolizer: &(), reserve: &|_| {} },
            )
        });
        ask_some("segments", &|request| ask(&store, request));
        roll(&store);
        ask_some("rollups", &|request| ask(&store, request));
        let reopened = Store::open(root.path(), KEEP);
        ask_some("reopened", &|request| ask(&reopened, request));
    }
}

#[test]
fn where_only_sums_are_left_the_answer_is_exact_for_the_range_that_it_names() {
    let (mut random, root) = (Rng::with_seed(7), directory());
    let mut windows = scattered_windows(&mut random);
    windows.sort_by_key(|window| window.span.start);
    windows.dedup_by_key(|window| window.span.start);
    let store = holding(root.path(), KEEP, windows.clone());
    drop_slots(&store);
    let mut widened = 0;
    for keys in KEY_SETS.repeat(6).into_iter().filter(|keys| !keys.contains("time")) {
        let mut request = random_request(&mut random, &windows, keys);
        let answer = ask(&store, &request);
        let Some(read) = answer.coverage.span else { continue };
        assert_eq!(answer.coverage.uncut.is_some(), !read.is_within(request.span));
        widened += usize::from(answer.coverage.uncut.is_some());
        request.span = read;
        check(&answer, &windows, &request, "sums");
    }
    assert!(widened > 10);
}

#[test]
fn a_window_on_its_way_to_the_disk_counts_once() {
    let root = directory();
    let store = filled(root.path(), KEEP, 7);
    roll(&store);
    let (stored, unwritten) =
        (store.select("s", Span::ALL), [5, 6, 7].map(|it| Arc::new(window(it))));
    let sources = Sources {
        stored: &stored,
        unwritten: &unwritten,
        disk: &PlainDisk,
        symbolizer: &(),
        reserve: &|_| {},
    };
    assert_eq!(summarize(&by("function", Span::ALL), &sources).table.sum().samples, 28 + 8 * 3);
}

#[test]
fn a_graph_shares_sums_among_its_steps_and_follows_a_call_site() {
    let root = directory();
    let store = filled(root.path(), KEEP, 400);
    drop_slots(&store);
    let span = Span { start: START, end: START.plus(30 * MINUTE) };
    let steps = Steps { origin: START, length: Duration::from_secs(15), is_spread: true };
    let answer =
        ask(&store, &Request { steps, selector: "cgroup=/a".parse().unwrap(), ..by("time", span) });
    assert!(
        answer.table.rows.len() == 120
            && answer.table.rows.iter().all(|row| row.own.values[0] == 45)
    );

    let call_site = vec!["main".into(), "leaf".into()];
    assert_eq!(
        samples(&ask(&store, &Request { call_site, ..by("cgroup", span) })),
        [("/a".into(), 540)].into()
    );
}

#[test]
fn rollups_keep_marks_losses_throttling_new_columns_and_frames_with_their_own_lines() {
    let source = Some(SourceLine { file: "app.py".into(), line: 7, function_line: 3 });
    let caller = Arc::new(
        Frame::new(Dso::named("[jit]"), 0, Some("handle".into()), FrameKind::Jit)
            .with_source(source, false),
    );
    let windows = (0..70).map(|number| {
        let mut window = window(number);
        let waiting = Entry {
            task: labels(&[("cgroup", "/c"), ("wait_kind", "lock")]),
            stack: Stack::new(&[frame("libc", "futex"), caller.clone()]),
            ..entry("", &[""], 1, 1)
        };
        window.entries.extend([
            waiting,
            entry("/a", &["leaf", "[truncated]"], 2, 0),
            entry("/a", &["[unattributed]"], 0, 9),
        ]);
        // Another event comes in front.
        if number >= 33 {
            window.columns.insert(
                0,
                Column {
                    event: cgperf_profile::Event::counting("faults"),
                    generic_name: "".into(),
                },
            );
            for entry in &mut window.entries {
                entry.counts.values.insert(0, 1);
                entry.event = 1;
            }
        }
        window
    });
    let root = directory();
    let store = holding(root.path(), KEEP, windows);
    drop_slots(&store);

    let Answer { table, coverage, .. } = ask(&store, &by("cgroup", Span::ALL));
    let sum_of = |name: &str| {
        table.sum().values[table.events.iter().position(|it| &*it.name == name).unwrap()]
    };
    assert_eq!(["cycles", "faults", "quota_throttled"].map(sum_of), [70 * 47, 37 * 5, 70 * 5]);
    assert_eq!((coverage.losses()["lost"], table.remarks.truncated), (70, 140));
    assert_eq!(coverage.starvation.total().unwrap().throttled_ns, 350);
    assert_eq!(
        samples(&ask(&store, &by("event", Span::ALL))).into_keys().collect::<Vec<_>>(),
        ["cycles"]
    );
    assert_eq!(ask(&store, &by("function", Span::ALL)).table.remarks.unattributed["cycles"], 630);

    let waits = ask(
        &store,
        &Request { selector: "wait_kind=lock".parse().unwrap(), ..by("stack", Span::ALL) },
    );
    assert_eq!(
        waits.table.rows[0].cells,
        [Value::Stack(Stack::new(&[frame("libc", "futex"), caller]))]
    );
}

#[test]
fn inlined_calls_count_as_their_callers_on_request_even_without_stacks() {
    let dso = Dso { detail: Detail::Inlined, ..Dso::named("/app") };
    let call = |name: &str, inlined| {
        Arc::new(
            Frame::new(dso.clone(), 0, Some(name.into()), FrameKind::Native)
                .with_source(None, inlined),
        )
    };
    let stack = Stack::new(&[call("helper", true), call("work", false), call("main", false)]);
    let windows = (0..12).map(|it| {
        window_of(
            window(it).span.start,
            vec![Entry { stack: stack.clone(), ..entry("/", &[""], 1, 1) }],
        )
    });
    let root = directory();
    let store = holding(root.path(), KEEP, windows);
    for _ in 0..2 {
        for (keys, whole, plain) in
            [("function", "helper", "work"), ("stack", "main;work;helper", "main;work")]
        {
            let mut request = by(keys, Span::ALL);
            assert_eq!(samples(&ask(&store, &request)), [(whole.into(), 12)].into());
            request.query.symbols_only = SymbolsOnly::All;
            assert_eq!(samples(&ask(&store, &request)), [(plain.into(), 12)].into());
        }
        drop_slots(&store);
    }
}

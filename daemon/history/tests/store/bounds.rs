//! What is given up when there are more stacks, processes or cgroups than room.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use cgperf_history::*;
use cgperf_profile::{Dso, Frame, FrameKind, Key, Stack, Value};

use crate::fixture::*;

const LIGHT: u64 = 90_000;

/// In one minute, that many stacks with a sample each, through 100 leaves. Then one with as many samples.
fn many_stacks(root: &std::path::Path) -> Arc<Store> {
    let frames: Vec<_> = (0..1000).map(|number| frame("app", &format!("f{number}"))).collect();
    let main = frame("app", "main");
    let light = |number: usize| Entry {
        stack: Stack::new(&[
            frames[number % 100].clone(),
            frames[100 + number / 100].clone(),
            main.clone(),
        ]),
        leaf: Place { offset: 1 + number as u64, source: None },
        ..entry("/app", &[""], 1, 1)
    };
    let heavy = Entry {
        stack: Stack::new(&[frame("app", "regression"), main.clone()]),
        ..entry("/app", &[""], LIGHT, LIGHT)
    };
    let windows = [
        window_of(START, (0..LIGHT as usize).map(light).collect()),
        window_of(START.plus(5 * WINDOW), vec![heavy]),
    ];
    holding(root, KEEP, windows)
}

fn by_leaf(answer: &Answer) -> BTreeMap<String, u64> {
    let mut leaves = BTreeMap::new();
    for (stack, samples) in samples(answer) {
        *leaves.entry(stack.rsplit(';').next().unwrap().to_owned()).or_default() += samples;
    }
    leaves
}

#[test]
fn the_lightest_stacks_go_and_their_samples_stay_with_their_leaf_and_cgroup() {
    let root = directory();
    let store = many_stacks(root.path());
    let light = (0..100).map(|number| (format!("f{number}"), LIGHT / 100));
    let functions: BTreeMap<_, _> = light.chain([("regression".into(), LIGHT)]).collect();
    // First the query's memory is short, and then the rollup's room.
    for budget in [1 << 20, 1 << 30] {
        let mut request = Request { budget, ..by("function", Span::ALL) };
        request.query.callers = true;
        let answer = ask(&store, &request);
        assert_eq!((samples(&answer), answer.coverage.folded), (functions.clone(), 0));
        let total_of = |name: &str| {
            answer.table.rows.iter().find(|row| row.cells == [name.into()]).unwrap().total.clone()
        };
        assert_eq!(["main", "f500"].map(|name| total_of(name).unwrap().samples), [2 * LIGHT, 100]);

        let answer = ask(&store, &Request { budget, ..by("cgroup,stack", Span::ALL) });
        let stacks = samples(&answer);
        assert_eq!((by_leaf(&answer), stacks["/app|main;regression"]), (functions.clone(), LIGHT));
        let dropped: u64 =
            stacks.iter().filter(|(it, _)| it.starts_with("/app|[other];")).map(|(_, it)| it).sum();
        assert!(dropped > 0 && dropped == answer.coverage.folded);

        let lines = samples(&ask(&store, &Request { budget, ..by("function,line", Span::ALL) }));
        assert_eq!(
            lines.iter().filter(|(it, _)| it.starts_with("f7|")).map(|(_, it)| it).sum::<u64>(),
            LIGHT / 100
        );
        assert!(lines.contains_key("f7|f7 ([other])"));

        // A flame graph keeps the width of all that it shows.
        let drawn = samples(&ask(
            &store,
            &Request { budget, drawn_frames: Some(5000), ..by("stack", Span::ALL) },
        ));
        assert_eq!(
            (drawn["main;regression"], drawn["main;f500;[other]"], drawn.len()),
            (LIGHT, 100, 901)
        );
        drop_slots(&store);
    }
}

#[test]
fn a_query_keeps_to_its_budget_and_its_sum_whatever_its_keys() {
    const BUDGET: usize = 256 << 10;
    let root = directory();
    let windows = (0..60).map(|number| {
        let of = |it| {
            entry(&format!("/{}", number * 100 + it), &[format!("f{}", number * 100 + it)], 1, 1)
        };
        window_of(
            window(number).span.start,
            (0..100).map(of).chain([entry("/hot", &["hot"], 50, 50)]).collect(),
        )
    });
    let store = holding(root.path(), KEEP, windows);
    roll(&store);
    for (keys, hot) in
        [("function", "hot"), ("cgroup", "/hot"), ("cgroup,stack", "/hot|hot"), ("line", "hot")]
    {
        let (most, stored) = (Cell::new(0), store.select("s", Span::ALL));
        let reserve = |bytes| most.set(most.get().max(bytes));
        let sources = Sources {
            stored: &stored,
            unwritten: &[],
            disk: &PlainDisk,
            symbolizer: &(),
            reserve: &reserve,
        };
        let answer = summarize(&Request { budget: BUDGET, ..by(keys, Span::ALL) }, &sources);
        assert_eq!((answer.table.sum().samples, samples(&answer)[hot]), (9000, 3000), "{keys}");
        assert!(
            answer.coverage.folded > 3000 && (BUDGET / 2..2 * BUDGET).contains(&most.get()),
            "{keys}: {most:?}"
        );
    }
}

#[test]
fn light_processes_lose_their_pid_in_rollups_and_keep_it_in_segments() {
    let root = directory();
    let of_process = |pid: u64| Entry {
        task: [
            (Key::CGROUP, "/build".into()),
            (Key::COMM, "cc".into()),
            (Key::PID, Value::Number(pid)),
        ]
        .into_iter()
        .collect(),
        ..entry("", &["parse"], if pid == 0 { 1000 } else { 1 }, 1)
    };
    let store = holding(
        root.path(),
        KEEP,
        [window_of(START.plus(5 * WINDOW), (0..5000).map(of_process).collect())],
    );
    let of = |pid| {
        let answer = ask(&store, &Request { process: Some(pid), ..by("function", Span::ALL) });
        (answer.table.sum().samples, answer.coverage.unselectable)
    };
    roll(&store);
    assert_eq!((of(4999), ask(&store, &by("pid", Span::ALL)).table.rows.len()), ((1, 0), 5000));

    drop_slots(&store);
    let pids = samples(&ask(&store, &by("comm,pid", Span::ALL)));
    assert_eq!((pids["cc|0"], pids.values().sum::<u64>()), (1000, 5999));
    assert_eq!((of(0).0, of(4999)), (1000, (0, pids["cc|[other]"])));
}

#[test]
fn light_cgroups_keep_their_service_and_are_shown_to_no_other_cgroups_reader() {
    let root = directory();
    let windows = (0..10).map(|minute| {
        let job = |number| Entry {
            task: labels(&[
                ("cgroup", &format!("/jobs/{minute}-{number}")),
                ("service_name", "job"),
                ("pod", "p"),
            ]),
            ..entry("", &["run"], 1, 1)
        };
        window_of(
            START.plus(MINUTE * minute + 5 * WINDOW),
            (0..1000).map(job).chain([entry("/db", &["query"], 9, 9)]).collect(),
        )
    });
    let store = holding(root.path(), KEEP, windows);
    roll(&store);
    for finer in files_in(root.path()).iter().filter(|it| it.extension().unwrap() != "10m") {
        std::fs::remove_file(finer).unwrap();
    }
    let store = Store::open(root.path(), KEEP);
    let of = |selector: Selector| {
        let answer = ask(&store, &Request { selector, ..by("function", Span::ALL) });
        (answer.table.sum().samples, answer.coverage.unselectable)
    };
    let folded = samples(&ask(&store, &by("cgroup", Span::ALL)))["[other]"];
    assert_eq!(of("service_name=job".parse().unwrap()), (10_000, 0));
    assert_eq!(of("pod=p".parse().unwrap()), (10_000 - folded, folded));
    assert_eq!(of(Selector::default().and_within(vec!["/db".into()])).0, 90);
}

#[test]
fn a_flame_graph_has_just_the_frames_that_are_wide_enough_under_their_own_labels() {
    let root = directory();
    let shared =
        |it: u64| entry(&format!("/{it}"), &["leaf", "main"], if it == 0 { 900 } else { 1 }, 0);
    let store = holding(root.path(), KEEP, [window_of(START, (0..100).map(shared).collect())]);
    let request = Request { drawn_frames: Some(10), ..by("cgroup,stack", Span::ALL) };
    let drawn = samples(&ask(&store, &request));
    assert_eq!((drawn["/0|main;leaf"], drawn["/1|[other]"], drawn.len()), (900, 1, 100));
}

#[test]
fn a_flame_graphs_frames_keep_their_kinds() {
    let root = directory();
    let kinds = [FrameKind::Kernel, FrameKind::Python, FrameKind::Native];
    let frames =
        kinds.map(|it| Arc::new(Frame::new(Dso::named("/app"), 0, Some(it.name().into()), it)));
    let mixed = Entry { stack: Stack::new(&frames), ..entry("/", &["f"], 1, 1) };
    let store = holding(root.path(), KEEP, [window_of(START, vec![mixed])]);
    let table = ask(&store, &Request { drawn_frames: Some(10), ..by("stack", Span::ALL) }).table;
    let Value::Stack(stack) = &table.rows[0].cells[0] else { panic!("it has no stack") };
    assert_eq!(stack.frames().iter().map(|it| it.kind).collect::<Vec<_>>(), kinds);
}

#[test]
fn samples_without_a_line_take_one_row_however_many_builds_they_ran_in() {
    let root = directory();
    let of_build = |build: u64| {
        let dso = Dso { build_id: Some(build.to_string().into()), ..Dso::named("/app") };
        (0..50).map(move |function| {
            let frame =
                Frame::new(dso.clone(), 0, Some(format!("f{function}").into()), FrameKind::Native);
            let leaf = Place { offset: 1 + function, source: None };
            Entry { stack: Stack::new(&[frame.into()]), leaf, ..entry("/", &["f"], 1, 1) }
        })
    };
    let store =
        holding(root.path(), KEEP, [window_of(START, (0..200).flat_map(of_build).collect())]);
    let answer = ask(&store, &Request { budget: 512 << 10, ..by("function,line", Span::ALL) });
    let of_function = |name: &str| -> u64 {
        let rows = answer.table.rows.iter().filter(|row| row.cells[0].to_string() == name);
        rows.map(|row| row.own.samples).sum()
    };
    assert!(answer.table.remarks.folded > 0);
    assert!((0..50).all(|function| of_function(&format!("f{function}")) == 200));
}

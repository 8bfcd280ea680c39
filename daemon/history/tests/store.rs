use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cgperf_history::*;
use cgperf_profile::{Counts, Detail, Dso, Event, Frame, Hint, Key, Labels, Query, Stack};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const HOUR: Duration = Duration::from_secs(3600);
const START: UnixMs = UnixMs(1_800_000_000_000);
const KEEP: Retention =
    Retention { max_age: Duration::from_secs(86_400), max_bytes: 1 << 30, coarsen_after: HOUR };

fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|&(key, value)| (Key::new(key), value.into())).collect()
}

fn entry(cgroup: &str, stack: &[impl AsRef<str>], samples: u64, value: u64) -> Entry {
    let frames: Vec<_> =
        stack.iter().map(|name| Arc::new(Frame::placeholder(name.as_ref()))).collect();
    Entry {
        task: labels(&[("cgroup", cgroup)]),
        event: 0,
        stack: Stack::new(&frames),
        counts: Counts { samples, values: vec![value] },
    }
}

/// It has `number + 3` samples.
fn window(number: u64) -> Window {
    let start = UnixMs(START.0 + number * 10_000);
    Window {
        span: Span { start, end: UnixMs(start.0 + 10_000) },
        columns: vec![Column { event: Event::counting("cycles"), generic_name: "cycles".into() }],
        entries: vec![
            entry("/a", &["leaf", "main"], 3, 30),
            entry("/b", &[&format!("f{}", number % 7), "main"], number, 7),
        ],
        starvation: vec![(
            labels(&[("cgroup", "/a")]),
            Starvation { throttled_ns: 5, ..Starvation::default() },
        )],
        losses: [("lost".into(), 1)].into(),
        notes: Vec::new(),
    }
}

fn appender(store: &Arc<Store>) -> Appender {
    Appender::new(store, "s", Box::new(|file, offset, bytes| file.write_all_at(&bytes, offset)))
}

fn filled(root: &Path, retention: Retention, windows: u64) -> Arc<Store> {
    let store = Arc::new(Store::open(root, retention));
    let mut appender = appender(&store);
    (0..windows).for_each(|number| appender.append(&window(number)).unwrap());
    store
}

fn read(store: &Store, span: Span) -> (Vec<Window>, Vec<String>) {
    let mut windows = Vec::new();
    let damage = store.select("s", span).read(|window| windows.push(window));
    (windows, damage)
}

#[test]
fn a_store_of_version_1_opens_whole() {
    let store = Store::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-1"), KEEP);
    assert_eq!(read(&store, Span::ALL), ((0..3).map(window).collect(), Vec::new()));
}

#[test]
fn inlining_hints_and_quotas_are_stored() {
    let dso = Dso { detail: Detail::Inlined, ..Dso::named("/app") };
    let frame = Frame::new(dso, 0, Some("helper".into()), cgperf_profile::FrameKind::Native)
        .with_source(None, true)
        .with_hint(Some(Hint::SymbolMemory));
    let mut written = window(0);
    written.entries[0].stack = Stack::new(&[frame.into()]);
    written.starvation[0].1 = Starvation {
        quota: Quota::Limited {
            runtime: Duration::from_millis(10),
            period: Duration::from_millis(100),
        },
        throttled_ns: 9,
        throttled_periods: 2,
        pressure: Some(Pressure { some_ns: 5000, full_ns: 3000 }),
        is_above: true,
    };
    let root = tempfile::tempdir().unwrap();
    let store = Arc::new(Store::open(root.path(), KEEP));
    appender(&store).append(&written).unwrap();
    assert_eq!(read(&store, Span::ALL).0, [written]);
}

#[test]
fn a_range_opens_only_its_own_files_and_a_damaged_one_costs_only_itself() {
    let root = tempfile::tempdir().unwrap();
    filled(root.path(), KEEP, 180);
    let second = root.path().join(format!("s/{}.seg", window(60).span.start.0));
    std::fs::File::options().write(true).open(&second).unwrap().write_all_at(b"rot", 30).unwrap();
    let store = Store::open(root.path(), KEEP);
    let range = Span { start: UnixMs(window(130).span.start.0 + 1), end: window(132).span.start };
    assert_eq!(read(&store, range), (vec![window(130), window(131)], Vec::new()));
    let (windows, damage) = read(&store, Span::ALL);
    assert_eq!(windows, (0..60).chain(120..180).map(window).collect::<Vec<_>>());
    assert!(damage.len() == 1 && damage[0].contains(second.to_str().unwrap()), "{damage:?}");

    let mut cursor = Cursor::at(&store, window(59).span.start);
    let followed = [0; 3].map(|_| cursor.next(&store, "s").ok());
    assert_eq!(followed, [Some(Some(window(59))), None, Some(Some(window(120)))]);
}

#[test]
fn coarsening_keeps_every_sum_even_when_cut_short() {
    let root = tempfile::tempdir().unwrap();
    let store = filled(root.path(), KEEP, 400);
    let first = root.path().join(format!("s/{}.seg", START.0));
    std::fs::hard_link(&first, root.path().join("spare")).unwrap();
    store.coarsen(START.plus(2 * HOUR), &mut |_, _| false).unwrap();
    std::fs::rename(root.path().join("spare"), first).unwrap();
    for store in [&store, &Store::open(root.path(), KEEP)] {
        let (windows, all, keys) =
            (read(store, Span::ALL).0, Selector::default(), Query::by(&[Key::CGROUP]));
        assert_eq!(windows.len(), 60 + 40);
        let mut summary = Summary::new(&keys, &all, 1 << 20);
        windows.into_iter().for_each(|window| summary.add(window));
        let (table, coverage) = summary.finish();
        assert_eq!(
            table.sum(),
            Counts { samples: 399 * 200 + 1200, values: vec![37 * 400, 5 * 400] }
        );
        assert_eq!((coverage.losses["lost"], coverage.profiled.as_secs()), (400, 4000));
    }
}

#[test]
fn the_oldest_go_first_by_age_and_by_size() {
    let roots = [0; 2].map(|_| tempfile::tempdir().unwrap());
    let young = filled(roots[0].path(), Retention { max_age: HOUR, ..KEEP }, 480);
    assert_eq!(read(&young, Span::ALL).0.first(), Some(&window(120)));
    let small = filled(roots[1].path(), Retention { max_bytes: 16_000, ..KEEP }, 480);
    let on_disk: u64 = std::fs::read_dir(roots[1].path().join("s"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    assert!((14_000..=16_000).contains(&on_disk), "{on_disk}");
    assert_eq!(read(&small, Span::ALL).0.last(), Some(&window(479)));
}

/// The window of that number, as a clock that is `ahead` would have stamped it.
fn stamped_ahead(number: u64, ahead: Duration) -> Window {
    let Span { start, end } = window(number).span;
    Window { span: Span { start: start.plus(ahead), end: end.plus(ahead) }, ..window(number) }
}

#[test]
fn a_clock_that_is_ahead_ages_nothing_but_the_size_limit_still_holds() {
    let root = tempfile::tempdir().unwrap();
    let store = filled(root.path(), Retention { max_age: HOUR, ..KEEP }, 300);
    let future = stamped_ahead(300, 360 * HOUR);
    appender(&store).append(&future).unwrap();
    assert_eq!(read(&store, Span::ALL).0.len(), 301);
    let reopened = Store::open(root.path(), Retention { max_age: HOUR, ..KEEP });
    reopened.trim(future.span.end);
    assert_eq!(read(&reopened, Span::ALL).0.len(), 301);

    // Forty minutes were recorded after the first file, so it goes after twenty more.
    let mut later = appender(&store);
    (301..419).for_each(|number| later.append(&stamped_ahead(number, 360 * HOUR)).unwrap());
    assert_eq!(read(&store, Span::ALL).0.first(), Some(&window(0)));
    later.append(&stamped_ahead(419, 360 * HOUR)).unwrap();
    assert_eq!(read(&store, Span::ALL).0.first(), Some(&window(60)));

    store.retention.lock().max_bytes = 0;
    store.trim(START);
    assert_eq!(read(&store, Span::ALL).0, []);
}

#[test]
fn a_cursor_gives_every_window_once_however_the_clock_is_set() {
    let root = tempfile::tempdir().unwrap();
    let store = Arc::new(Store::open(root.path(), KEEP));
    let (mut appender, mut cursor) = (appender(&store), Cursor::at(&store, START));
    // Ahead, back to the right time, and then back to a time that has a file already.
    for written in
        [window(0), stamped_ahead(1, 360 * HOUR), window(2), window(3), window(0), window(1)]
    {
        appender.append(&written).unwrap();
        assert_eq!(cursor.next(&store, "s"), Ok(Some(written)));
        cursor.close_file();
        assert_eq!(cursor.next(&store, "s"), Ok(None));
    }
    let ahead = Moment { wall: START.plus(360 * HOUR), ..Moment::now() };
    assert!(store.age_of("s", window(1).span, ahead) < HOUR);
}

#[test]
fn a_requests_selectors_share_one_limit() {
    let many = |count, selector: &str| Selector::parse_all(&vec![selector.to_owned(); count]);
    assert_eq!(many(256, r#"{pod=~"web-.*"}"#).unwrap().len(), 256);
    assert!(many(257, "pod=web").unwrap_err().contains("256 selectors"));
    assert!(many(1, r"{pod=~`\w{8}`}").is_ok());
    assert!(many(100, r"{pod=~`\w{8}`}").unwrap_err().contains("2 MiB together"));
}

#[test]
fn selectors_read_as_people_and_grafana_write_them() {
    let id = "ab".repeat(32);
    let task = labels(&[
        ("namespace", "prod"),
        ("pod", "web-1"),
        ("unit", "x.service"),
        ("container", "app"),
        ("container_id", &id),
    ]);
    let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&task);
    for text in [
        "",
        "{}",
        " Pod = prod/web-1 ",
        "unit=x,container=ABABABABABAB",
        r#"{"pod"=~"web-.*", image="", namespace!='dev',}"#,
    ] {
        assert!(matches(text), "{text}");
    }
    for text in ["pod=dev/web-1", "container=abab", r#"{pod=~"web"}"#, "{pod!~`.*`}"] {
        assert!(!matches(text), "{text}");
    }
    for text in ["pod", "pod=", "{pod=\"a\"", "pod=~("] {
        assert!(text.parse::<Selector>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_window_reads_back_and_any_damage_leaves_a_true_prefix(
        entries in prop::collection::vec((".{0,3}", prop::collection::vec("[a-c]|.{0,4}", 0..6), 0..1_u64 << 30, any::<u64>()), 0..20),
        (place, flip, cut) in (any::<prop::sample::Index>(), 1..=255_u8, any::<bool>()),
    ) {
        let root = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::open(root.path(), KEEP));
        let entries = entries.iter().map(|(cgroup, stack, samples, value)| entry(cgroup, stack, *samples, *value)).collect();
        let (written, mut appender) = ([window(0), Window { entries, ..window(1) }], appender(&store));
        written.iter().for_each(|window| appender.append(window).unwrap());
        let whole = read(&store, Span::ALL).0;
        prop_assert!(whole[1].entries.len() == written[1].entries.len() && written[1].entries.iter().all(|entry| whole[1].entries.contains(entry)));

        let path = root.path().join(format!("s/{}.seg", START.0));
        let mut bytes = std::fs::read(&path).unwrap();
        let place = place.index(bytes.len());
        if cut { bytes.truncate(place) } else { bytes[place] ^= flip }
        std::fs::write(path, bytes).unwrap();
        let (windows, damage) = read(&store, Span::ALL);
        prop_assert!(windows.len() < 2 && whole.starts_with(&windows) && damage.len() == 1);
    }

    #[test]
    fn a_quoted_value_selects_itself_and_no_text_panics(value in ".*", noise in r#"[a={}~!,"'`\\ (*é]{0,16}"#) {
        let quoted = value.replace('\\', r"\\").replace('"', "\\\"");
        let selector: Selector = format!("{{a=\"{quoted}\"}}").parse().unwrap();
        let other = format!("{value}x");
        prop_assert!(selector.matches(&labels(&[("a", &value)])) && !selector.matches(&labels(&[("a", &other)])));
        let _ = noise.parse::<Selector>();
    }
}

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cgperf_history::*;
use cgperf_profile::{Counts, Dso, Event, Frame, FrameKind, Key, Labels, Query, Stack};
use proptest::test_runner::{Config, RngSeed};

pub const MINUTE: Duration = Duration::from_mins(1);
pub const HOUR: Duration = Duration::from_hours(1);
pub const DAY: Duration = Duration::from_hours(24);
/// On a multiple of an hour.
pub const START: UnixMs = UnixMs(1_800_000_000_000);
pub const KEEP: Retention =
    Retention { max_age: Duration::from_hours(14 * 24), max_bytes: 1 << 30, coarsen_after: None };
pub const UNPROTECTED: Protection = Protection { windows_from: UnixMs::MAX, trusts_clock: true };

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|&(key, value)| (Key::new(key), value.into())).collect()
}

/// Its build id is its file's name.
pub fn frame(file: &str, name: &str) -> Arc<Frame> {
    let dso = Dso { build_id: Some(file.into()), ..Dso::named(&format!("/{file}")) };
    Frame::new(dso, 0, Some(name.into()), FrameKind::Native).into()
}

pub fn entry(cgroup: &str, stack: &[impl AsRef<str>], samples: u64, value: u64) -> Entry {
    let frames: Vec<_> =
        stack.iter().map(|name| Arc::new(Frame::placeholder(name.as_ref()))).collect();
    Entry {
        task: labels(&[("cgroup", cgroup)]),
        event: 0,
        stack: Stack::new(&frames),
        leaf: Place::default(),
        slot: None,
        further_slots: 0,
        counts: Counts { samples, values: vec![value] },
    }
}

pub fn window_of(start: UnixMs, entries: Vec<Entry>) -> Window {
    Window {
        span: Span { start, end: start.plus(WINDOW) },
        columns: vec![Column { event: Event::counting("cycles"), generic_name: "cycles".into() }],
        entries,
        ..Window::default()
    }
}

/// It has `number + 3` samples.
pub fn window(number: u64) -> Window {
    let entries = vec![
        entry("/a", &["leaf", "main"], 3, 30),
        entry("/b", &[&format!("f{}", number % 7), "main"], number, 7),
    ];
    Window {
        starvation: vec![(
            labels(&[("cgroup", "/a")]),
            Starvation { throttled_ns: 5, ..Starvation::default() },
        )],
        losses: [("lost".into(), 1)].into(),
        ..window_of(UnixMs(START.0 + number * 10_000), entries)
    }
}

/// The window of that number, as a clock that is `ahead` would have stamped it.
pub fn stamped_ahead(number: u64, ahead: Duration) -> Window {
    let Span { start, end } = window(number).span;
    Window { span: Span { start: start.plus(ahead), end: end.plus(ahead) }, ..window(number) }
}

pub fn appender(store: &Arc<Store>) -> Appender {
    Appender::new(store, "s", Box::new(|file, offset, bytes| file.write_all_at(&bytes, offset)))
}

/// Rollups are synced, which takes no time in memory.
pub fn directory() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

pub fn holding(
    root: &Path,
    retention: Retention,
    windows: impl IntoIterator<Item = Window>,
) -> Arc<Store> {
    let store = Arc::new(Store::open(root, retention));
    let mut appender = appender(&store);
    windows.into_iter().for_each(|window| appender.append(&window).unwrap());
    store
}

pub fn filled(root: &Path, retention: Retention, windows: u64) -> Arc<Store> {
    holding(root, retention, (0..windows).map(window))
}

pub fn roll(store: &Store) {
    let mut roller = Roller::default();
    while roller.step(store, Work::Current) || roller.step(store, Work::Upgrade) {}
}

/// Leaves only the rollups of all that has any.
pub fn drop_slots(store: &Store) {
    roll(store);
    store.retention.lock().coarsen_after = Some(Duration::ZERO);
    store.coarsen(UnixMs::MAX, UNPROTECTED);
}

pub fn read(store: &Store, span: Span) -> (Vec<Window>, Vec<String>) {
    let mut windows = Vec::new();
    let damage = store.select("s", span).read(|window| windows.push(window));
    (windows, damage)
}

pub fn files_in(root: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        std::fs::read_dir(root.join("s")).unwrap().map(|it| it.unwrap().path()).collect();
    files.sort();
    files
}

/// Notes how much is read of each file.
#[derive(Default)]
pub struct CountingDisk(pub RefCell<BTreeMap<PathBuf, u64>>);

impl Disk for CountingDisk {
    fn read(&self, path: &Path, ranges: &[Range<u64>]) -> std::io::Result<Vec<Vec<u8>>> {
        let bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        *self.0.borrow_mut().entry(path.to_owned()).or_default() += bytes;
        PlainDisk.read(path, ranges)
    }
}

pub fn by(keys: &str, span: Span) -> Request {
    Request::new(Query::by(&keys.split_terminator(',').map(Key::new).collect::<Vec<_>>()), span)
}

pub fn ask_with(
    store: &Store,
    session: &str,
    request: &Request,
    disk: &dyn Disk,
    symbolizer: &dyn Symbolizer,
) -> Answer {
    let stored = store.select(session, request.span.widened(SLOT));
    summarize(
        request,
        &Sources { stored: &stored, unwritten: &[], disk, symbolizer, reserve: &|_| {} },
    )
}

pub fn ask(store: &Store, request: &Request) -> Answer {
    ask_with(store, "s", request, &PlainDisk, &())
}

pub fn row_text(cells: &[cgperf_profile::Value]) -> String {
    cells.iter().map(ToString::to_string).collect::<Vec<_>>().join("|")
}

/// By the cells of each row that has any.
pub fn samples(answer: &Answer) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    for row in answer.table.rows.iter().filter(|row| row.own.samples > 0) {
        *sums.entry(row_text(&row.cells)).or_default() += row.own.samples;
    }
    sums
}

//! Windows, as they are written and read back.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use cgperf_history::*;
use cgperf_profile::{Detail, Dso, Frame, Hint, Stack};
use proptest::prelude::*;

use crate::fixture::*;

#[test]
fn inlining_hints_and_quotas_are_stored() {
    let dso = Dso { detail: Detail::Inlined, ..Dso::named("/app") };
    let frame = Frame::new(dso, 0, Some("helper".into()), cgperf_profile::FrameKind::Native)
        .with_source(None, true)
        .with_hint(Some(Hint::SymbolMemory));
    let mut written = window(0);
    written.entries[0].stack = Stack::new(&[frame.into()]);
    written.starvation[0].1 = Starvation {
        memory: MemoryUse {
            readings: Some([1, 2].map(|it| MemoryReading {
                time: UnixMs(it),
                anonymous: it << 30,
                in_files: it << 10,
            })),
            pressure: Some(Pressure { some_ns: 7000, full_ns: 3000 }),
        },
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
    let second = root.path().join(format!("s/{}.1.seg", window(60).span.start.0));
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
        cursor.free_memory();
        assert_eq!(cursor.next(&store, "s"), Ok(None));
    }
    let ahead = Moment { wall: START.plus(360 * HOUR), ..Moment::now() };
    assert!(store.age_of("s", window(1).span, ahead) < HOUR);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_window_reads_back_and_any_damage_leaves_a_true_prefix(
        entries in prop::collection::vec((".{0,3}", prop::collection::vec("[a-c]|.{0,4}", 0..6), 0..1_u64 << 30, any::<u64>(), any::<u64>()), 0..20),
        (place, flip, cut) in (any::<prop::sample::Index>(), 1..=255_u8, any::<bool>()),
    ) {
        let root = directory();
        let start = window(1).span.start;
        let entries = (0..).zip(&entries).map(|(index, (cgroup, stack, samples, value, offset))| Entry {
            leaf: Place { offset: *offset, source: None },
            slot: Some(start.plus(SLOT * index * index)),
            ..entry(cgroup, stack, *samples, *value)
        });
        let written = [window(0), Window { entries: entries.collect(), ..window(1) }];
        let store = holding(root.path(), KEEP, written.clone());
        let whole = read(&store, Span::ALL).0;
        prop_assert!(whole[1].entries.len() == written[1].entries.len() && written[1].entries.iter().all(|entry| whole[1].entries.contains(entry)));

        let path = &files_in(root.path())[0];
        let mut bytes = std::fs::read(path).unwrap();
        let place = place.index(bytes.len());
        if cut { bytes.truncate(place) } else { bytes[place] ^= flip }
        std::fs::write(path, bytes).unwrap();
        let (windows, damage) = read(&store, Span::ALL);
        prop_assert!(windows.len() < 2 && whole.starts_with(&windows) && damage.len() == 1);
    }
}

//! Making rollups, and what a query then reads.

use std::sync::Arc;

use cgperf_history::*;
use proptest::prelude::*;

use crate::fixture::*;

fn sum_of(store: &Store) -> (u64, Vec<String>) {
    let answer = ask(store, &by("function", Span::ALL));
    (answer.table.sum().samples, [&answer.damage, answer.coverage.notes()].concat())
}

fn samples_in(windows: u64) -> u64 {
    (0..windows).map(|number| number + 3).sum()
}

#[test]
fn a_kill_at_any_step_loses_and_doubles_nothing() {
    let root = directory();
    for number in 0..400 {
        // Each process writes a window, makes a rollup if one is due, and dies in the next.
        let store =
            Arc::new(Store::open(root.path(), Retention { coarsen_after: Some(MINUTE), ..KEEP }));
        appender(&store).append(&window(number)).unwrap();
        assert_eq!(sum_of(&store), (samples_in(number + 1), Vec::new()));
        Roller::default().step(&store, Work::Current);
        store.coarsen(window(number).span.end, UNPROTECTED);
        std::fs::write(root.path().join("s/unfinished"), b"CGPH\x02\0\0\0half").unwrap();
    }
    let store = Store::open(root.path(), KEEP);
    assert_eq!(sum_of(&store), (samples_in(400), Vec::new()));
    let count = |ending| {
        files_in(root.path()).iter().filter(|it| it.to_str().unwrap().ends_with(ending)).count()
    };
    assert_eq!([".1.1m", ".1.10m", ".1.1h", "unfinished"].map(count), [66, 6, 1, 0]);
}

#[test]
fn a_clock_that_is_set_back_into_summed_time_adds_to_it() {
    let root = directory();
    for _ in 0..2 {
        drop_slots(&filled(root.path(), KEEP, 100));
    }
    assert_eq!(sum_of(&Store::open(root.path(), KEEP)), (2 * samples_in(100), Vec::new()));
}

#[test]
fn a_query_reads_few_files_however_long_its_range_and_only_its_own_services_blocks() {
    let root = directory();
    let windows = (0..14 * 24 * 2).map(|number| {
        let of = |it: u32| {
            entry(
                &format!("/{}", it % 20),
                &[format!("{:x}", fastrand::Rng::with_seed(it.into()).u128(..))],
                1,
                1,
            )
        };
        window_of(
            START.plus(30 * MINUTE * number),
            (0..if number % 48 == 0 { 2000 } else { 20 }).map(of).collect(),
        )
    });
    let store = holding(root.path(), KEEP, windows);
    roll(&store);
    let span = Span { start: START.plus(HOUR + MINUTE), end: START.plus(13 * DAY + 7 * HOUR) };
    let read = |selector: &str| {
        let disk = CountingDisk::default();
        ask_with(
            &store,
            "s",
            &Request { selector: selector.parse().unwrap(), ..by("function", span) },
            &disk,
            &(),
        );
        let files = disk.0.into_inner();
        (files.len(), files.into_values().sum::<u64>())
    };
    let ((files, of_host), (_, of_service)) = (read(""), read("cgroup=/7"));
    assert!(files < 24 && of_service < of_host / 8, "{files} {of_service} {of_host}");
}

#[test]
fn a_damaged_segment_is_named_in_the_rollups_that_lack_its_windows() {
    let root = directory();
    let store = filled(root.path(), KEEP, 120);
    let first = &files_in(root.path())[0];
    std::fs::write(first, vec![0; first.metadata().unwrap().len() as usize]).unwrap();
    drop_slots(&store);
    let (samples, notes) = sum_of(&store);
    assert_eq!(samples, samples_in(120) - samples_in(60));
    assert!(notes.len() == 1 && notes[0].contains(first.to_str().unwrap()), "{notes:?}");
}

#[test]
fn a_rollup_that_cannot_be_written_loses_nothing_and_is_made_later() {
    let root = directory();
    let store = filled(root.path(), KEEP, 20);
    let obstacle = root.path().join("s/unfinished");
    std::fs::create_dir(&obstacle).unwrap();
    drop_slots(&store);
    assert_eq!(read(&store, Span::ALL).0.len(), 20);
    std::fs::remove_dir(obstacle).unwrap();
    roll(&store);
    assert_eq!((files_in(root.path()).len(), sum_of(&store).0), (4, samples_in(20)));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_damaged_rollup_gives_the_right_answer_or_is_named(
        (place, flip, cut) in (any::<prop::sample::Index>(), 1..=255_u8, any::<bool>()),
        keys in prop::sample::select(vec!["function", "stack", "line", "time", "cgroup"]),
        has_segment in any::<bool>(),
    ) {
        let root = directory();
        let store = filled(root.path(), KEEP, 6);
        if has_segment { roll(&store) } else { drop_slots(&store) }
        let whole = samples(&ask(&store, &by(keys, Span::ALL)));

        let path = &files_in(root.path())[0];
        let mut bytes = std::fs::read(path).unwrap();
        let place = place.index(bytes.len());
        if cut { bytes.truncate(place) } else { bytes[place] ^= flip }
        std::fs::write(path, bytes).unwrap();
        let answer = ask(&Store::open(root.path(), KEEP), &by(keys, Span::ALL));
        prop_assert!(samples(&answer) == whole || answer.damage.len() == 1);
        prop_assert!(!(cut && has_segment) || samples(&answer) == whole);
    }
}

#[test]
fn a_damaged_block_costs_only_its_own_service() {
    let root = directory();
    let three = |number| {
        let entries = ["/a", "/b", "/c"].map(|cgroup| entry(cgroup, &["f"], 1, 1));
        window_of(window(number).span.start, entries.into())
    };
    let store = holding(root.path(), KEEP, (0..6).map(three));
    drop_slots(&store);
    let [rollup] = &files_in(root.path())[..] else { panic!("{:?}", files_in(root.path())) };
    let mut bytes = std::fs::read(rollup).unwrap();
    // It is in the first block's checksum.
    bytes[12] ^= 1;
    std::fs::write(rollup, bytes).unwrap();

    let answer = ask(&store, &by("cgroup,function", Span::ALL));
    assert_eq!(samples(&answer), [("/b|f".into(), 6), ("/c|f".into(), 6)].into());
    assert!(answer.damage.len() == 1 && answer.damage[0].contains(rollup.to_str().unwrap()));
}

//! What goes when, by age and by size.

use std::sync::Arc;
use std::time::Duration;

use cgperf_history::*;

use crate::fixture::*;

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

/// Its samples are in slots and stacks that do not repeat, as a busy host's are.
fn varied(number: u64) -> Window {
    let (start, mut random) = (window(number).span.start, fastrand::Rng::with_seed(number));
    let sample = |_| Entry {
        slot: Some(start.plus(SLOT * random.u32(..1000))),
        ..entry("/a", &[0; 3].map(|_| format!("f{}", random.u8(..6))), 1, 10)
    };
    window_of(start, (0..40).map(sample).collect())
}

/// As the daemon runs it. `check` is called after each minute.
fn run_for(store: &Arc<Store>, time: Duration, protection: Protection, mut check: impl FnMut()) {
    let mut appender = appender(store);
    for number in 0..time.as_secs() / 10 {
        appender.append(&varied(number)).unwrap();
        if number % 6 == 5 {
            roll(store);
            store.coarsen(window(number).span.end, protection);
            check();
        }
    }
}

#[test]
fn a_full_store_coarsens_and_loses_no_sample_and_says_how_far_it_reaches() {
    const MAX_BYTES: u64 = 300_000;
    let root = directory();
    let store = Arc::new(Store::open(root.path(), Retention { max_bytes: MAX_BYTES, ..KEEP }));
    let size = |ending: &str| -> u64 {
        let files =
            files_in(root.path()).into_iter().filter(|it| it.to_str().unwrap().ends_with(ending));
        files.map(|it| it.metadata().unwrap().len()).sum()
    };
    run_for(&store, 13 * HOUR, UNPROTECTED, || assert!(size("") <= MAX_BYTES));
    assert!((MAX_BYTES / 4..=MAX_BYTES / 3).contains(&size(".seg")), "{}", size(".seg"));

    let answer = ask(&store, &by("function", Span::ALL));
    assert_eq!((answer.table.sum().samples, answer.coverage.profiled), (13 * 360 * 40, 13 * HOUR));
    let reach = store.reach("s");
    let (slots, sums) = (reach[0], reach[reach.len() - 1]);
    assert_eq!((slots.step, sums.start), (SLOT, START));
    assert_eq!(answer.coverage.coarse, Some(Span { start: START, end: slots.start }));

    // Just there the range is still cut exactly, and just before it is not.
    let uncut = |start: UnixMs| {
        ask(&store, &by("function", Span { start, end: start.plus(SLOT) })).coverage.uncut
    };
    assert_eq!(uncut(slots.start), None);
    assert!(uncut(slots.start.minus(SLOT)) >= Some(MINUTE));
}

#[test]
fn windows_that_a_push_needs_stay_while_there_is_room() {
    let root = directory();
    let store =
        Arc::new(Store::open(root.path(), Retention { coarsen_after: Some(MINUTE), ..KEEP }));
    let needed = START.plus(20 * MINUTE);
    run_for(&store, HOUR, Protection { windows_from: needed, ..UNPROTECTED }, || {});
    assert_eq!(read(&store, Span::ALL).0[0].span.start, needed);
    assert_eq!(
        store.coarsened_time("s", Span { start: START.plus(5 * MINUTE), end: UnixMs::MAX }),
        15 * MINUTE
    );

    store.coarsen(START.plus(DAY), Protection { trusts_clock: false, ..UNPROTECTED });
    assert_eq!(read(&store, Span::ALL).0[0].span.start, needed);
}

#[test]
fn no_rollup_keeps_what_is_too_old_while_finer_files_have_the_rest() {
    let root = directory();
    let store = Arc::new(Store::open(root.path(), Retention { max_age: 3 * HOUR, ..KEEP }));
    run_for(&store, 4 * HOUR + 25 * MINUTE, UNPROTECTED, || {});
    let coverage = ask(&store, &by("function", Span::ALL)).coverage;
    assert_eq!((coverage.profiled, coverage.gaps), (3 * HOUR + 5 * MINUTE, Vec::new()));
}

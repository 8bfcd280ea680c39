//! `version-1` was written by the first release: `s` by its library, and `shop` by its daemon, which
//! also coarsened an hour of it and made the report `shop.folded`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cgperf_history::*;

use crate::fixture::*;

fn original(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-1").join(name)
}

/// As the session `s`.
fn copy_of(session: &str) -> tempfile::TempDir {
    let root = directory();
    std::fs::create_dir(root.path().join("s")).unwrap();
    for file in std::fs::read_dir(original(session)).unwrap().flatten() {
        std::fs::copy(file.path(), root.path().join("s").join(file.file_name())).unwrap();
    }
    root
}

#[test]
fn its_windows_open_whole() {
    let root = copy_of("s");
    assert_eq!(
        read(&Store::open(root.path(), KEEP), Span::ALL),
        ((0..3).map(window).collect(), Vec::new())
    );
}

#[test]
fn it_gives_the_first_releases_report_at_every_step_of_being_summed_up_and_stays_as_it_was() {
    let (root, mut expected) = (copy_of("shop"), BTreeMap::new());
    for line in std::fs::read_to_string(original("shop.folded")).unwrap().lines() {
        let (stack, count) = line.rsplit_once(' ').unwrap();
        expected.insert(stack.replacen(';', "|", 1), count.parse::<u64>().unwrap());
    }
    let (before, mut roller) = (files_in(root.path()), Roller::default());
    let mut store = Store::open(root.path(), KEEP);
    loop {
        assert_eq!(samples(&ask(&store, &by("comm,stack", Span::ALL))), expected);
        let of_app = samples(&ask(&store, &by("service_name,function", Span::ALL)));
        assert_eq!((of_app["shop|few"], of_app["shop|many"]), (300, 2000));
        let count = files_in(root.path()).len();
        while files_in(root.path()).len() == count && roller.step(&store, Work::Upgrade) {}
        if files_in(root.path()).len() == count {
            break;
        }
        store = Store::open(root.path(), KEEP);
    }
    drop_slots(&store);
    assert!(files_in(root.path()).iter().any(|it| it.extension().unwrap() == "4d"));
    for file in before {
        let name = Path::new("shop").join(file.file_name().unwrap());
        assert_eq!(
            std::fs::read(file).unwrap(),
            std::fs::read(original(name.to_str().unwrap())).unwrap()
        );
    }

    let of_process = ask(&store, &Request { process: Some(1), ..by("function", Span::ALL) });
    assert_eq!((of_process.table.rows.len(), of_process.coverage.unselectable), (0, 2503));
}

#[test]
fn a_push_goes_on_from_its_position_into_the_new_format() {
    let root = copy_of("s");
    let store = holding(root.path(), KEEP, (3..9).map(window));
    roll(&store);
    let store = Arc::new(Store::open(root.path(), KEEP));
    let mut cursor = Cursor::at(&store, window(1).span.end);
    appender(&store).append(&window(9)).unwrap();
    let followed: Vec<_> = std::iter::from_fn(|| cursor.next(&store, "s").unwrap()).collect();
    assert_eq!(followed, (2..10).map(window).collect::<Vec<_>>());
    assert_eq!(ask(&store, &by("function", Span::ALL)).table.sum().samples, 45 + 30);
}

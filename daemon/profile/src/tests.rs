//! Queries over profiles whose every row is known.

use std::sync::Arc;

use crate::*;

fn frame(file: &str, name: &str, detail: Detail, inlined: bool) -> Arc<Frame> {
    let dso = Dso { detail, ..Dso::named(file) };
    Arc::new(Frame::new(dso, 0x10, Some(name.into()), FrameKind::Native).with_source(None, inlined))
}

/// Each row is a cgroup, a stack from its leaf, samples and their sum.
fn profile(rows: &[(&str, &[Arc<Frame>], u64, u64)]) -> Profile {
    let mut profile = Profile::new(vec![Event::counting("cycles")], 1 << 20);
    for &(cgroup, frames, samples, value) in rows {
        let task = [(Key::CGROUP, cgroup.into())].into_iter().collect();
        let row = profile.row(&RowKey {
            event: 0,
            cpu: None,
            stack: Stack::new(frames),
            task,
            detail: Labels::default(),
        });
        profile.add_samples(row, samples);
        profile.add_value(row, 0, value);
    }
    profile
}

fn by_function(profile: &Profile, query: Query) -> Table {
    profile.query(&Query { keys: vec![Key::FUNCTION], ..query }, &Snapshot::default())
}

#[test]
fn a_selection_has_only_its_own_hints_and_truncated_stacks() {
    let python = Arc::new(Frame::placeholder("_PyEval").with_hint(Some(Hint::PythonMap)));
    let cut = Arc::new(Frame::placeholder(Frame::TRUNCATED).with_hint(Some(Hint::ShortCopy)));
    let go = frame("/go", "main.main", Detail::Symbols, false);
    let profile = profile(&[("/python", &[python, cut], 7, 70), ("/go", &[go], 3, 30)]);
    let of = |cgroup: &'static str| {
        let selects: TaskTest = Arc::new(move |task| Some(task.text("cgroup") == cgroup));
        let table = by_function(&profile, Query { selects: Some(selects), ..Query::default() });
        (table.sum().samples, table.remarks.truncated, table.remarks.sentences().count())
    };
    assert_eq!([of("/go"), of("/python")], [(3, 0, 0), (7, 7, 2)]);
}

#[test]
fn inlined_calls_count_as_their_callers_in_the_files_that_another_table_has_without() {
    let inlined = |file, name| frame(file, name, Detail::Inlined, true);
    let fine = profile(&[
        (
            "/",
            &[inlined("/a/app", "helper"), frame("/a/app", "parse", Detail::Inlined, false)],
            6,
            6,
        ),
        ("/", &[inlined("/lib.so", "own"), frame("/lib.so", "call", Detail::Inlined, false)], 4, 4),
    ]);
    let plain = profile(&[("/", &[frame("/b/app", "parse", Detail::Symbols, false)], 6, 6)]);
    let tables = [&fine, &plain].map(|it| by_function(it, Query::default()));
    let files = files_that_differ(&tables, Detail::Inlined);
    assert_eq!(files, ["app"]);
    let symbols_only = SymbolsOnly::Files(files.into_iter().collect());
    let folded = by_function(&fine, Query { symbols_only, ..Query::default() });
    let names: Vec<_> = folded.rows.iter().map(|row| row.cells[0].to_string()).collect();
    assert_eq!(names, ["parse", "own"]);
}

#[test]
fn shares_are_doubted_where_few_samples_carry_the_weight() {
    let [a, b] = ["a", "b"].map(|name| [Arc::new(Frame::placeholder(name))]);
    let doubt = |[first, second]: [(u64, u64); 2]| {
        let profile = profile(&[("/", &a, first.0, first.1), ("/", &b, second.0, second.1)]);
        by_function(&profile, Query::default()).too_few_samples(Some(0))
    };
    assert!(
        doubt([(20, 2000), (5, 500)]).unwrap().contains("with 25, a share may be off by 20 points")
    );
    assert!(doubt([(2, 1_000_000), (500, 1000)]).is_some());
    assert_eq!([doubt([(80, 8000), (30, 3000)]), doubt([(20, 20), (5, 5)])], [None, None]);
}

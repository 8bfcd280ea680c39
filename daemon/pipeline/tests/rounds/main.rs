//! Records in, sums out, with no kernel, clock or file.

mod fixture;
mod hardware;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use cgperf_pipeline::gather::{SessionInput, WindowGrid};
use cgperf_pipeline::{Job, OneThread, Threads};
use cgperf_profile::{Counter, Key, Query};
use cgperf_record::{Hint, ReadFormat, SampleFields as F, Timestamp};

use cgperf_tests::large_host::LargeHost;
use fixture::{Pipeline, SECOND, address_in, by_function, rows, schema, stacks};

#[test]
fn samples_that_are_read_late_go_to_the_windows_in_which_they_were_taken() {
    for is_streamed in [false, true] {
        let windows =
            Some(Arc::new(WindowGrid::new(Duration::from_secs(10), Duration::from_millis(10))));
        let input = SessionInput {
            windows,
            wants_each_sample: is_streamed.into(),
            ..SessionInput::all(1 << 20)
        };
        let mut pipeline = Pipeline::with(schema(F::empty()), input, Box::new(OneThread));
        for time in [SECOND, 10 * SECOND - 1, 10 * SECOND, 31 * SECOND, 32 * SECOND, 33 * SECOND] {
            pipeline.sample(time, 1, &[]);
        }
        pipeline.begin_round();
        let so_far = [10, 20, 30, 40].map(|end| {
            pipeline.advance(Timestamp(end * SECOND), Timestamp::MAX);
            pipeline.sums.sum(0)
        });
        assert_eq!(so_far, [20, 30, 30, 60], "streamed: {is_streamed}");
    }
}

#[test]
fn a_window_has_each_samples_slot_or_else_none_and_always_its_sums() {
    const MS: u64 = 1_000_000;
    let slots = |fields: F, more: &[u64], max_bytes| {
        let grid = Arc::new(WindowGrid::new(Duration::from_secs(10), Duration::from_millis(10)));
        grid.align(Timestamp(3 * MS));
        let input = SessionInput { windows: Some(grid.clone()), ..SessionInput::all(1 << 20) };
        let mut pipeline = Pipeline::with(schema(fields), input, Box::new(OneThread));
        pipeline.sums = pipeline.sums.clone().with_history(&grid, max_bytes);
        pipeline.sample(5 * MS, 1, more);
        pipeline.round();
        let opened = pipeline.sums.close_window();
        for time in [13 * MS, 23 * MS - 1, 23 * MS, 999 * MS] {
            pipeline.sample(time, 1, more);
        }
        pipeline.round();
        let mut found = Vec::new();
        pipeline.sums.visit_window(&opened, |_, slot, counts| {
            found.push((slot.map(|it| it.first.0 / MS), counts[0], counts[1]))
        });
        found.sort();
        found
    };
    // The collector sums the first kind, and the worker sees each of the second.
    for (fields, more) in [(F::empty(), &[][..]), (F::WEIGHT, &[7])] {
        assert_eq!(
            slots(fields, more, 1 << 20),
            [(Some(13), 2, 20), (Some(23), 1, 10), (Some(993), 1, 10)]
        );
        assert_eq!(slots(fields, more, 40), [(None, 4, 40)]);
    }
}

#[test]
fn a_stream_gets_samples_in_order_and_those_past_the_horizon_wait() {
    let input = SessionInput { wants_each_sample: true.into(), ..SessionInput::all(1 << 20) };
    let mut pipeline = Pipeline::with(schema(F::empty()), input, Box::new(OneThread));
    for time in [30, 10, 50] {
        pipeline.sample(time, 1, &[]);
    }
    pipeline.begin_round();
    pipeline.advance(Timestamp::MAX, Timestamp(35));
    pipeline.end_round();
    pipeline.sample(40, 1, &[]);
    pipeline.round();
    assert_eq!(pipeline.sink.0, Some(vec![10, 30, 40, 50]));
}

#[test]
fn the_names_of_a_stalled_file_are_marked_and_then_filled_in() {
    let mut pipeline = Pipeline::new(schema(F::empty()));
    pipeline.host.is_file_stalled.store(true, Ordering::Relaxed);
    for function in [1, 1, 2] {
        pipeline.sample(SECOND, function, &[]);
    }
    pipeline.round();
    let snapshot = pipeline.sums.clone();
    let late: Vec<_> = pipeline.aggregator.resolver.late_files().into_iter().collect();
    assert_eq!(late, [(Hint::FileStalled, "/srv/program".into())]);

    pipeline.host.is_file_stalled.store(false, Ordering::Relaxed);
    pipeline.round();
    assert_eq!(by_function(&pipeline.sums), rows([("f1", 2), ("f2", 1)]));
    assert!(pipeline.aggregator.resolver.late_files().is_empty());
    pipeline.sample(2 * SECOND, 1, &[]);
    pipeline.round();
    assert_eq!(by_function(&pipeline.sums), rows([("f1", 3), ("f2", 1)]));
    assert_eq!(by_function(&snapshot), rows([("program+0x108", 2), ("program+0x208", 1)]));
}

#[test]
fn so_are_those_of_a_process_whose_mappings_cannot_be_read_yet() {
    let mut pipeline = Pipeline::new(schema(F::empty()));
    pipeline.host.is_process_stalled.store(true, Ordering::Relaxed);
    pipeline.sample(SECOND, 3, &[]);
    pipeline.round();
    assert_eq!(pipeline.aggregator.resolver.late_files().len(), 1);
    pipeline.host.is_process_stalled.store(false, Ordering::Relaxed);
    pipeline.round();
    assert_eq!(by_function(&pipeline.sums), rows([("f3", 1)]));
}

#[test]
fn without_room_new_rows_fold_and_with_room_they_come_again() {
    let mut pipeline = Pipeline::new(schema(F::empty()));
    // Sums that are smaller than this always have room.
    for function in [1].into_iter().chain(100..300) {
        pipeline.sample(SECOND, function, &[]);
    }
    pipeline.round();
    assert!(pipeline.sums.limit_growth(0));
    for function in [1, 2, 3] {
        pipeline.sample(2 * SECOND, function, &[]);
    }
    pipeline.round();
    assert!(!pipeline.sums.limit_growth(1 << 30));
    pipeline.sample(3 * SECOND, 2, &[]);
    pipeline.round();
    let found = by_function(&pipeline.sums);
    assert_eq!(
        ["f1", "f2", "f3", "[other]"].map(|name| found.get(name).copied()),
        [Some(2), Some(1), None, Some(2)]
    );
    assert_eq!((pipeline.sums.sum(0), pipeline.sums.counters()[Counter::Folded]), (2050, 2));
}

#[test]
fn each_sample_of_a_group_carries_what_its_members_counted_since_the_last() {
    let mut schema = schema(F::READ);
    let member = schema.add_event("instructions", "", &schema.layouts[0].attr.clone(), None);
    schema.layouts[0].attr.read_format = ReadFormat::GROUP;
    schema.layouts[0].reads = vec![Some(0), Some(member)];
    let mut pipeline = Pipeline::new(schema);
    pipeline.sample(1, 1, &[2, 10, 100]);
    pipeline.sample(2, 2, &[2, 20, 107]);
    pipeline.round();
    pipeline.sample(3, 1, &[2, 30, 1107]);
    pipeline.round();
    let table = pipeline.sums.query(&Query::by(&[Key::FUNCTION]), None);
    let mut found: Vec<_> =
        table.rows.iter().map(|row| (row.cells[0].to_string(), row.own.values.clone())).collect();
    found.sort();
    assert_eq!(found, [("f1".into(), vec![20, 1100]), ("f2".into(), vec![10, 7])]);
}

/// Counts the jobs that it has run.
struct FourThreads(Arc<AtomicUsize>);

impl Threads for FourThreads {
    fn count(&self) -> usize {
        4
    }

    fn run(&self, jobs: Vec<Job<'_>>) {
        self.0.fetch_add(jobs.len(), Ordering::Relaxed);
        std::thread::scope(|scope| jobs.into_iter().for_each(|job| drop(scope.spawn(job))));
    }
}

#[test]
fn a_backlog_that_is_unwound_on_four_threads_gives_each_sample_its_own_callers() {
    const STACK: u64 = 0x7000_0000;
    let copied = F::REGS_USER | F::STACK_USER;
    let mut schema = schema(F::CALLCHAIN | copied);
    // The frame pointer, the stack pointer and the instruction.
    schema.layouts[0].attr.user_registers = 0b111 << 6;
    schema.layouts[0].attr.user_stack_bytes = 32;
    schema.layouts[0].unwinding = Some(copied);
    let jobs = Arc::<AtomicUsize>::default();
    let mut pipeline =
        Pipeline::with(schema, SessionInput::all(1 << 26), Box::new(FourThreads(jobs.clone())));
    for round in 0..2 {
        for index in 0..3000 {
            let (leaf, caller) = (1 + index % 3, 11 + index % 3);
            let registers = [2, STACK, STACK, address_in(leaf)];
            let stack = [32, STACK + 16, address_in(caller), 0, address_in(0), 32];
            pipeline.sample(
                round * SECOND + index + 1,
                leaf,
                &[&[0], &registers[..], &stack].concat(),
            );
        }
        pipeline.round();
    }
    assert_eq!(stacks(&pipeline.sums), ["f1<f11<f0 2000", "f2<f12<f0 2000", "f3<f13<f0 2000"]);
    assert_eq!(jobs.load(Ordering::Relaxed), 8);
}

#[test]
fn native_and_interpreted_stacks_are_the_same_on_one_thread_and_on_eight() {
    for threads in [1, 8] {
        let mut host = LargeHost::new(32, 8, threads);
        host.truth = Some(Default::default());
        (0..3).for_each(|_| host.round(200, &mut Default::default()));
        let mut truth: Vec<_> = (host.truth.iter().flatten())
            .map(|(stack, samples)| format!("{} {samples}", stack.replace(';', "<")))
            .collect();
        truth.sort();
        assert!(stacks(&host.sums) == truth, "on {threads}");
    }
}

//! Records as real PMUs and particular kernels write them.

use std::time::Duration;

use cgperf_kernel::event::Software;
use cgperf_pipeline::gather::{LayoutsById, Runner, Trace};
use cgperf_pipeline::{EventLayout, Schema};
use cgperf_profile::{Counter, Key, Query};
use cgperf_record::spe::{Midr, TimeConversion};
use cgperf_record::{
    Attr, AttrFlags, BranchFilter, EventId, Pid, RawRecord, ReadFormat, SampleFields as F, Scale,
    Tid, Timestamp,
};

use crate::fixture::{
    KERNEL_MARKER, PID, Pipeline, SECOND, USER_MARKER, address_in, kernel_address_in, record,
    schema, stacks,
};

const MS: u64 = 1_000_000;
const THROTTLE: u64 = 5;
const UNTHROTTLE: u64 = 6;
const SAMPLE: u64 = 9;

fn chain(kernel: &[u64], user: &[u64]) -> Vec<u64> {
    let mut words = Vec::new();
    for (marker, functions, address) in [
        (KERNEL_MARKER, kernel, kernel_address_in as fn(u64) -> u64),
        (USER_MARKER, user, address_in),
    ] {
        words.extend(functions.first().map(|_| marker));
        words.extend(functions.iter().map(|&function| address(function)));
    }
    [vec![words.len() as u64], words].concat()
}

fn stack_of(schema: Schema, ip: u64, more: &[u64]) -> String {
    let mut pipeline = Pipeline::new(schema);
    pipeline.sample_at(ip, PID, SECOND, more);
    pipeline.round();
    stacks(&pipeline.sums).concat()
}

#[test]
fn the_leaf_is_the_samples_instruction_and_the_chain_gives_only_callers() {
    let elsewhere_in = |function| address_in(function) + 16;
    let cases = [
        ("it stayed in the function", elsewhere_in(1), chain(&[], &[1, 2, 0]), "f1<f2<f0 1"),
        ("it made a call", elsewhere_in(2), chain(&[], &[1, 2, 0]), "f2<f0 1"),
        ("it returned", elsewhere_in(3), chain(&[], &[1, 2, 0]), "f3<[unknown]<f2<f0 1"),
        ("it entered the kernel", elsewhere_in(1), chain(&[5, 6], &[1, 2, 0]), "f1<f2<f0 1"),
        ("it left the kernel", kernel_address_in(5), chain(&[], &[1, 0]), "k5<[unknown]<f1<f0 1"),
        (
            "it returned in the kernel",
            kernel_address_in(4),
            chain(&[5, 6], &[1, 0]),
            "k4<[unknown]<k6<f1<f0 1",
        ),
    ];
    for (meanwhile, ip, chain, expected) in cases {
        assert_eq!(stack_of(schema(F::CALLCHAIN), ip, &chain), expected, "{meanwhile}");
    }
}

#[test]
fn the_leafs_instruction_is_the_precise_one() {
    let mut pipeline = Pipeline::new(schema(F::CALLCHAIN));
    pipeline.sample_at(address_in(1) + 0x40, PID, SECOND, &chain(&[], &[1, 0]));
    pipeline.round();
    let table = pipeline.sums.query(&Query::by(&[Key::INSTRUCTION]), None);
    assert!(table.rows[0].cells[0].to_string().contains("0x148"), "{table:?}");
}

#[test]
fn a_precise_sample_is_unwound_from_where_its_stack_pointer_was() {
    const STACK: u64 = 0x7000_0000;
    const NO_CODE: u64 = 0x10;
    let unwound = |precise: u64, interrupted: u64| {
        let copied = F::REGS_USER | F::STACK_USER;
        let mut schema = schema(F::CALLCHAIN | copied);
        schema.layouts[0].attr.user_registers = 0b111 << 6;
        schema.layouts[0].attr.user_stack_bytes = 32;
        schema.layouts[0].unwinding = Some(copied);
        let (chain, registers) = ([2, USER_MARKER, interrupted], [2, STACK, STACK, precise]);
        let stack = [32, STACK + 16, address_in(11), 0, address_in(0), 32];
        stack_of(schema, precise, &[&chain[..], &registers, &stack].concat())
    };
    // The stack is that of f2, which a thread's start has no use for.
    assert_eq!(unwound(address_in(0) + 16, address_in(2)), "f0 1");
    assert_eq!(unwound(address_in(1), address_in(2)), "f1<[unknown]<f11<f0 1");
    // With newer PEBS it is that of the instruction, and nothing comes of the interrupt's address.
    assert_eq!(unwound(address_in(1), NO_CODE), "f1<f11<f0 1");
}

fn branch_schema(filter: BranchFilter) -> Schema {
    let mut schema = schema(F::BRANCH_STACK);
    schema.layouts[0].attr.branch_filter = filter;
    schema
}

#[test]
fn a_stack_from_branch_records_is_marked_unless_it_reaches_the_threads_start() {
    let from_calls = |callers: &[u64]| {
        let entries = callers.iter().flat_map(|&caller| [address_in(caller), address_in(9), 0]);
        let more: Vec<_> = [callers.len() as u64].into_iter().chain(entries).collect();
        stack_of(branch_schema(BranchFilter::CALL_STACK), address_in(1), &more)
    };
    assert_eq!(
        [&[2, 0][..], &[2, 3], &[]].map(from_calls),
        ["f1<f2<f0 1", "f1<f2<f3<[truncated] 1", "f1<[truncated] 1"]
    );
}

#[test]
fn a_branch_on_the_wrong_path_makes_no_row_and_cuts_no_block() {
    let (wrong_path, correct_path) = (1 << 24, 3 << 24);
    let mut pipeline = Pipeline::new(branch_schema(BranchFilter::ANY));
    let entries = [
        [address_in(2) + 64, address_in(3), correct_path],
        [address_in(2) + 16, address_in(7), wrong_path],
        [address_in(1), address_in(2), correct_path],
    ];
    pipeline.sample(SECOND, 3, &[&[3], entries.as_flattened()].concat());
    pipeline.round();
    let rows = |key| pipeline.sums.query(&Query::by(&[key]), None).rows;
    assert_eq!(rows(Key::BRANCH).len(), 2);
    let [block] = &rows(Key::BLOCK)[..] else { panic!("there is one block") };
    let cgperf_profile::Value::Stack(ends) = &block.cells[0] else { panic!("it is no block") };
    assert_eq!([0, 1].map(|end| ends.frames()[end].offset), [0x208, 0x248]);
}

#[test]
fn of_the_idle_task_only_the_work_of_interrupts_is_kept() {
    let mut schema = schema(F::CALLCHAIN);
    schema.interrupt_code =
        std::iter::once(kernel_address_in(5) - 8..kernel_address_in(6) - 8).collect();
    schema.layouts[0].drops_idle_loop = true;
    let mut pipeline = Pipeline::new(schema);
    for (pid, functions) in [(0, &[1, 2][..]), (0, &[4, 5, 1, 2]), (PID, &[3]), (0, &[2])] {
        pipeline.sample_at(kernel_address_in(functions[0]), pid, SECOND, &chain(functions, &[]));
    }
    pipeline.round();
    assert_eq!(stacks(&pipeline.sums), ["k3 1", "k4<k5<k1<k2 1"]);
    assert_eq!(pipeline.sums.counters()[Counter::Idle], 2);
}

#[test]
fn throttled_time_is_summed_up_to_a_tick_each_and_only_where_something_was_missed() {
    let mut schema = schema(F::empty());
    schema.tick = Duration::from_millis(4);
    schema.layouts[0].stops_with = vec![0];
    let clock =
        Attr { fields: F::TID, flags: AttrFlags::SAMPLE_ID_ALL, ..Software::CpuClock.attr() };
    schema.layouts.push(EventLayout { attr: clock.clone(), ..EventLayout::default() });
    schema.layouts.push(EventLayout {
        attr: clock,
        event: Some(0),
        stops_with: vec![0],
        ..EventLayout::default()
    });
    let mut pipeline = Pipeline::new(schema);

    // The second is switched out before the tick, and released when it comes back.
    for (kind, ms) in [(THROTTLE, 1), (UNTHROTTLE, 4), (THROTTLE, 10), (UNTHROTTLE, 500)] {
        pipeline.record(kind, 0, &[ms * MS, 1, 1]);
    }
    for (layout, pid) in [(1, PID), (2, 0)] {
        pipeline.record(THROTTLE, layout, &[600 * MS, 2, 2, pid << 32 | pid]);
        pipeline.record(UNTHROTTLE, layout, &[602 * MS, 2, 2, PID << 32 | PID]);
    }
    pipeline.round();
    assert_eq!(
        (pipeline.sums.throttled_ns[0], pipeline.sums.counters()[Counter::PmuThrottled]),
        (7 * MS, 2)
    );
}

#[test]
fn a_scale_loses_no_fractions() {
    let mut schema = schema(F::empty());
    schema.events[0].scale = Some(Scale::new(0.25, "MiB".into()));
    let mut pipeline = Pipeline::new(schema);
    (1..=4).for_each(|function| pipeline.sample(SECOND, function, &[]));
    pipeline.round();
    assert_eq!(pipeline.sums.query(&Query::by(&[Key::FUNCTION]), None).sum().values, [10]);
}

#[test]
fn a_reading_with_another_events_id_and_size_is_known_by_the_ids_that_it_read() {
    let attr = Attr {
        fields: F::IDENTIFIER | F::READ,
        read_format: ReadFormat::GROUP | ReadFormat::ID,
        ..Software::ContextSwitches.attr()
    };
    let schema = Schema {
        layouts: vec![EventLayout { attr, ..EventLayout::default() }; 2],
        ..Schema::default()
    };
    let mut layouts = LayoutsById::new(&schema);
    layouts.insert(EventId(10), 0);
    layouts.insert(EventId(20), 1);
    for (claimed, junk) in [(20, &[][..]), (10, &[]), (99, &[]), (99, &[7, 7])] {
        let bytes = record(SAMPLE, &[&[claimed, 2, 1000, 19, 1, 20], junk].concat());
        assert_eq!(layouts.of(RawRecord::split(&bytes).unwrap().0, &schema), Some(1), "{claimed}");
    }
}

/// The times that the records are given, and their threads.
fn released(ticks: &[u64], clock: TimeConversion, present: Option<Timestamp>) -> Vec<(u64, u32)> {
    let mut trace = Trace::new(None, Midr::default());
    trace.present = present;
    trace.ran_until(Timestamp(100 * SECOND), Runner::of((Pid(1), Tid(1))));
    let packets = ticks
        .iter()
        .flat_map(|ticks| [&[0xb0][..], &[0; 8], &[0x71], &ticks.to_le_bytes()].concat());
    trace.decode(0, &packets.collect::<Vec<_>>(), Some(&clock));
    let mut found = Vec::new();
    trace.release(None, |_| None, |_, origin| found.push((origin.time.0, origin.task.1.0)));
    found
}

#[test]
fn an_spe_record_from_before_the_clocks_epoch_has_its_true_time() {
    let clock = TimeConversion {
        shift: 0,
        multiplier: 1,
        zero: 0,
        short: Some((50 * SECOND, (1 << 56) - 1)),
    };
    assert_eq!(
        released(&[49 * SECOND, 51 * SECOND], clock, None),
        [(49 * SECOND, 1), (51 * SECOND, 1)]
    );
}

#[test]
fn an_absurd_spe_timestamp_holds_up_no_later_record() {
    let clock = TimeConversion { shift: 0, multiplier: 1, zero: 0, short: None };
    for present in [None, Some(Timestamp(100 * SECOND))] {
        let found = released(&[SECOND, 1 << 60, 2 * SECOND], clock, present);
        assert_eq!((found.len(), found[0], found[2]), (3, (SECOND, 1), (2 * SECOND, 1)));
        assert!(found[1].0 <= 2 * SECOND && found[1].1 != 1);
    }
}

//! Records are assembled here from `perf_event.h`'s description, not by the code under test.

use std::io::Cursor;

use cgperf_record::perf_data::{FileEvent, Header, Reader};
use cgperf_record::tracepoint::{FieldValue, Format};
use cgperf_record::{
    Attr, AttrFlags, BranchFilter, CounterValue, DecodeError, EventId, RawRecord, ReadFormat,
    Record, Sample, SampleFields as F, Weight,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn record(kind: u64, words: &[u64]) -> Vec<u8> {
    [kind | 2 << 32 | (8 * words.len() as u64 + 8) << 48]
        .iter()
        .chain(words)
        .flat_map(|word| word.to_le_bytes())
        .collect()
}

fn group_read(format: ReadFormat, values: &[u64]) -> (Vec<u64>, Vec<CounterValue>) {
    let only = |bit, word: u64| format.contains(bit).then_some(word);
    let times =
        [only(ReadFormat::TOTAL_TIME_ENABLED, 71), only(ReadFormat::TOTAL_TIME_RUNNING, 72)];
    let value = |&count: &u64| CounterValue {
        count,
        id: only(ReadFormat::ID, !count).map(EventId),
        lost: only(ReadFormat::LOST, count / 2),
    };
    let extras = |value: &CounterValue| [value.id.map(|id| id.0), value.lost];
    if format.contains(ReadFormat::GROUP) {
        let members: Vec<_> = values.iter().map(value).collect();
        let each = members
            .iter()
            .flat_map(|member| [Some(member.count)].into_iter().chain(extras(member)));
        (
            [Some(values.len() as u64)].into_iter().chain(times).chain(each).flatten().collect(),
            members,
        )
    } else {
        let lone = value(&70);
        ([Some(70)].into_iter().chain(times).chain(extras(&lone)).flatten().collect(), vec![lone])
    }
}

/// Each one-word field holds `seed` plus a number of its own.
fn sample_words(attr: &Attr, seed: u64, list: &[u64]) -> Vec<u64> {
    let (one, count) = (|number| vec![seed.wrapping_add(number)], list.len() as u64);
    let sized = |size: u64| [&[size], list].concat();
    let index = Some(55).filter(|_| attr.branch_filter.contains(BranchFilter::HW_INDEX));
    let counters = list
        .iter()
        .map(|from| from / 3)
        .filter(|_| attr.branch_filter.contains(BranchFilter::COUNTERS));
    let parts = [
        (F::IDENTIFIER, one(0)),
        (F::IP, one(1)),
        (F::TID, vec![2 | 3 << 32]),
        (F::TIME, one(4)),
        (F::ADDR, one(5)),
        (F::ID, one(0)),
        (F::STREAM_ID, one(6)),
        (F::CPU, vec![7]),
        (F::PERIOD, one(8)),
        (F::READ, group_read(attr.read_format, list).0),
        (F::CALLCHAIN, sized(count)),
        (F::RAW, vec![4 | 0x0403_0201 << 32]),
        (
            F::BRANCH_STACK,
            [count]
                .into_iter()
                .chain(index)
                .chain(list.iter().flat_map(|&from| [from, !from, 0]))
                .chain(counters)
                .collect(),
        ),
        (F::REGS_USER, vec![2, 10, 11]),
        (F::STACK_USER, if count == 0 { vec![0] } else { [sized(8 * count), vec![8]].concat() }),
        (F::WEIGHT | F::WEIGHT_STRUCT, vec![1 | 2 << 32 | 3 << 48]),
        (F::DATA_SRC, one(12)),
        (F::TRANSACTION, one(13)),
        (F::REGS_INTR, vec![2, 14]),
        (F::PHYS_ADDR, one(15)),
        (F::CGROUP, one(16)),
        (F::DATA_PAGE_SIZE, one(17)),
        (F::CODE_PAGE_SIZE, one(18)),
        (F::AUX, sized(8 * count)),
    ];
    parts
        .into_iter()
        .filter(|(field, _)| attr.fields.intersects(*field))
        .flat_map(|(_, words)| words)
        .collect()
}

prop_compose! {
    fn attr()(fields: u64, read: u64, branches: u64, trailer: bool) -> Attr {
        Attr {
            fields: F::from_bits_truncate(fields),
            read_format: ReadFormat::from_bits_truncate(read),
            branch_filter: BranchFilter::from_bits_truncate(branches),
            flags: if trailer { AttrFlags::SAMPLE_ID_ALL } else { AttrFlags::empty() },
            user_registers: 0b101,
            interrupt_registers: 0b10,
            ..Attr::default()
        }
    }
}

fn parse<'a>(bytes: &'a [u8], attr: &Attr) -> Result<Sample<'a>, DecodeError> {
    Sample::parse(RawRecord::split(bytes)?.0, attr)
}

fn read_all(file: &[u8]) -> Option<(Header, usize, bool)> {
    let (mut reader, mut records) = (Reader::open(Cursor::new(file)).ok()?, 0);
    while reader.next_record().unwrap().is_some() {
        records += 1;
    }
    Some((reader.header, records, reader.damage.is_some()))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_combination_of_fields_round_trips(attr in attr(), seed: u64, list in vec(any::<u64>(), 0..4)) {
        // The kernel writes these with a stray word, which the next test has.
        prop_assume!(!list.is_empty() || !attr.fields.contains(F::REGS_USER | F::STACK_USER | F::AUX));
        let bytes = record(9, &sample_words(&attr, seed, &list));
        let (sample, has) = (parse(&bytes, &attr).unwrap(), |field| attr.fields.intersects(field));
        let single_words = [
            (sample.id.map(|id| id.0), F::ID | F::IDENTIFIER, 0), (sample.ip.map(|ip| ip.0), F::IP, 1), (sample.time.map(|time| time.0), F::TIME, 4),
            (sample.address.map(|at| at.0), F::ADDR, 5), (sample.stream_id.map(|id| id.0), F::STREAM_ID, 6), (sample.period, F::PERIOD, 8),
            (sample.data_source.map(|source| source.0), F::DATA_SRC, 12), (sample.transaction, F::TRANSACTION, 13),
            (sample.physical_address, F::PHYS_ADDR, 15), (sample.cgroup.map(|id| id.0), F::CGROUP, 16),
            (sample.data_page_size, F::DATA_PAGE_SIZE, 17), (sample.code_page_size, F::CODE_PAGE_SIZE, 18),
        ];
        for (found, field, number) in single_words {
            prop_assert_eq!(found, has(field).then_some(seed.wrapping_add(number)), "{:?}", field);
        }
        prop_assert_eq!(sample.task.map(|(pid, tid)| (pid.0, tid.0)), has(F::TID).then_some((2, 3)));
        prop_assert_eq!(sample.cpu.map(|cpu| cpu.0), has(F::CPU).then_some(7));
        prop_assert_eq!(sample.read.map(|read| read.values().collect()), has(F::READ).then(|| group_read(attr.read_format, &list).1));
        prop_assert_eq!(sample.call_chain.map(|chain| chain.0.iter().collect()), has(F::CALLCHAIN).then(|| list.clone()));
        prop_assert_eq!(sample.raw, has(F::RAW).then_some(&[1, 2, 3, 4][..]));
        let counted = attr.branch_filter.contains(BranchFilter::COUNTERS);
        let branches = sample.branches.map(|stack| stack.iter().map(|it| (it.from.0, it.to.0, it.counters)).collect::<Vec<_>>());
        prop_assert_eq!(branches, has(F::BRANCH_STACK).then(|| list.iter().map(|&from| (from, !from, counted.then_some(from / 3))).collect()));
        prop_assert_eq!(sample.user_registers.map(|it| it.iter().collect()), has(F::REGS_USER).then(|| vec![(0, 10), (2, 11)]));
        prop_assert_eq!(sample.interrupt_registers.map(|it| it.iter().collect()), has(F::REGS_INTR).then(|| vec![(1, 14)]));
        prop_assert_eq!(sample.user_stack.map(<[u8]>::len), has(F::STACK_USER).then_some(8 * list.len().min(1)));
        prop_assert_eq!(sample.aux.map(<[u8]>::len), has(F::AUX).then_some(8 * list.len()));
        let weight = if has(F::WEIGHT_STRUCT) { Weight::Parts(1, 2, 3) } else { Weight::Whole(1 | 2 << 32 | 3 << 48) };
        prop_assert_eq!(sample.weight, has(F::WEIGHT | F::WEIGHT_STRUCT).then_some(weight));
    }

    #[test]
    fn an_exiting_threads_sample_keeps_its_fields_despite_a_stray_word(attr in attr(), seed: u64) {
        let attr = Attr { fields: attr.fields | F::REGS_USER | F::STACK_USER | F::AUX, ..attr };
        let whole = sample_words(&attr, seed, &[]);
        let registers = whole.windows(4).rposition(|words| words == [2, 10, 11, 0]).unwrap();
        let (before, after) = (&whole[..registers], &whole[registers + 4..]);
        // `perf_output_sample_ustack` adds a valid size of 0 that the header has not counted.
        let shifted = record(9, &[before, &[2, 10, 11, 0, 0], &after[..after.len() - 1]].concat());
        let Err(DecodeError::StrayWord { rest }) = parse(&shifted, &attr) else { panic!("it went unseen") };
        let mut realigned = Vec::new();
        RawRecord::split(&shifted).unwrap().0.write_realigned(&attr, rest, &mut realigned).unwrap();
        prop_assert_eq!(realigned, record(9, &[before, &[0, 0], after].concat()));
    }

    #[test]
    fn a_short_or_long_sample_is_an_error(attr in attr(), seed: u64, list in vec(any::<u64>(), 1..4), cut: prop::sample::Index) {
        let words = sample_words(&attr, seed, &list);
        prop_assert!(parse(&record(9, &words[..cut.index(words.len())]), &attr).is_err());
        prop_assert!(parse(&record(9, &[&words[..], &[0]].concat()), &attr).is_err());
        prop_assert!(parse(record(9, &words).split_last().unwrap().1, &attr).is_err());
    }

    #[test]
    fn no_record_panics_and_unknown_kinds_are_passed_over(attr in attr(), kind in 0..30_u64, words in vec(prop_oneof![0..9_u64, any::<u64>()], 0..20)) {
        let bytes = record(kind, &words);
        let _ = parse(&bytes, &attr);
        let parsed = Record::parse(RawRecord::split(&bytes).unwrap().0, &attr);
        prop_assert!(kind < 20 || words.len() < 6 || matches!(parsed, Ok((Record::Other(_), _))));
    }

    #[test]
    fn a_file_reads_back_and_a_damaged_one_never_panics(attr in attr(), at: prop::sample::Index, byte: u8) {
        let events = vec![FileEvent { attr, ids: vec![EventId(5)], name: Some("cycles".into()) }];
        let (header, data) = (Header { events, architecture: "x86_64".into(), ..Header::default() }, record(9, &[1, 2]).repeat(10));
        let (before, after) = header.frame(data.len() as u64);
        let mut file = [&before[..], &data, &after].concat();
        prop_assert_eq!(read_all(&file), Some((header, 10, false)));
        let cut = at.index(data.len());
        prop_assert_eq!(read_all(&file[..before.len() + cut]).map(|(_, records, damaged)| (records, damaged)), Some((cut / 24, true)));
        *at.get_mut(&mut file) = byte;
        read_all(&file);
    }

    #[test]
    fn a_tracepoint_field_is_read_only_from_within_its_payload(
        declaration in "(int x|char x\\[4\\]|__data_loc char\\[\\] x|__rel_loc u8\\[\\] x|void \\*x|\\PC{0,8})",
        offset in prop_oneof![0..20_usize, any::<usize>()],
        size in 0..10_usize,
        payload in vec(0..20_u8, 0..16),
    ) {
        let format = Format::parse(&format!("ID: 1\n\tfield:{declaration};\toffset:{offset};\tsize:{size};\tsigned:1;")).unwrap();
        let value = format.fields.first().and_then(|field| field.read(&payload));
        prop_assert!(value.is_none() || offset + size <= payload.len());
        if let ("int x", 4, Some(value)) = (&declaration[..], size, value) {
            prop_assert_eq!(value, FieldValue::Signed(i32::from_le_bytes(payload[offset..][..4].try_into().unwrap()).into()));
        }
    }
}

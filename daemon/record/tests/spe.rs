//! Packets are assembled here from the architecture's description, not by the code under test.

use cgperf_record::spe::{Decoder, Midr, Operation, Origin, SpeRecord, decoded_attr};
use cgperf_record::{Address, CgroupId, NodeMap, Pid, RawRecord, Sample, Tid, Timestamp};
use proptest::collection::vec;
use proptest::option::of;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn encode(record: &SpeRecord, extended: bool, out: &mut Vec<u8>) {
    let mut packet = |header: u8, payload: Option<u64>| {
        let takes_prefix = matches!(header, 0xb0..=0xb7 | 0x98..=0x9f);
        out.extend(payload.filter(|_| extended && takes_prefix).map(|_| 0x20));
        out.extend(payload.iter().flat_map(|payload| {
            [&[header], &payload.to_le_bytes()[..1 << (header >> 4 & 3)]].concat()
        }));
        out.extend(payload.filter(|_| extended).map(|_| 0));
    };
    let code = |address: Address| address.0 & !(0xff << 56) | 1 << 63 | (address.0 >> 63) << 61;
    packet(0xb0, record.instruction.map(code));
    packet(0x64, record.context.map(|tid| tid.0.into()));
    packet(
        0x48 | record.operation.map_or(0, |it| it.class),
        record.operation.map(|it| it.subclass.into()),
    );
    packet(if record.events < 1 << 16 { 0x52 } else { 0x72 }, Some(record.events));
    record
        .latencies
        .iter()
        .zip(0x98..)
        .for_each(|(cycles, header)| packet(header, cycles.map(u64::from)));
    packet(0xb1, record.target.map(code));
    packet(0xb2, record.address.map(|address| address.0 ^ 0x5a << 56));
    packet(0xb3, record.physical_address.map(|address| address | 1 << 63));
    packet(0x73, record.source);
    packet(0x71, record.timestamp);
    out.extend(record.timestamp.is_none().then_some(1));
}

fn record() -> impl Strategy<Value = SpeRecord> {
    let address = || {
        of((0..1_u64 << 48, any::<bool>())
            .prop_map(|(low, kernel)| Address(if kernel { !low } else { low })))
    };
    let operation =
        of((0..3_u8, any::<u8>()).prop_map(|(class, subclass)| Operation { class, subclass }));
    let events = prop_oneof![0..1_u64 << 16, any::<u64>()];
    (
        [address(), address(), address()],
        of(0..1_u64 << 52),
        any::<(Option<u32>, Option<u64>, Option<u64>, [Option<u16>; 3])>(),
        events,
        operation,
    )
        .prop_map(
            |(
                [instruction, target, address],
                physical_address,
                (context, timestamp, source, latencies),
                events,
                operation,
            )| {
                let in_kernel = instruction.is_some_and(|address| address.0 >> 63 == 1);
                SpeRecord {
                    instruction,
                    in_kernel,
                    target,
                    address,
                    physical_address,
                    context: context.map(Tid),
                    timestamp,
                    events,
                    operation,
                    source,
                    latencies,
                }
            },
        )
}

fn decode(bytes: &[u8], step: usize) -> (Vec<SpeRecord>, u64, u64) {
    let (mut decoder, mut records) = (Decoder::default(), Vec::new());
    bytes.chunks(step).for_each(|part| decoder.feed(part, |record| records.push(*record)));
    decoder.cut();
    (records, decoder.unknown, decoder.partial)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn records_decode_to_themselves(records in vec(record(), 0..6), extended: bool, step in 1..200_usize) {
        let mut bytes = Vec::new();
        records.iter().for_each(|record| encode(record, extended, &mut bytes));
        prop_assert_eq!(decode(&bytes, step), (records, 0, 0));
    }

    #[test]
    fn garbage_decodes_alike_however_it_is_cut_and_is_recovered_from(mut bytes in vec(any::<u8>(), 0..300), step in 1..40_usize, last in record()) {
        // Padding outlasts any packet that the garbage began, and an end packet any record.
        bytes.extend([0; 16].iter().chain(&[1]));
        encode(&last, false, &mut bytes);
        let whole = decode(&bytes, bytes.len());
        prop_assert_eq!(whole.0.last(), Some(&last));
        prop_assert_eq!(decode(&bytes, step), whole);
    }

    #[test]
    fn a_record_is_one_sample_with_just_its_fields(record in record()) {
        let origin = Origin { task: (Pid(1), Tid(2)), cgroup: CgroupId(3), cpu: None, time: Timestamp(4), is_timed: false, midr: Midr(0) };
        let bytes = record.as_sample(&origin);
        let sample = Sample::parse(RawRecord::split(&bytes).unwrap().0, &decoded_attr(1)).unwrap();
        let spe = sample.spe.unwrap();
        prop_assert_eq!((sample.ip, sample.address, sample.physical_address, sample.exact_time()), (record.instruction, record.address, record.physical_address, None));
        prop_assert_eq!((spe.events(), spe.operation(), spe.target(), spe.source()), (record.events, record.operation, record.target, record.source));
        prop_assert_eq!(sample.latencies(), record.latencies.map(|cycles| cycles.map(u64::from)));
    }
}

#[test]
fn an_address_has_the_node_of_its_block() {
    let nodes = NodeMap::new(0x100, [(5, 1), (0, 0), (1, 0), (2, 1), (3, 0), (3, 1)]);
    assert_eq!(
        [0, 0x1ff, 0x200, 0x300, 0x400, 0x5ff, 0x600].map(|address| nodes.node_of(address)),
        [None, Some(0), Some(1), None, None, Some(1), None]
    );
}

#![no_main]

use cgperf_record::spe::{Decoder, Midr, Origin, decoded_attr};
use cgperf_record::{CgroupId, Pid, RawRecord, Tid, Timestamp};

libfuzzer_sys::fuzz_target!(|input: (u8, u32, &[u8])| {
    let (step, model, bytes) = input;
    let decode = |step: usize| {
        let (mut decoder, mut records) = (Decoder::default(), Vec::new());
        bytes
            .chunks(step)
            .for_each(|part| decoder.feed(part, |record| records.push(record.to_owned())));
        records
    };
    let records = decode(usize::MAX);
    assert_eq!(records, decode(usize::from(step) + 1));
    let origin = Origin {
        task: (Pid(1), Tid(1)),
        cgroup: CgroupId(1),
        cpu: None,
        time: Timestamp(1),
        is_timed: true,
        midr: Midr(model.into()),
    };
    for record in records {
        cgperf_fuzz::examine(
            RawRecord::split(&record.as_sample(&origin)).unwrap().0,
            &decoded_attr(1),
        );
    }
});

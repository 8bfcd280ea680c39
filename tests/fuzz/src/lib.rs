use std::hint::black_box;

use cgperf_record::{Attr, RawRecord, Record, Sample, SampleFields};

/// Decodes a record, and looks at every part of it.
pub fn examine(raw: RawRecord<'_>, attr: &Attr) {
    black_box((Record::parse(raw, attr).is_ok(), raw.identifier(), Sample::time_of(raw, attr)));
    let Ok(sample) = Sample::parse(raw, attr) else { return };
    black_box((sample.weights(), sample.latencies(), sample.exact_time()));
    black_box(sample.call_chain.map(|chain| (chain.frames().count(), chain.user_start())));
    black_box(sample.read.map(|read| read.values().count()));
    black_box(sample.user_registers.map(|registers| registers.iter().count()));
    black_box(
        sample.data_source.map(|it| (it.operation(), it.level(), it.snoop(), it.tlb(), it.hops())),
    );
    black_box(
        sample.spe.and_then(|spe| {
            Some((spe.operation()?.names().count(), spe.operation()?.vector_bits()))
        }),
    );
    for branch in sample.branches.unwrap_or_default().iter() {
        black_box((branch.kind(), branch.cycles(), branch.privilege(), branch.speculation()));
    }
    let mut trimmed = Vec::new();
    sample.write_trimmed(raw, &mut trimmed);
    let again = Sample::parse(RawRecord::split(&trimmed).unwrap().0, attr).unwrap();
    assert_eq!((again.user_stack, again.weights()), (sample.user_stack, sample.weights()));
    sample.write_unwound(raw, &[], SampleFields::all(), &mut Vec::new());
}

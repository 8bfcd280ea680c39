//! What a report on branches costs.

use std::io::Cursor;

use cgperf_record::perf_data::Reader;
use cgperf_record::{RecordKind, Sample};
use cgperf_tests::{Rig, captures};

use crate::{compare, cpu_of_children, median, perf, quietly};

/// A recording with its samples `times` over, each repetition later than the last.
fn repeated(file: &[u8], times: u64) -> Vec<u8> {
    let mut reader = Reader::open(Cursor::new(file)).unwrap();
    let (attr, mut data) = (reader.header.events[0].attr.clone(), Vec::new());
    for round in 0..times {
        reader.rewind().unwrap();
        while let Some(raw) = reader.next_record().unwrap() {
            let (start, is_sample) = (data.len(), raw.kind == RecordKind::SAMPLE);
            if is_sample || round == 0 || raw.kind == RecordKind::FINISHED_ROUND {
                data.extend(raw.bytes());
            }
            if let Some(time) = Sample::time_of(raw, &attr).filter(|_| is_sample) {
                let word = data[start..]
                    .as_chunks_mut()
                    .0
                    .iter_mut()
                    .find(|word| **word == time.0.to_le_bytes())
                    .unwrap();
                *word = (time.0 + round * 100_000_000_000).to_le_bytes();
            }
        }
    }
    let (before, after) = reader.header.frame(data.len() as u64);
    [before, data, after].concat()
}

pub fn branches() {
    let Some(directory) = captures() else { return };
    for name in ["lbr-westmere", "lbr-skylake-server"] {
        let original = std::fs::read(directory.join(format!("{name}.data"))).unwrap();
        for (times, file) in [(1, original.clone()), (10, repeated(&original, 10))] {
            let (mut theirs, mut resident) = (Vec::new(), 0);
            let ours = median(|| {
                let rig = Rig::start().unwrap();
                std::fs::write(rig.file("perf.data"), &file).unwrap();
                theirs.push(
                    cpu_of_children(|| quietly(&mut perf(&rig, "report -b --stdio"))).as_secs_f64(),
                );
                let before = rig.cpu_time();
                let client = cpu_of_children(|| {
                    drop(
                        ["import perf.data --name s", "report s --by branch"]
                            .map(|line| rig.run(line)),
                    )
                });
                resident = rig.peak_resident_bytes();
                (rig.cpu_time() - before + client).as_secs_f64()
            });
            let what =
                format!("{name} x{times}, daemon and client, peak {:.0} MB", resident as f64 / 1e6);
            compare(&what, "s", ours, ("perf report -b", median(|| theirs.pop().unwrap())));
        }
    }
}

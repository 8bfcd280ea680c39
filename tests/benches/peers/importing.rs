//! What a report on a recording costs.

use std::io::Cursor;

use cgperf_record::perf_data::Reader;
use cgperf_record::spe::Decoder;
use cgperf_record::{RecordKind, Sample};
use cgperf_tests::{Rig, captures};

use crate::{cpu_of_children, median, race};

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

fn measure(what: &str, file: &[u8], keys: &str, report: &str) {
    let (holder, mut resident) = (Rig::start().unwrap(), 0);
    std::fs::write(holder.file("perf.data"), file).unwrap();
    let ours = || {
        let rig = Rig::start().unwrap();
        let (before, import) =
            (rig.cpu_time(), format!("import {} --name s", holder.file("perf.data").display()));
        let client = cpu_of_children(|| {
            drop([import, format!("report s --by {keys}")].map(|line| rig.run(&line)))
        });
        resident = rig.peak_resident_bytes();
        (rig.cpu_time() - before + client).as_secs_f64()
    };
    race(&format!("import and report of {what}"), "s", ours, |perf| {
        perf.cpu_for(&holder, report).map(|time| time.as_secs_f64())
    });
    let copy = median(|| {
        cpu_of_children(|| drop(holder.shell("rm -f copy; cat perf.data | cat > copy")))
            .as_secs_f64()
    });
    println!(
        "  the file has {:.0} MB, the daemon's peak was {:.0} MB, and a pipe to a file alone takes {copy:.3} s",
        file.len() as f64 / 1e6,
        resident as f64 / 1e6
    );
}

pub fn branches() {
    let Some(directory) = captures() else { return };
    for name in ["lbr-westmere", "lbr-skylake-server"] {
        let original = std::fs::read(directory.join(format!("{name}.data"))).unwrap();
        for (times, file) in [(1, original.clone()), (10, repeated(&original, 10))] {
            measure(&format!("{name} x{times}"), &file, "branch", "report -b --stdio");
        }
    }
}

/// Where the payloads of its timestamp packets are.
fn timestamps_in(trace: &[u8]) -> Vec<usize> {
    let (mut places, mut at) = (Vec::new(), 0);
    while let Some(&header) = trace.get(at) {
        let is_extended = header >> 2 == 8;
        at += 1 + usize::from(is_extended);
        places.extend((header == 0x71).then_some(at));
        at += if header < 2 { 0 } else { 1 << (trace[at - 1] >> 4 & 3) };
    }
    places
}

/// A recording with each stretch of its traces `times` over, with time still going forward, and
/// those stretches by themselves.
fn with_traces_repeated(file: &[u8], times: usize) -> (Vec<u8>, Vec<u8>) {
    const TRACE_INDEX: usize = 18;
    let word = |bytes: &[u8], at: usize| {
        u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap()) as usize
    };
    let (mut reader, mut data, mut all) =
        (Reader::open(Cursor::new(file)).unwrap(), Vec::new(), Vec::new());
    while let Some(raw) = reader.next_record().unwrap() {
        let (mut record, mut trace, mut part) = (raw.bytes().to_vec(), Vec::new(), Vec::new());
        for at in [8, 16]
            .into_iter()
            .filter(|_| [RecordKind::AUX, RecordKind::AUXTRACE].contains(&raw.kind))
        {
            let scaled = word(&record, at) * times;
            record[at..at + 8].copy_from_slice(&scaled.to_le_bytes());
        }
        while reader.read_trace(&mut part).unwrap() {
            trace.extend(&part);
        }
        let (mut longer, places) = (trace.repeat(times), timestamps_in(&trace));
        for (index, at) in timestamps_in(&longer).into_iter().enumerate() {
            longer[at..at + 8].copy_from_slice(&trace[places[index / times]..][..8]);
        }
        data.extend([record, longer].concat());
        all.extend(trace);
    }
    // perf's index of the traces would point to the wrong places, and it can do without.
    let (start, end, growth) =
        (word(file, 40), word(file, 40) + word(file, 48), data.len() - word(file, 48));
    let features: Vec<_> =
        (0..256).filter(|bit| file[72 + bit / 8] >> (bit % 8) & 1 == 1).collect();
    let kept = (end..).step_by(16).zip(&features).filter(|(_, feature)| **feature != TRACE_INDEX);
    let mut table: Vec<_> = kept
        .flat_map(|(at, _)| [word(file, at) + growth, word(file, at + 8)])
        .flat_map(usize::to_le_bytes)
        .collect();
    table.resize(16 * features.len(), 0);
    let mut longer = [
        &file[..48],
        &data.len().to_le_bytes(),
        &file[56..start],
        &data,
        &table,
        &file[end + table.len()..],
    ]
    .concat();
    longer[72 + TRACE_INDEX / 8] &= !(1 << (TRACE_INDEX % 8));
    (longer, all)
}

pub fn spe() {
    let Some(directory) = captures() else { return };
    let original = std::fs::read(directory.join("testpmu-spe-context.data")).unwrap();
    for times in [1, 10, 100] {
        measure(
            &format!("SPE x{times}"),
            &with_traces_repeated(&original, times).0,
            "spe_event",
            "report --stdio",
        );
    }
    let trace = with_traces_repeated(&original, 1).1.repeat(100);
    let rate = median(|| {
        let (started, mut records) = (std::time::Instant::now(), 0.0);
        Decoder::default().feed(&trace, |record| {
            records += f64::from(std::hint::black_box(record).events < u64::MAX)
        });
        records / started.elapsed().as_secs_f64()
    });
    println!("the bare decoder: {:.1} million records a second", rate / 1e6);
}

#![no_main]

use cgperf_history::{Reader, Selector, Summary, UnixMs};
use cgperf_profile::Query;

fn read(segment: &[u8]) {
    let (mut reader, all, keys) = (Reader::new(segment), Selector::default(), Summary::KEYS);
    let queries = [&keys[..], &[]].map(|keys| Query { callers: true, ..Query::by(keys) });
    let mut summaries = queries.each_ref().map(|query| Summary::new(query, &all, 1 << 16));
    while let Ok(Some(mut window)) = reader.next(segment.len() as u64, UnixMs(0)) {
        window.compact();
        summaries.iter_mut().for_each(|summary| summary.add(window.clone()));
    }
    summaries.into_iter().for_each(|summary| drop(summary.finish()));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read(bytes);
    // No mutation would get past the checksum, so the input is also taken for a record, twice over.
    let packed = zstd::bulk::compress(bytes, -100).unwrap();
    let record = [
        &(packed.len() as u32).to_le_bytes()[..],
        &crc32fast::hash(&packed).to_le_bytes(),
        &packed,
    ]
    .concat();
    read(&[b"CGPH\x01\0\0\0", &record[..], &record].concat());
});

#![no_main]

use cgperf_record::perf_data::{Reader, TraceChunk};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(mut reader) = Reader::open(std::io::Cursor::new(bytes)) else { return };
    let (header, mut trace) = (reader.header.clone(), Vec::new());
    (0..header.events.len()).for_each(|event| _ = header.group_of(event));
    // Compressed records can hold any number.
    for _ in 0..10_000 {
        let Ok(Some(raw)) = reader.next_record() else { return };
        std::hint::black_box(header.id_of(raw));
        header.events.iter().take(3).for_each(|event| cgperf_fuzz::examine(raw, &event.attr));
        if TraceChunk::parse(raw).is_some() {
            while reader.read_trace(&mut trace).unwrap_or(false) {}
        }
    }
});

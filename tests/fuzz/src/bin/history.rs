#![no_main]

use std::path::Path;

use cgperf_history::{KEYS, PlainDisk, Request, Retention, Roller, Sources, Span, Store, Work};
use cgperf_profile::{Key, Query};

const RETENTION: Retention = Retention {
    max_age: std::time::Duration::from_hours(1),
    max_bytes: 1 << 30,
    coarsen_after: None,
};

fn ask(store: &Store) {
    let stored = store.select("s", Span::ALL);
    let sources = Sources {
        stored: &stored,
        unwritten: &[],
        disk: &PlainDisk,
        symbolizer: &(),
        reserve: &|_| {},
    };
    for keys in [&KEYS[..], &[Key::FUNCTION], &[Key::LINE], &[Key::STACK], &[Key::TIME]] {
        let query = Query { callers: true, ..Query::by(keys) };
        let drawn_frames = (keys == [Key::STACK]).then_some(4);
        let request = Request { budget: 1 << 16, drawn_frames, ..Request::new(query, Span::ALL) };
        cgperf_history::summarize(&request, &sources).table.sum();
    }
    stored.read(drop);
}

fn read(root: &Path, name: &str, bytes: &[u8]) {
    let directory = root.join("s");
    let _ = std::fs::remove_dir_all(&directory);
    std::fs::create_dir_all(&directory).unwrap();
    std::fs::write(directory.join(name), bytes).unwrap();
    let (store, mut roller) = (Store::open(root, RETENTION), Roller::default());
    ask(&store);
    while roller.step(&store, Work::Upgrade) {}
    ask(&store);
}

/// No mutation would get past the checksum.
fn packed(message: &[u8]) -> Vec<u8> {
    let packed = zstd::bulk::compress(message, -100).unwrap();
    let prefix = [packed.len() as u32, crc32fast::hash(&packed)].map(u32::to_le_bytes);
    [prefix.as_flattened(), &packed].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let root = Path::new("/dev/shm").join(format!("cgperf-fuzz-{}", std::process::id()));
    read(&root, "0.seg", bytes);
    // The input is also taken for a record of each version, and for a rollup's parts and its index.
    let record = packed(bytes);
    for header in [b"CGPH\x01\0\0\0", b"CGPH\x02\0\0\0"] {
        read(&root, "0.seg", &[header, &record[..], &record].concat());
    }
    let parts: Vec<u8> = bytes.split(|&byte| byte == 0xff).skip(1).flat_map(packed).collect();
    let index = packed(bytes.split(|&byte| byte == 0xff).next().unwrap());
    let trailer = (8 + parts.len() as u64).to_le_bytes();
    read(&root, "0-60000.0.1m", &[b"CGPH\x02\0\0\0", &parts[..], &index, &trailer].concat());
    std::fs::remove_dir_all(root).unwrap();
});

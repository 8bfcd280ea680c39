#![no_main]

use cgperf_record::{Attr, AttrFlags, BranchFilter, RawRecord, ReadFormat, SampleFields};

libfuzzer_sys::fuzz_target!(|input: ([u32; 6], &[u8])| {
    let ([fields, flags, read, branches, user, interrupt], mut bytes) =
        (input.0.map(u64::from), input.1);
    let attr = Attr {
        fields: SampleFields::from_bits_truncate(fields),
        flags: AttrFlags::from_bits_truncate(flags),
        read_format: ReadFormat::from_bits_truncate(read),
        branch_filter: BranchFilter::from_bits_truncate(branches),
        user_registers: user,
        interrupt_registers: interrupt,
        ..Attr::default()
    };
    while let Ok((raw, rest)) = RawRecord::split(bytes) {
        cgperf_fuzz::examine(raw, &attr);
        bytes = rest;
    }
});

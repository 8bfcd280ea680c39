//! Every parser here reads what a profiled program controls.

use cgperf_record::{Address, FileOffset, Pid, Tid};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::demangle::demangle;
use crate::elf::Elf;
use crate::go::GoLines;
use crate::kallsyms::KernelSymbols;
use crate::procfs::parse_maps_line;

#[test]
fn names_are_demangled_as_perf_shows_them() {
    let names = [
        "_ZN3foo3barEi",
        "_ZN4core3fmt5write17h0123456789abcdefE",
        "_RNvCs1234_7mycrate3foo",
        "memcpy@@GLIBC_2.14",
    ];
    assert_eq!(
        names.map(|name| demangle(name.as_bytes())),
        ["foo::bar", "core::fmt::write", "mycrate::foo", "memcpy"]
    );
}

#[test]
fn a_damaged_elf_file_never_panics() {
    let image = std::fs::read("/bin/sh").unwrap();
    assert!(Elf::read(&image[..], None).unwrap().layout().is_some());
    // The program headers are at the start, and the section headers at the end.
    let place = prop_oneof![0..1024_usize, image.len() - 2048..image.len()];
    proptest!(config(), |(changes in vec((place, any::<u8>()), 1..20), offset in 0..1_u64 << 18)| {
        let mut damaged = image.clone();
        changes.into_iter().for_each(|(at, byte)| damaged[at] = byte);
        if let Some(elf) = Elf::read(&damaged[..], None) {
            let _ = (elf.layout(), elf.function_at(FileOffset(offset)), elf.object_at(FileOffset(offset)));
        }
    });
}

fn config() -> ProptestConfig {
    ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_maps_line_round_trips(start: u32, length: u32, offset: u64, path in "/[ -~]{0,20}", junk in vec(any::<u8>(), 0..40)) {
        let line = format!("{start:x}-{:x} r-xp {offset:08x} fd:01 77      {path}", u64::from(start) + u64::from(length));
        let mapping = parse_maps_line(line.as_bytes(), Pid(1), Tid(1)).unwrap();
        prop_assert_eq!((mapping.start.0, mapping.length, mapping.offset.0, mapping.path), (start.into(), length.into(), offset, path.as_bytes()));
        prop_assert_eq!(parse_maps_line(&junk, Pid(1), Tid(1)), None);
    }

    #[test]
    fn only_addresses_in_the_kernels_text_get_its_names(address in 0..0x5000_u64, junk in "\\PC{0,30}") {
        let listing = format!("1000 T _stext\n1000 T first\n{junk}\n2000 t second\n3000 T _etext\n4000 D data\n");
        let expected: Option<&[u8]> = match address {
            0x1000..0x2000 => Some(b"first"),
            0x2000..0x3000 => Some(b"second"),
            _ => None,
        };
        let symbols = KernelSymbols::read(listing.as_bytes(), &junk);
        prop_assert_eq!(symbols.name(Address(address)).2, expected);
    }

    #[test]
    fn a_go_line_table_of_any_content_never_panics(words in vec(prop_oneof![0..200_u32, any::<u32>()], 20..80), address in 0..300_u64) {
        let table: Vec<u8> = [0xffff_fff1, 0x0801_0000].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
        let lines = GoLines::new(&table, 100).unwrap();
        prop_assert!(lines.line_at(address).is_none() || address >= 100);
    }

    #[test]
    fn a_demangled_name_is_bounded(name in "(_Z|_R|N|S_|S0_|I|E|3foo|[a-zA-Z0-9_]){0,40}") {
        prop_assert!(demangle(name.as_bytes()).len() <= 2051);
    }
}

//! Every parser here reads what a profiled program controls.

use cgperf_record::{Address, FileOffset};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::binary::Binary;
use crate::cfi::UnwindTables;
use crate::demangle::demangle;
use crate::elf::Elf;
use crate::epilogue::infer_rules;
use crate::go::GoTable;
use crate::instructions::Machine;
use crate::kallsyms::KernelSymbols;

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
    let open = |bytes: Vec<u8>| Binary::open(std::sync::Arc::new(bytes)).ok();
    let whole = open(image.clone()).unwrap();
    assert!(Elf::read(&whole, None, 1 << 24).layout().is_some());
    assert!(UnwindTables::read(&whole, None, 1 << 24).unwrap().0.rules_at(whole.entry).is_some());
    // The program headers are at the start, the section headers at the end, and the tables between.
    let place = prop_oneof![0..1024_usize, image.len() - 2048..image.len(), 0..image.len()];
    proptest!(config(), |(changes in vec((place, any::<u8>()), 1..40), address in 0..1_u64 << 17)| {
        let mut damaged = image.clone();
        changes.into_iter().for_each(|(at, byte)| damaged[at] = byte);
        if let Some(binary) = open(damaged) {
            let elf = Elf::read(&binary, None, 1 << 24);
            let _ = (elf.layout(), elf.function_name(address), elf.object_at(FileOffset(address)));
            let _ = UnwindTables::read(&binary, None, 1 << 24).map(|(tables, _)| tables.rules_at(address));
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
    fn only_addresses_in_the_kernels_text_get_its_names(address in 0..0x5000_u64, junk in "\\PC{0,30}") {
        let listing = format!("1000 T _stext\n1000 T first\n{junk}\n2000 t second\n3000 T _etext\n4000 D data\n");
        let expected: Option<&[u8]> = match address {
            0x1000..0x2000 => Some(b"first"),
            0x2000..0x3000 => Some(b"second"),
            _ => None,
        };
        let symbols = KernelSymbols::read(listing.as_bytes(), &junk);
        prop_assert_eq!(symbols.name(Address(address)).2, expected.map(<[u8]>::to_vec));
    }

    #[test]
    fn a_go_line_table_of_any_content_never_panics(words in vec(prop_oneof![0..200_u32, any::<u32>()], 20..80), address in 0..300_u64) {
        let table: Vec<u8> = [0xffff_fff1, 0x0801_0000].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
        let table = GoTable::new(table, 100).unwrap();
        prop_assert!(table.function_at(address).map(|it| (it.name(), it.line(), it.has_frame())).is_none() || address >= 100);
    }

    #[test]
    fn code_of_any_content_is_followed_without_a_panic(code in vec(any::<u8>(), 0..200), start in prop_oneof![Just(0), Just(u64::MAX - 100), any::<u64>()]) {
        for machine in [Machine::X86, Machine::Arm] {
            let instruction_at = |address: u64| machine.decode(code.get(address.wrapping_sub(start) as usize..)?, address);
            prop_assert!(instruction_at(start).is_none_or(|it| (1..=code.len() as u64).contains(&it.length)));
            let rules = infer_rules(machine, start, instruction_at, |_| false);
            prop_assert!(rules.is_none() || !code.is_empty());
            let _ = (machine.call_before(&code, start), machine.functions_used(&code, start), machine.has_system_call(&code));
        }
    }

    #[test]
    fn a_demangled_name_is_bounded(name in "(_Z|_R|N|S_|S0_|I|E|3foo|[a-zA-Z0-9_]){0,40}") {
        prop_assert!(demangle(name.as_bytes()).len() <= 2052);
    }
}

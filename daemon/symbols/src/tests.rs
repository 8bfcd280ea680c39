//! Rules that are inferred from code, against those that the compiler wrote for it.

use std::fs::File;

use crate::binary::Binary;
use crate::cfi::{CfaRule, UnwindTables};
use crate::demangle::demangle;
use crate::epilogue::infer_rules;
use crate::instructions::Flow;
use crate::text::Text;

const LIBRARIES: [&str; 3] = [
    "/lib/x86_64-linux-gnu/libc.so.6",
    "/lib/aarch64-linux-gnu/libc.so.6",
    "/usr/aarch64-linux-gnu/lib/libc.so.6",
];

/// Of the instructions for which both give the frame by one register: how many, and how many differ.
fn compare(binary: Binary) -> (u32, u32) {
    let tables = UnwindTables::read(&binary, None, 1 << 26).unwrap().0;
    let machine = binary.machine().unwrap();
    let read_file =
        |range: std::ops::Range<u64>| binary.source.read(range.start, range.end - range.start);
    let mut text = Text::new(machine, &read_file, &binary.segments);
    let code = binary.segments.iter().find(|segment| segment.executable).unwrap();
    let places = (code.address..code.address + code.file.end - code.file.start).step_by(2048);
    let mut functions: Vec<_> = places.filter_map(|address| tables.function_at(address)).collect();
    functions.dedup();
    let starts_function =
        |address| tables.function_at(address).is_some_and(|it| it.start == address);
    let (mut compared, mut wrong) = (0, 0);
    for function in functions {
        let (mut address, mut is_padding) = (function.start, false);
        while let Some(instruction) = text
            .instruction_at(address)
            .filter(|_| address < function.end.min(function.start + 200))
        {
            is_padding &= instruction.effects.is_empty() && instruction.flow == Flow::Next;
            let inferred =
                infer_rules(machine, address, |at| text.instruction_at(at), starts_function);
            if let (Some(inferred), Some(written), false) =
                (inferred, tables.rules_at(address), is_padding)
                && let (CfaRule::Register(ours, offset), CfaRule::Register(theirs, expected)) =
                    (inferred.frame, written.frame)
                && ours == theirs
            {
                compared += 1;
                wrong += u32::from(offset != expected);
            }
            is_padding |= !matches!(instruction.flow, Flow::Next | Flow::Branch(_) | Flow::Call(_));
            address += instruction.length;
        }
    }
    (compared, wrong)
}

#[test]
fn inferred_rules_agree_with_glibcs_own() {
    let libraries: Vec<_> = LIBRARIES.iter().filter_map(|path| File::open(path).ok()).collect();
    if libraries.len() < 2 {
        assert!(std::env::var_os("CI").is_none(), "CI may not skip a test");
        // This goes past the test runner's capture.
        let line = b"SKIPPED inferred_rules: it needs glibc for x86-64 and for arm64; run tests/install-tools\n";
        std::io::Write::write_all(&mut std::io::stderr(), line).unwrap();
    }
    for file in libraries {
        let (compared, wrong) = compare(Binary::open(std::sync::Arc::new(file)).unwrap());
        assert!(compared > 10_000 && wrong * 100 < compared, "{wrong} of {compared}");
    }
}

#[test]
fn a_long_name_loses_template_arguments_and_keeps_its_method() {
    let arguments: String = (100..400).map(|number| format!("11Argument{number}")).collect();
    let name = demangle(format!("_ZN4shop5IndexI{arguments}E4fillEv").as_bytes());
    assert!(
        name.starts_with("shop::Index<") && name.ends_with(">::fill") && name.len() <= 2048,
        "{name}"
    );
}

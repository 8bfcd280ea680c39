//! Names for the stubs through which a file calls other files. They have no symbols, and linkers
//! order them differently, so each is named by the slot that it jumps through.

use std::ops::Range;

use hashbrown::HashMap;

use crate::binary::{Binary, Section};
use crate::table::name_at;

const MAX_TABLE_BYTES: u64 = 16 << 20;
const MAX_NAME_BYTES: usize = 512;
const MAX_RESOLVERS: usize = 256;

/// Each jump in x86-64 stubs: where it is, and its slot.
fn x86_jumps(code: &[u8], start: u64) -> Vec<(u64, u64)> {
    let jump = |(bytes, at): (&[u8], u64)| match *bytes {
        [0xff, 0x25, a, b, c, d] => Some((
            at,
            at.wrapping_add(6).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()),
        )),
        _ => None,
    };
    code.windows(6).zip((0..).map(|at| start.wrapping_add(at))).filter_map(jump).collect()
}

/// Likewise for `adrp x16` followed by `ldr x17`.
fn arm_jumps(code: &[u8], start: u64) -> Vec<(u64, u64)> {
    let jump = |(pair, at): (&[[u8; 4]], u64)| {
        let (page, load) = (u32::from_le_bytes(pair[0]), u32::from_le_bytes(pair[1]));
        let pages = i64::from(((page >> 5 << 2 | page >> 29 & 3) << 11) as i32 >> 11);
        let slot = (at & !0xfff)
            .wrapping_add_signed(pages << 12)
            .wrapping_add(u64::from(load >> 10 & 0xfff) * 8);
        (page & 0x9f00_001f == 0x9000_0010 && load & 0xffc0_03ff == 0xf940_0211)
            .then_some((at, slot))
    };
    code.as_chunks()
        .0
        .windows(2)
        .zip((0..).map(|at| start.wrapping_add(4 * at)))
        .filter_map(jump)
        .collect()
}

/// `resolver` names the function that chooses an indirect function's code.
pub fn stubs(
    binary: &Binary,
    resolver: impl Fn(u64) -> Option<Vec<u8>>,
) -> Option<Vec<(Range<u64>, Vec<u8>)>> {
    let read = |section: &Section| {
        Some(section)
            .filter(|section| binary.is_64_bit && binary.size_of(section) <= MAX_TABLE_BYTES)
            .and_then(|section| binary.read(section))
    };
    let mut by_slot = HashMap::new();
    for name in [".plt", ".plt.sec", ".plt.got", ".iplt"] {
        let Some((section, code)) = binary.section(name).zip(binary.read_small(name)) else {
            continue;
        };
        let start = section.addresses.start;
        let size = if name == ".plt.got" && code.starts_with(&[0xff])
            || !binary.is_arm && code.get(6..8) == Some(&[0x66, 0x90])
        {
            8
        } else {
            16
        };
        for (at, slot) in
            if binary.is_arm { arm_jumps(&code, start) } else { x86_jumps(&code, start) }
        {
            let first =
                if binary.is_arm { at } else { at.wrapping_sub(at.wrapping_sub(start) % size) };
            by_slot.insert(slot, first..first.saturating_add(size));
        }
    }
    let table = binary.section(".dynsym").filter(|_| !by_slot.is_empty());
    let (symbols, strings) = table
        .and_then(|table| read(table).zip(read(binary.sections.get(table.link)?)))
        .unwrap_or_default();
    let (mut stubs, mut resolvers) = (Vec::new(), 0);
    for name in [".rela.plt", ".rela.dyn"] {
        let relocations =
            binary.section(name).filter(|_| !by_slot.is_empty()).and_then(read).unwrap_or_default();
        for relocation in relocations.as_chunks().0.as_chunks::<3>().0 {
            let [slot, kind_and_symbol, addend] = relocation.map(u64::from_le_bytes);
            let Some(stub) = by_slot.remove(&slot) else { continue };
            let name = match (kind_and_symbol >> 32) as usize {
                0 => {
                    resolvers += 1;
                    (resolvers <= MAX_RESOLVERS).then(|| resolver(addend)).flatten()
                }
                symbol => Some(
                    name_at(
                        &strings,
                        u32::from_le_bytes(*symbols.get(24 * symbol..)?.first_chunk()?),
                    )
                    .to_vec(),
                ),
            };
            stubs.extend(name.map(|name| (stub, name[..name.len().min(MAX_NAME_BYTES)].to_vec())));
        }
    }
    Some(stubs)
}

//! arm64, whose few instructions that move the stack have fixed patterns.

use super::{Effect, Flow, Instruction, Register};

/// Number 31 is the stack pointer as a base and in sums with a constant, and mostly zero elsewhere.
const STACK_OR_ZERO: Register = 31;

fn bits(word: u32, lowest: u32, count: u32) -> u32 {
    word >> lowest & ((1 << count) - 1)
}

fn signed(word: u32, lowest: u32, count: u32) -> i64 {
    i64::from((word << (32 - lowest - count)).cast_signed() >> (32 - count))
}

fn register(word: u32, lowest: u32) -> Register {
    bits(word, lowest, 5) as Register
}

fn flow(word: u32, address: u64) -> Flow {
    let target = |lowest, count| address.wrapping_add_signed(4 * signed(word, lowest, count));
    match word {
        _ if word & 0xfc00_0000 == 0x1400_0000 => Flow::Jump(target(0, 26)),
        _ if word & 0xfc00_0000 == 0x9400_0000 => Flow::Call(Some(target(0, 26))),
        // b.cond, then cbz and cbnz, then tbz and tbnz
        _ if word & 0xff00_0000 == 0x5400_0000 => Flow::Branch(target(5, 19)),
        _ if word & 0x7e00_0000 == 0x3400_0000 => Flow::Branch(target(5, 19)),
        _ if word & 0x7e00_0000 == 0x3600_0000 => Flow::Branch(target(5, 14)),
        // br, blr and ret, with or without pointer authentication
        _ if word & 0xfe00_0000 == 0xd600_0000 => match bits(word, 21, 3) {
            // Compilers make tail calls through x16 and x17.
            0 if matches!(register(word, 5), 16 | 17) => Flow::Return,
            0 => Flow::IndirectJump,
            1 => Flow::Call(None),
            2 => Flow::Return,
            _ => Flow::Stop,
        },
        // udf and brk
        _ if word >> 16 == 0 || word & 0xffe0_001f == 0xd420_0000 => Flow::Stop,
        _ => Flow::Next,
    }
}

/// A load or store of one register or a pair. `indexing` is 1 to add the offset to the base
/// afterwards, and 3 to do so first.
fn transfer(word: u32, registers: &[Register], offset: i64, indexing: u32) -> Vec<Effect> {
    let (base, is_load, is_vector) =
        (register(word, 5), bits(word, 22, 1) == 1, bits(word, 26, 1) == 1);
    let (first, mut effects) = (if indexing == 1 { 0 } else { offset }, Vec::new());
    for (&moved, offset) in registers.iter().zip([first, first + 8]) {
        if is_vector || moved == STACK_OR_ZERO {
            continue;
        }
        effects.push(
            match (
                is_load,
                bits(word, 31, 1) == 1 && (registers.len() == 2 || bits(word, 30, 1) == 1),
            ) {
                (true, true) => Effect::Load { to: moved, base, offset },
                (true, false) => Effect::Clobber(moved),
                (false, true) => Effect::Store { from: moved, base, offset },
                (false, false) => continue,
            },
        );
    }
    if indexing & 1 == 1 {
        effects.push(Effect::Copy { to: base, from: base, offset });
    }
    effects
}

fn effects(word: u32) -> Vec<Effect> {
    let (to, from) = (register(word, 0), register(word, 5));
    let sign = if bits(word, 30, 1) == 1 { -1 } else { 1 };
    match word {
        // add and sub, with a constant
        _ if word & 0xbf80_0000 == 0x9100_0000 => {
            let offset = sign * (i64::from(bits(word, 10, 12)) << (12 * bits(word, 22, 1)));
            vec![Effect::Copy { to, from, offset }]
        }
        // add and sub, with a register, in the form that takes the stack pointer
        _ if word & 0xbfe0_fc00 == 0x8b20_6000 => {
            vec![Effect::Sum { to, from, other: register(word, 16), sign }]
        }
        // and, with a constant, which aligns the stack
        _ if word & 0xff80_0000 == 0x9200_0000 => vec![Effect::Clobber(to)],
        // ldp and stp
        _ if word & 0x3a00_0000 == 0x2800_0000 => {
            let size = if bits(word, 26, 1) == 1 {
                4 << bits(word, 30, 2)
            } else {
                4 << bits(word, 31, 1)
            };
            transfer(word, &[to, register(word, 10)], size * signed(word, 15, 7), bits(word, 23, 2))
        }
        // ldr and str, with a scaled offset and then with a signed one
        _ if word & 0x3b00_0000 == 0x3900_0000 => {
            transfer(word, &[to], 8 * i64::from(bits(word, 10, 12)), 0)
        }
        _ if word & 0x3b20_0000 == 0x3800_0000 => {
            transfer(word, &[to], signed(word, 12, 9), bits(word, 10, 2))
        }
        _ if to == STACK_OR_ZERO => Vec::new(),
        // movz
        _ if word & 0xffe0_0000 == 0xd280_0000 => {
            vec![Effect::Constant { to, value: bits(word, 5, 16).into() }]
        }
        // mov
        _ if word & 0xffe0_ffe0 == 0xaa00_03e0 && register(word, 16) != STACK_OR_ZERO => {
            vec![Effect::Copy { to, from: register(word, 16), offset: 0 }]
        }
        // ccmp and ccmn, whose lowest bits are flags
        _ if word & 0x1fe0_0000 == 0x1a40_0000 => Vec::new(),
        // All other arithmetic on general registers.
        _ if word & 0x1c00_0000 == 0x1000_0000 || word & 0x0e00_0000 == 0x0a00_0000 => {
            vec![Effect::Clobber(to)]
        }
        _ => Vec::new(),
    }
}

pub fn decode(word: u32, address: u64) -> Instruction {
    let flow = flow(word, address);
    Instruction {
        length: 4,
        effects: if flow == Flow::Next { effects(word) } else { Vec::new() },
        flow,
    }
}

pub fn functions_used(code: &[u8], address: u64) -> Vec<u64> {
    let mut used = Vec::new();
    for (index, word) in (0..).zip(code.as_chunks().0) {
        if let Flow::Call(Some(target)) =
            flow(u32::from_le_bytes(*word), address.wrapping_add(4 * index))
        {
            used.push(target);
        }
    }
    used
}

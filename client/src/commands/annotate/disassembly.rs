//! Instructions as text, in the syntax of objdump and perf.

use cgperf_proto::FunctionCode;
use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter};
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

const ARM_INSTRUCTION_BYTES: usize = 4;
const ARM_PAGE: u64 = 4096;

pub struct Instruction {
    /// In the file.
    pub offset: u64,
    /// As the linker has it.
    pub address: u64,
    pub text: String,
}

/// Each with its address.
fn of_x86(function: &FunctionCode) -> Vec<(u64, String)> {
    let mut formatter = GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_first_operand_char_index(7);
    let describe = |instruction: iced_x86::Instruction| {
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        (instruction.ip(), text)
    };
    Decoder::with_ip(64, &function.code, function.address, DecoderOptions::NONE)
        .into_iter()
        .map(describe)
        .collect()
}

fn of_arm(word: [u8; ARM_INSTRUCTION_BYTES], address: u64) -> String {
    let Ok(instruction) = InstDecoder::default().decode(&mut U8Reader::new(&word)) else {
        return format!(".inst {:#010x}", u32::from_le_bytes(word));
    };
    let text = instruction.to_string();
    // The decoder does not know where the instruction is, and writes a target as `$+0x10`.
    let base = if instruction.opcode == Opcode::ADRP { address & !(ARM_PAGE - 1) } else { address };
    let target = instruction.operands.iter().find_map(|operand| match operand {
        Operand::PCOffset(distance) => Some(base.wrapping_add_signed(*distance)),
        _ => None,
    });
    match (text.split_once('$'), target) {
        (Some((start, _)), Some(target)) => format!("{start}{target:#x}"),
        _ => text,
    }
}

pub fn disassemble(function: &FunctionCode, architecture: &str) -> Vec<Instruction> {
    let instructions = if architecture == "aarch64" {
        let addresses = (0..)
            .step_by(ARM_INSTRUCTION_BYTES)
            .map(|inside| function.address.wrapping_add(inside));
        addresses
            .zip(function.code.as_chunks().0)
            .map(|(address, &word)| (address, of_arm(word, address)))
            .collect()
    } else {
        of_x86(function)
    };
    let place = |(address, text): (u64, String)| Instruction {
        offset: function.offset.wrapping_add(address.wrapping_sub(function.address)),
        address,
        text,
    };
    instructions.into_iter().map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_architectures_read_as_in_objdump() {
        let lines = |architecture, code: &str| {
            let function = FunctionCode {
                offset: 0x100,
                address: 0x40_0100,
                code: hex::decode(code).unwrap(),
            };
            let all = disassemble(&function, architecture);
            all.iter().map(|it| format!("{:x} {}", it.offset, it.text)).collect::<Vec<_>>()
        };
        assert_eq!(
            lines("x86_64", "488b470875fac3"),
            ["100 mov    8(%rdi),%rax", "104 jne    0x400100", "106 ret"]
        );
        assert_eq!(
            lines("aarch64", "200440f9e1ffff54c0035fd6"),
            ["100 ldr x0, [x1, #0x8]", "104 b.ne 0x400100", "108 ret"]
        );
    }
}

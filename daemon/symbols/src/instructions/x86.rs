//! x86-64.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
};

use super::{Effect, Flow, Instruction, Register};

const FRAME: Register = 6;
const STACK: Register = 7;

/// For a whole general register.
fn number(register: iced_x86::Register) -> Option<Register> {
    const DWARF_NUMBERS: [Register; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register.is_gpr64().then(|| DWARF_NUMBERS[register.number()])
}

fn register_operand(instruction: &iced_x86::Instruction, operand: u32) -> Option<Register> {
    (instruction.op_kind(operand) == OpKind::Register)
        .then(|| number(instruction.op_register(operand)))?
}

/// A base register and a displacement, and nothing more.
fn memory_operand(instruction: &iced_x86::Instruction, operand: u32) -> Option<(Register, i64)> {
    let is_plain = instruction.op_kind(operand) == OpKind::Memory
        && instruction.memory_index() == iced_x86::Register::None
        && !instruction.has_segment_prefix();
    let base = number(instruction.memory_base()).filter(|_| is_plain)?;
    Some((base, instruction.memory_displacement64().cast_signed()))
}

/// `None` for an instruction whose results we do not follow.
fn followed_effects(instruction: &iced_x86::Instruction) -> Option<Vec<Effect>> {
    let first = register_operand(instruction, 0);
    let move_stack = |offset| Effect::Copy { to: STACK, from: STACK, offset };
    let pop = |to| Effect::Load { to, base: STACK, offset: 0 };
    let immediate = || instruction.try_immediate(1).ok().map(u64::cast_signed);
    Some(match instruction.mnemonic() {
        Mnemonic::Push => {
            let store = first.map(|from| Effect::Store { from, base: STACK, offset: -8 });
            store.into_iter().chain([move_stack(-8)]).collect()
        }
        Mnemonic::Pop => first.map(pop).into_iter().chain([move_stack(8)]).collect(),
        Mnemonic::Leave => {
            vec![Effect::Copy { to: STACK, from: FRAME, offset: 0 }, pop(FRAME), move_stack(8)]
        }
        Mnemonic::Add => vec![Effect::Copy { to: first?, from: first?, offset: immediate()? }],
        Mnemonic::Sub => {
            vec![Effect::Copy { to: first?, from: first?, offset: immediate()?.wrapping_neg() }]
        }
        Mnemonic::Lea => {
            let (from, offset) = memory_operand(instruction, 1)?;
            vec![Effect::Copy { to: first?, from, offset }]
        }
        Mnemonic::Mov => vec![match (first, register_operand(instruction, 1)) {
            (Some(to), Some(from)) => Effect::Copy { to, from, offset: 0 },
            (Some(to), None) => {
                let (base, offset) = memory_operand(instruction, 1)?;
                Effect::Load { to, base, offset }
            }
            (None, from) => {
                let (base, offset) = memory_operand(instruction, 0)?;
                Effect::Store { from: from?, base, offset }
            }
        }],
        _ => return None,
    })
}

fn clobbered(instruction: &iced_x86::Instruction) -> Vec<Effect> {
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(instruction).used_registers().iter();
    used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead))
        .filter_map(|used| number(used.register().full_register()))
        .map(Effect::Clobber)
        .collect()
}

fn flow(instruction: &iced_x86::Instruction) -> Flow {
    let target = instruction.near_branch_target();
    match (instruction.flow_control(), instruction.mnemonic()) {
        (_, Mnemonic::Hlt) => Flow::Stop,
        (FlowControl::Next, _) | (_, Mnemonic::Syscall) => Flow::Next,
        (FlowControl::UnconditionalBranch, _) => Flow::Jump(target),
        (FlowControl::ConditionalBranch, _) => Flow::Branch(target),
        (FlowControl::IndirectBranch, _) if instruction.is_ip_rel_memory_operand() => Flow::Return,
        (FlowControl::IndirectBranch, _) => Flow::IndirectJump,
        (FlowControl::Call, Mnemonic::Call) => Flow::Call(Some(target)),
        (FlowControl::IndirectCall, _) => Flow::Call(None),
        (FlowControl::Return, Mnemonic::Ret) if instruction.op_count() == 0 => Flow::Return,
        _ => Flow::Stop,
    }
}

pub fn decode(code: &[u8], address: u64) -> Option<Instruction> {
    let instruction = Decoder::with_ip(64, code, address, DecoderOptions::NONE).decode();
    if instruction.is_invalid() {
        return None;
    }
    let flow = flow(&instruction);
    let effects = match flow {
        Flow::Next => followed_effects(&instruction).unwrap_or_else(|| clobbered(&instruction)),
        _ => Vec::new(),
    };
    Some(Instruction { length: instruction.len() as u64, effects, flow })
}

pub fn functions_used(code: &[u8], address: u64) -> Vec<u64> {
    let mut used = Vec::new();
    for instruction in Decoder::with_ip(64, code, address, DecoderOptions::NONE) {
        if instruction.is_call_near() {
            used.push(instruction.near_branch_target());
        } else if instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand()
        {
            used.push(instruction.ip_rel_memory_address());
        }
    }
    used
}

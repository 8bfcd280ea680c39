//! Unwind rules for code that has none, as musl has not.
//!
//! The code is followed from an address to a return, to see what it takes off the stack on the way.
//! Unlike reading the prologue, that needs no symbol for the function's start.

use std::collections::BTreeMap;

use hashbrown::HashSet;

use crate::cfi::{CfaRule, RegisterRule, Rules};
use crate::instructions::{Effect, Flow, Instruction, Machine, Register};

const MAX_INSTRUCTIONS: usize = 4096;
const MAX_STORES: usize = 32;
const X86_RETURN_ADDRESS: Register = 16;
/// The way with the least doubt is taken. A call may never return, and what follows an indirect
/// jump is only likely to be one of its cases.
const DOUBT_OF_CALL: u32 = 1;
const DOUBT_OF_JUMP: u32 = 1000;

/// A register's value at the first address, plus an offset.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    base: Register,
    offset: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Value {
    Address(Place),
    /// What was stored there at the first address.
    Contents(Place),
    Constant(i64),
    Unknown,
}

/// One way through the code, as far as it has been followed.
#[derive(Clone)]
struct Way {
    address: u64,
    registers: [Value; 32],
    stores: Vec<(Place, Value)>,
    doubt: u32,
    /// Its last turn was an indirect jump, which is a tail call if its function ends there.
    follows_jump: bool,
}

impl Way {
    fn place(&self, register: Register, more: i64) -> Option<Place> {
        let Value::Address(Place { base, offset }) = self.registers[usize::from(register)] else {
            return None;
        };
        Some(Place { base, offset: offset.wrapping_add(more) })
    }

    fn sum(&self, register: Register, more: i64) -> Value {
        match self.registers[usize::from(register)] {
            value if more == 0 => value,
            _ => self.place(register, more).map_or(Value::Unknown, Value::Address),
        }
    }

    fn load(&self, base: Register, offset: i64) -> Value {
        let Some(place) = self.place(base, offset) else { return Value::Unknown };
        let stored = self.stores.iter().find(|(known, _)| *known == place);
        stored.map_or(Value::Contents(place), |(_, value)| *value)
    }

    fn apply(&mut self, effect: Effect) {
        let (to, value) = match effect {
            Effect::Copy { to, from, offset } => (to, self.sum(from, offset)),
            Effect::Sum { to, from, other, sign } => match self.registers[usize::from(other)] {
                Value::Constant(value) => (to, self.sum(from, sign * value)),
                _ => (to, Value::Unknown),
            },
            Effect::Constant { to, value } => (to, Value::Constant(value)),
            Effect::Load { to, base, offset } => (to, self.load(base, offset)),
            Effect::Clobber(to) => (to, Value::Unknown),
            Effect::Store { from, base, offset } => {
                let Some(place) = self.place(base, offset) else { return };
                self.stores.retain(|(known, _)| *known != place);
                // A prologue's stores are the first, and the ones that matter.
                if self.stores.len() < MAX_STORES {
                    self.stores.push((place, self.registers[usize::from(from)]));
                }
                return;
            }
        };
        self.registers[usize::from(to)] = value;
    }

    fn forget_caller_saved(&mut self, machine: Machine) {
        for (register, value) in (0..).zip(&mut self.registers) {
            if register != machine.stack_pointer() && !machine.callee_saved().contains(&register) {
                *value = Value::Unknown;
            }
        }
    }

    /// The rules at the first address, if the function returns here.
    fn rules(&self, machine: Machine) -> Option<Rules> {
        let stack = machine.stack_pointer();
        let (frame, return_address, returns_to) = match machine.link_register() {
            Some(link) => (self.place(stack, 0)?, link, self.registers[usize::from(link)]),
            None => (self.place(stack, 8)?, X86_RETURN_ADDRESS, self.load(stack, 0)),
        };
        if returns_to == Value::Unknown || frame.base == stack && frame.offset < 0 {
            return None;
        }
        let saved = machine
            .callee_saved()
            .iter()
            .map(|&register| (register, self.registers[usize::from(register)]));
        let mut registers = Vec::new();
        for (register, value) in saved.chain([(return_address, returns_to)]) {
            let rule = match value {
                Value::Address(Place { base, offset: 0 }) if base == register => continue,
                Value::Address(Place { base, offset }) => {
                    RegisterRule::Is(CfaRule::Register(base, offset))
                }
                Value::Contents(Place { base, offset }) if base == frame.base => {
                    RegisterRule::StoredAt(CfaRule::FromFrame(offset.wrapping_sub(frame.offset)))
                }
                Value::Contents(Place { base, offset }) => {
                    RegisterRule::StoredAt(CfaRule::Register(base, offset))
                }
                Value::Constant(_) | Value::Unknown => RegisterRule::Lost,
            };
            registers.push((register, rule));
        }
        Some(Rules {
            frame: CfaRule::Register(frame.base, frame.offset),
            registers,
            return_address,
            is_signal_frame: false,
            is_start_up: false,
        })
    }
}

/// `None` where no way leads to a return.
pub fn infer_rules(
    machine: Machine,
    address: u64,
    mut instruction_at: impl FnMut(u64) -> Option<Instruction>,
    starts_function: impl Fn(u64) -> bool,
) -> Option<Rules> {
    let registers =
        std::array::from_fn(|base| Value::Address(Place { base: base as Register, offset: 0 }));
    let first = Way { address, registers, stores: Vec::new(), doubt: 0, follows_jump: false };
    // By doubt, and then by address.
    let mut waiting = BTreeMap::from([((0, address), first)]);
    let mut seen = HashSet::new();
    while let Some((_, mut way)) = waiting.pop_first() {
        while seen.len() < MAX_INSTRUCTIONS && seen.insert(way.address) {
            let Some(Instruction { length, effects, flow }) = instruction_at(way.address) else {
                break;
            };
            way.follows_jump &= effects.is_empty() && flow == Flow::Next;
            effects.into_iter().for_each(|effect| way.apply(effect));
            way.address = way.address.wrapping_add(length);
            let doubt = way.doubt;
            match flow {
                Flow::Next => {}
                Flow::Stop => break,
                Flow::Return => match way.rules(machine) {
                    None => break,
                    rules => return rules,
                },
                Flow::Jump(target) => {
                    way.address = target;
                    continue;
                }
                Flow::Branch(target) => {
                    _ = waiting.insert((doubt, target), Way { address: target, ..way.clone() })
                }
                Flow::Call(_) => {
                    way.forget_caller_saved(machine);
                    way.doubt += DOUBT_OF_CALL;
                }
                Flow::IndirectJump => (way.doubt, way.follows_jump) = (doubt + DOUBT_OF_JUMP, true),
            }
            // Code does not run on into the next function.
            if starts_function(way.address) {
                if way.follows_jump && waiting.is_empty() {
                    return way.rules(machine);
                }
                break;
            }
            if way.doubt > doubt {
                waiting.insert((way.doubt, way.address), way);
                break;
            }
        }
    }
    None
}

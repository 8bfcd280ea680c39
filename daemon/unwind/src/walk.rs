//! One step at a time through a copy of a user stack.

use cgperf_record::Address;
use gimli::{EvaluationResult, Value};

use super::architecture::{Architecture, REGISTERS};
use super::{MAX_FRAMES, Position, StackCopy, Step};
use cgperf_symbols::{CfaRule, RegisterRule, Rules};

#[derive(Clone)]
pub struct Registers {
    values: [u64; REGISTERS],
    known: u64,
}

impl Registers {
    pub const NONE: Self = Self { values: [0; REGISTERS], known: 0 };

    pub fn get(&self, number: usize) -> Option<u64> {
        self.values.get(number).copied().filter(|_| self.known >> number & 1 == 1)
    }

    pub fn set(&mut self, number: usize, value: Option<u64>) {
        self.values[number] = value.unwrap_or(0);
        self.known = self.known & !(1 << number) | u64::from(value.is_some()) << number;
    }
}

/// The registers in which a caller differs, in the order of setting. Copying them all would cost more than the step.
pub type Changes = Vec<(usize, Option<u64>)>;

pub struct Walk<'a> {
    pub cpu: &'static Architecture,
    pub copy: StackCopy<'a>,
    pub registers: Registers,
}

impl Walk<'_> {
    pub fn read(&self, address: u64) -> Option<u64> {
        self.copy.word(address)
    }

    pub fn position(&self, instruction: u64, is_interrupted: bool) -> Position {
        let frame = self.registers.get(self.cpu.frame).unwrap_or(0);
        let link =
            self.cpu.link.filter(|_| is_interrupted).and_then(|link| self.registers.get(link));
        Position {
            instruction,
            stack: self.registers.get(self.cpu.stack).unwrap_or(frame),
            frame,
            link: link.map(|link| link & self.cpu.address_bits),
            is_interrupted,
        }
    }

    #[inline]
    fn value(&self, value_rule: &CfaRule, frame: Option<u64>) -> Option<u64> {
        match value_rule {
            CfaRule::Register(register, offset) => {
                Some(self.registers.get((*register).into())?.wrapping_add_signed(*offset))
            }
            CfaRule::FromFrame(offset) => Some(frame?.wrapping_add_signed(*offset)),
            CfaRule::Expression(code) => self.evaluate(code, frame),
        }
    }

    #[cold]
    fn evaluate(&self, code: &[u8], frame: Option<u64>) -> Option<u64> {
        let encoding =
            gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
        let mut evaluation = gimli::Expression(gimli::EndianSlice::new(code, gimli::LittleEndian))
            .evaluation(encoding);
        evaluation.set_max_iterations(256);
        frame.inspect(|&frame| evaluation.set_initial_value(frame));
        let mut state = evaluation.evaluate().ok()?;
        loop {
            state = match state {
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(self.read(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => evaluation
                    .resume_with_register(Value::Generic(self.registers.get(register.0.into())?)),
                EvaluationResult::Complete => {
                    return evaluation.value_result()?.to_u64(u64::MAX).ok();
                }
                _ => return None,
            }
            .ok()?;
        }
    }

    fn by_rules(&self, rules: &Rules, is_interrupted: bool, changes: &mut Changes) -> Option<u64> {
        let cpu = self.cpu;
        // On arm64 a step by frame pointer leaves the stack pointer unknown.
        let from_record = || {
            self.registers
                .get(cpu.frame)?
                .checked_add_signed(cpu.frame_record(rules)?.checked_neg()?)
        };
        let frame = self.value(&rules.frame, None).or_else(from_record)?;
        changes.push((cpu.stack, Some(frame)));
        // Only an interrupted function can still have its return address in a register.
        changes.push((
            cpu.link.unwrap_or(cpu.instruction),
            cpu.link.filter(|_| is_interrupted).and_then(|link| self.registers.get(link)),
        ));
        for (register, rule) in &rules.registers {
            let value = match rule {
                RegisterRule::StoredAt(value_rule) => match self.value(value_rule, Some(frame)) {
                    // An epilogue has taken it back from the stack already.
                    Some(place) if place < self.copy.start && is_interrupted => continue,
                    place => place.and_then(|place| self.read(place)),
                },
                RegisterRule::Is(value_rule) => self.value(value_rule, Some(frame)),
                RegisterRule::Lost => None,
            };
            changes.push(((*register).into(), value));
        }
        let rises =
            self.registers.get(cpu.stack).is_none_or(|stack| frame > stack || is_interrupted);
        self.after(changes, rules.return_address.into()).filter(|_| rises || rules.is_signal_frame)
    }

    fn after(&self, changes: &Changes, number: usize) -> Option<u64> {
        changes
            .iter()
            .rfind(|(changed, _)| *changed == number)
            .map_or_else(|| self.registers.get(number), |(_, value)| *value)
    }

    /// Returns where the caller goes on.
    pub fn caller(
        &self,
        step: &Step,
        is_interrupted: bool,
        mut has_rules: impl FnMut(Address) -> bool,
        changes: &mut Changes,
    ) -> Option<u64> {
        let (cpu, stack) = (self.cpu, self.registers.get(self.cpu.stack));
        match (step, cpu.link) {
            (Step::Rules(rules) | Step::Inferred(rules), _) => {
                self.by_rules(rules, is_interrupted, changes)
            }
            (Step::Frameless, Some(link)) if is_interrupted => self.registers.get(link),
            // Code without rules, such as arm64's vDSO, may have made no frame. The link register then
            // points into a caller with rules, and the frame pointer is still that caller's.
            (Step::FramePointer, Some(_))
                if is_interrupted
                    && let Some(link) = self.unsaved_link()
                    && has_rules(Address(link)) =>
            {
                changes.push((cpu.stack, None));
                Some(link)
            }
            (Step::Frameless, None) if is_interrupted => {
                changes.push((cpu.stack, stack?.checked_add(8)));
                self.read(stack?)
            }
            (Step::FramePointer | Step::GoFrame | Step::Frameless, link) => {
                let record = self
                    .registers
                    .get(cpu.frame)
                    .filter(|&record| record % 8 == 0 && Some(record) >= stack)?;
                changes.extend(
                    (0..REGISTERS)
                        .filter(|&number| self.registers.get(number).is_some())
                        .map(|number| (number, None)),
                );
                changes.push((cpu.frame, Some(self.read(record).filter(|&next| next != record)?)));
                changes.push((cpu.stack, record.checked_add(16).filter(|_| link.is_none())));
                self.read(record.checked_add(8)?)
            }
            (Step::SignalReturn, _) => {
                let (offset, numbers) = cpu.signal_context;
                let context = stack?.checked_add(offset)?;
                changes.extend(
                    numbers.iter().zip(0..).map(|(&number, index)| {
                        (number, self.read(context.wrapping_add(8 * index)))
                    }),
                );
                self.after(changes, cpu.instruction)
            }
            (
                Step::Entry
                | Step::End(_)
                | Step::GoStackGrowth
                | Step::NoReturnAddress
                | Step::Unknown
                | Step::Late,
                _,
            ) => None,
        }
    }

    /// The link register, unless the innermost frame record has it.
    fn unsaved_link(&self) -> Option<u64> {
        let link = self.registers.get(self.cpu.link?)? & self.cpu.address_bits;
        let saved = self.read(self.registers.get(self.cpu.frame)?.checked_add(8)?)?;
        (saved & self.cpu.address_bits != link).then_some(link)
    }

    /// How many of the kernel's return addresses come before that of the frame `wanted`.
    pub fn place_in_chain(&self, first: u64, wanted: u64) -> Option<usize> {
        std::iter::successors(Some(first), |&record| self.read(record))
            .take(MAX_FRAMES)
            .position(|record| record == wanted)
    }
}

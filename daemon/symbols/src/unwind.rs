//! Walks a copy of a user stack, and then the kernel's frame-pointer chain where the copy runs out.

use std::sync::Arc;

use cgperf_record::{Address, Sample};
use gimli::{EvaluationResult, Value};

use crate::cfi::{Formula, Recovery, Rules};

const MAX_FRAMES: usize = 1024;
const REGISTERS: usize = 33;
const ABI_64: u64 = 2;

/// How to get from the code at an address to its caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// A thread starts here.
    Entry,
    Rules(Arc<Rules>),
    /// With `ends_at_null`, a frame pointer of 0 is the start of the thread.
    FramePointer {
        ends_at_null: bool,
    },
    /// It has made no frame, as a PLT stub has not.
    Frameless,
    /// The stub that a signal handler returns to, where that has no rules.
    SignalReturn,
    Unknown,
}

/// Registers go by their DWARF numbers.
pub struct Architecture {
    /// For each register in perf's order.
    numbers: &'static [usize],
    stack: usize,
    frame: usize,
    instruction: usize,
    link: Option<usize>,
    /// Where a signal frame has its registers, and which they are.
    signal_context: (u64, &'static [usize]),
    /// Pointer authentication signs the other bits of a return address.
    address_bits: u64,
}

const UNUSED: usize = REGISTERS - 1;
const X86_64: Architecture = Architecture {
    numbers: &[
        0, 3, 2, 1, 4, 5, 6, 7, 16, UNUSED, UNUSED, UNUSED, UNUSED, UNUSED, UNUSED, UNUSED, 8, 9,
        10, 11, 12, 13, 14, 15,
    ],
    stack: 7,
    frame: 6,
    instruction: 16,
    link: None,
    signal_context: (40, &[8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16]),
    address_bits: u64::MAX,
};
const IN_ORDER: &[usize] = &[
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
    26, 27, 28, 29, 30, 31, 32,
];
const ARM64: Architecture = Architecture {
    numbers: IN_ORDER,
    stack: 31,
    frame: 29,
    instruction: 32,
    link: Some(30),
    signal_context: (312, IN_ORDER),
    address_bits: (1 << 48) - 1,
};

impl Architecture {
    /// `name` is what `uname -m` prints.
    pub fn of(name: &str) -> Option<&'static Self> {
        match name {
            "x86_64" => Some(&X86_64),
            "aarch64" | "arm64" => Some(&ARM64),
            _ => None,
        }
    }

    /// Where the frame pointer points, from the canonical frame address, if the rules keep one.
    fn frame_record(&self, rules: &Rules) -> Option<i64> {
        let is_kept = self.link.is_some()
            || matches!(rules.frame, Formula::Register(register, _) if usize::from(register) == self.frame);
        rules.registers.iter().find_map(|(register, recovery)| match recovery {
            Recovery::StoredAt(Formula::FromFrame(offset))
                if is_kept && usize::from(*register) == self.frame =>
            {
                Some(*offset)
            }
            _ => None,
        })
    }

    fn keeps_frame_pointer(&self, step: &Step) -> bool {
        match step {
            Step::Rules(rules) => self.frame_record(rules).is_some(),
            other => matches!(other, Step::FramePointer { .. }),
        }
    }
}

struct Registers {
    values: [u64; REGISTERS],
    known: u64,
}

impl Registers {
    const NONE: Self = Self { values: [0; REGISTERS], known: 0 };

    fn get(&self, number: usize) -> Option<u64> {
        self.values.get(number).copied().filter(|_| self.known >> number & 1 == 1)
    }

    fn set(&mut self, number: usize, value: Option<u64>) {
        self.values[number] = value.unwrap_or(0);
        self.known = self.known & !(1 << number) | u64::from(value.is_some()) << number;
    }
}

/// The registers in which a caller differs, in the order of setting. Copying them all would cost more than the step.
type Changes = Vec<(usize, Option<u64>)>;

struct Walk<'a> {
    cpu: &'static Architecture,
    copy: &'a [u8],
    start: u64,
    registers: Registers,
}

impl Walk<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(
            *self.copy.get(address.checked_sub(self.start)? as usize..)?.first_chunk()?,
        ))
    }

    #[inline]
    fn value(&self, formula: &Formula, frame: Option<u64>) -> Option<u64> {
        match formula {
            Formula::Register(register, offset) => {
                Some(self.registers.get((*register).into())?.wrapping_add_signed(*offset))
            }
            Formula::FromFrame(offset) => Some(frame?.wrapping_add_signed(*offset)),
            Formula::Expression(code) => self.evaluate(code, frame),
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
        for (register, recovery) in &rules.registers {
            let value = match recovery {
                Recovery::StoredAt(formula) => match self.value(formula, Some(frame)) {
                    // An epilogue has taken it back from the stack already.
                    Some(place) if place < self.start && is_interrupted => continue,
                    place => place.and_then(|place| self.read(place)),
                },
                Recovery::Is(formula) => self.value(formula, Some(frame)),
                Recovery::Lost => None,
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
    fn caller(
        &self,
        step: &Step,
        is_interrupted: bool,
        mut has_rules: impl FnMut(Address) -> bool,
        changes: &mut Changes,
    ) -> Option<u64> {
        let (cpu, stack) = (self.cpu, self.registers.get(self.cpu.stack));
        match (step, cpu.link) {
            (Step::Rules(rules), _) => self.by_rules(rules, is_interrupted, changes),
            (Step::Frameless, Some(link)) if is_interrupted => self.registers.get(link),
            // Code without rules, such as arm64's vDSO, may have made no frame. The link register then
            // points into a caller with rules, and the frame pointer is still that caller's.
            (Step::FramePointer { ends_at_null: false }, Some(_))
                if is_interrupted
                    && let Some(link) = self.unsaved_link()
                    && has_rules(Address(link.wrapping_sub(1))) =>
            {
                changes.push((cpu.stack, None));
                Some(link)
            }
            (Step::Frameless, None) if is_interrupted => {
                changes.push((cpu.stack, stack?.checked_add(8)));
                self.read(stack?)
            }
            (Step::FramePointer { .. } | Step::Frameless, link) => {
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
            (Step::Entry | Step::Unknown, _) => None,
        }
    }

    /// The link register, unless the innermost frame record has it.
    fn unsaved_link(&self) -> Option<u64> {
        let link = self.registers.get(self.cpu.link?)? & self.cpu.address_bits;
        let saved = self.read(self.registers.get(self.cpu.frame)?.checked_add(8)?)?;
        (saved & self.cpu.address_bits != link).then_some(link)
    }

    /// How many of the kernel's return addresses come before that of the frame `wanted`.
    fn place_in_chain(&self, first: u64, wanted: u64) -> Option<usize> {
        std::iter::successors(Some(first), |&record| self.read(record))
            .take(MAX_FRAMES)
            .position(|record| record == wanted)
    }
}

/// Appends the instruction and each return address to `out`, and returns whether the last is the
/// thread's entry point. `kernels` is the user's part of the sample's call chain. `step_at` gives
/// `None` where there is no code.
pub fn unwind(
    cpu: &'static Architecture,
    sample: &Sample<'_>,
    kernels: &[u64],
    mut step_at: impl FnMut(Address) -> Option<Step>,
    out: &mut Vec<u64>,
) -> bool {
    let mut registers = Registers::NONE;
    let Some(sampled) = sample.user_registers.filter(|sampled| sampled.abi == ABI_64) else {
        // A kernel thread has no user stack, and a 32-bit program has only its frame pointers.
        out.extend(kernels);
        return kernels.is_empty();
    };
    sampled
        .iter()
        .filter_map(|(index, value)| Some((*cpu.numbers.get(index as usize)?, value)))
        .for_each(|(number, value)| registers.set(number, Some(value)));
    let (Some(start), Some(mut address)) =
        (registers.get(cpu.stack), registers.get(cpu.instruction))
    else {
        return false;
    };
    let (first_record, mut changes) = (registers.get(cpu.frame), Changes::with_capacity(REGISTERS));
    let mut walk = Walk { cpu, copy: sample.user_stack.unwrap_or_default(), start, registers };
    let (first, mut is_interrupted) = (out.len(), true);
    let last = loop {
        let Some(step) = step_at(Address(address.wrapping_sub((!is_interrupted).into()))) else {
            out.extend(is_interrupted.then_some(address));
            return false;
        };
        let is_signal = matches!(&step, Step::Rules(rules) if rules.is_signal_frame)
            || step == Step::SignalReturn;
        // Readers look one byte before a return address, and these are none.
        out.push(address.wrapping_add((out.len() > first && (is_interrupted || is_signal)).into()));
        if step == Step::Entry
            || step == (Step::FramePointer { ends_at_null: true })
                && walk.registers.get(cpu.frame) == Some(0)
        {
            return true;
        }
        let has_rules = |address| matches!(step_at(address), Some(Step::Rules(_)));
        let next = walk.caller(&step, is_interrupted, has_rules, &mut changes);
        let Some(next) = next.filter(|_| out.len() - first < MAX_FRAMES) else { break step };
        changes.drain(..).for_each(|(number, value)| walk.registers.set(number, value));
        walk.registers.set(cpu.instruction, Some(next));
        (address, is_interrupted) = (next & cpu.address_bits, is_signal);
    };

    // The kernel's chain is right only for as long as each function keeps a frame pointer.
    let records = first_record
        .zip(walk.registers.get(cpu.frame))
        .filter(|_| cpu.keeps_frame_pointer(&last) || last == Step::Frameless);
    let Some(place) = records.and_then(|(first, wanted)| walk.place_in_chain(first, wanted)) else {
        return false;
    };
    for &address in kernels.iter().skip(place + 1) {
        let Some(step) = step_at(Address(address.wrapping_sub(1))) else { return false };
        out.push(address);
        if !cpu.keeps_frame_pointer(&step) && step != Step::Frameless {
            return step == Step::Entry;
        }
    }
    false
}

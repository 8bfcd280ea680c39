//! Walks a copy of a user stack, and then the kernel's frame-pointer chain where the copy runs out.

mod architecture;
mod chain;
mod scan;
mod user_stack;
mod walk;

use std::ops::Range;

use cgperf_record::{Address, CallChain, CodeAddress, Hint, Sample};

pub use architecture::Architecture;
use architecture::REGISTERS;
pub use chain::{check_calls, check_chain};
pub use scan::{Calls, scan_for_frame_pointer};
pub use user_stack::{Position, StackCopy, UserStack};
use walk::{Changes, Walk};

use cgperf_symbols::Step;

const MAX_FRAMES: usize = 2048;

/// A process's code.
pub trait Steps {
    /// `None` where there is no code.
    fn step(&mut self, code: CodeAddress) -> Option<Step>;
    /// What the call before a return address calls, if it says.
    fn callee(&mut self, return_address: Address) -> Option<Address>;

    /// Is told of each frame in a stack copy, once that has been added. The walk ends if it says no.
    #[inline]
    fn visit(&mut self, _position: impl FnOnce() -> Position) -> bool {
        true
    }
}

/// The step of the frame that a return address leads to, if it is one.
fn step_after_return(steps: &mut impl Steps, address: u64) -> Option<Step> {
    steps.step(CodeAddress::Return(Address(address))).filter(|step| *step != Step::NoReturnAddress)
}

/// The frames of a goroutine whose stack grows, as far as they are known: the function that grows,
/// and its caller. `runtime.newstack` keeps that caller's stack pointer, return address and
/// goroutine in its own frame, followed by zeros, and the goroutine once more.
fn growing_frames(walk: &Walk<'_>, frame: Range<u64>, steps: &mut impl Steps) -> Option<[u64; 2]> {
    const MAX_WORDS: usize = 128;
    let words: Vec<_> = frame.step_by(8).take(MAX_WORDS).map_while(|at| walk.read(at)).collect();
    let caller = words.windows(5).find_map(|window| {
        let &[stack @ (1..), caller, goroutine @ (1..), 0, 0] = window else { return None };
        let is_repeated = words.iter().filter(|&&word| word == goroutine).count() > 1;
        let is_likely = is_repeated && (stack | goroutine).is_multiple_of(8);
        (is_likely && matches!(step_after_return(steps, caller)?, Step::GoFrame | Step::Entry))
            .then_some(caller)
    })?;
    // Readers look one byte before a return address.
    Some([
        steps.callee(Address(caller)).map_or(CallChain::MISSING, |start| start.0.wrapping_add(1)),
        caller,
    ])
}

/// Goes on along the kernel's return addresses.
fn follow_kernels(
    cpu: &Architecture,
    chain: &[u64],
    steps: &mut impl Steps,
    out: &mut Vec<u64>,
) -> Option<Hint> {
    for &address in chain {
        let Some(step) = step_after_return(steps, address) else { break };
        out.push(address);
        match step {
            Step::End(hint) => return Some(hint),
            Step::Frameless => {}
            _ if cpu.keeps_frame_pointer(&step) => {}
            _ if step.is_thread_start() => return None,
            _ => break,
        }
    }
    Some(Hint::ShortCopy)
}

/// The part of the `wanted` bytes of stack that the kernel did not copy. It stops at the first page
/// that is not in memory.
pub fn uncopied_stack(cpu: &Architecture, sample: &Sample<'_>, wanted: u32) -> Option<Range<u64>> {
    let is_stack_pointer =
        |&(index, _): &(_, u64)| cpu.numbers.get(index as usize) == Some(&cpu.stack);
    let (_, start) = sample.user_registers?.iter().find(is_stack_pointer)?;
    let copied = sample.user_stack.unwrap_or_default().len() as u64;
    Some(start.checked_add(copied)?..start.checked_add(wanted.into())?)
        .filter(|rest| !rest.is_empty())
}

/// Appends the instruction and each return address to `out`, and returns why they are not the
/// whole stack. `kernels` is the user's part of the sample's call chain.
pub fn unwind(
    cpu: &'static Architecture,
    sample: &Sample<'_>,
    kernels: &[u64],
    steps: &mut impl Steps,
    out: &mut Vec<u64>,
) -> Option<Hint> {
    let Some(sampled) = UserStack::of_sample(cpu, sample) else {
        // A kernel thread has no user stack, and a 32-bit program has only its frame pointers.
        out.extend(kernels);
        return (!kernels.is_empty()).then_some(Hint::NoUnwindRules);
    };
    let Some(&interrupted) = kernels.first().filter(|&&first| first != sampled.instruction())
    else {
        return unwind_stack(sampled, kernels, steps, out);
    };
    // A precise event's instruction ran before the interrupt, where the chain starts. With IBS and
    // older PEBS the other registers are the interrupt's, and with newer PEBS the instruction's.
    let first = out.len();
    let ending = unwind_stack(sampled.clone().with_instruction(interrupted), kernels, steps, out)?;
    let mut from_instruction = Vec::new();
    let other_ending = unwind_stack(sampled, &[], steps, &mut from_instruction);
    if other_ending.is_some() && from_instruction.len() <= out.len() - first {
        return Some(ending);
    }
    out.truncate(first);
    out.extend(from_instruction);
    other_ending
}

/// As [`unwind`], from a copy however it was made.
pub fn unwind_stack(
    UserStack { cpu, registers, mut is_interrupted, copy }: UserStack<'_>,
    kernels: &[u64],
    steps: &mut impl Steps,
    out: &mut Vec<u64>,
) -> Option<Hint> {
    let mut address = registers.get(cpu.instruction)?;
    let (first_record, mut changes) = (registers.get(cpu.frame), Changes::with_capacity(REGISTERS));
    let mut walk = Walk { cpu, copy, registers };
    let first = out.len();
    // The frame pointers of the last two frames, which bound the later one's.
    let mut records = [None; 2];
    let mut found = match is_interrupted {
        true => steps.step(CodeAddress::Instruction(Address(address))),
        false => step_after_return(steps, address),
    };
    let last = loop {
        let Some(step) = found else {
            out.extend(is_interrupted.then_some(address));
            return Some(if is_interrupted { Hint::NoUnwindRules } else { Hint::NoReturnAddress });
        };
        let is_signal = matches!(&step, Step::Rules(rules) if rules.is_signal_frame)
            || step == Step::SignalReturn;
        // Readers look one byte before a return address, and these are none.
        out.push(address.wrapping_add((out.len() > first && (is_interrupted || is_signal)).into()));
        if !steps.visit(|| walk.position(address, is_interrupted)) {
            return None;
        }
        match step {
            Step::Entry => return None,
            Step::GoFrame if walk.registers.get(cpu.frame) == Some(0) => return None,
            Step::End(hint) => return Some(hint),
            Step::GoStackGrowth => {
                if let [Some(callees), Some(own)] = records {
                    let lowest = if callees < own { callees } else { copy.start };
                    out.extend(growing_frames(&walk, lowest..own, steps).into_iter().flatten());
                }
                return Some(Hint::GoStackGrowth);
            }
            _ => records = [records[1], walk.registers.get(cpu.frame)],
        }
        let mut caller = |step: &Step, changes: &mut Changes| {
            changes.clear();
            let has_rules = |link| {
                matches!(
                    steps.step(CodeAddress::Return(link)),
                    Some(Step::Rules(_) | Step::Inferred(_))
                )
            };
            let next = walk.caller(step, is_interrupted, has_rules, changes)?;
            let address = next & cpu.address_bits;
            let found = if is_signal {
                steps.step(CodeAddress::Instruction(Address(address)))
            } else {
                step_after_return(steps, address)
            };
            Some((next, found))
        };
        let mut next = caller(&step, &mut changes);
        if matches!((&step, &next), (Step::Inferred(_), Some((_, None)))) {
            next = caller(&Step::FramePointer, &mut changes).or(next);
        }
        let Some((next, step_there)) = next.filter(|_| out.len() - first < MAX_FRAMES) else {
            break step;
        };
        changes.iter().for_each(|&(number, value)| walk.registers.set(number, value));
        walk.registers.set(cpu.instruction, Some(next));
        (address, is_interrupted, found) = (next & cpu.address_bits, is_signal, step_there);
    };

    let records = first_record
        .zip(walk.registers.get(cpu.frame))
        .filter(|_| cpu.keeps_frame_pointer(&last) || last == Step::Frameless);
    match records.and_then(|(first, wanted)| walk.place_in_chain(first, wanted)) {
        Some(place) if place + 1 < kernels.len() => {
            follow_kernels(cpu, &kernels[place + 1..], steps, out)
        }
        _ if out.len() - first >= MAX_FRAMES => Some(Hint::DeepStack),
        _ if last == Step::Late => Some(Hint::LateRules),
        _ if matches!(last, Step::Unknown | Step::FramePointer) => Some(Hint::NoUnwindRules),
        _ => Some(Hint::ShortCopy),
    }
}

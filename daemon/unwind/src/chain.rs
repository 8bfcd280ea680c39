//! The kernel's walk along frame pointers, which is right only for as long as each function keeps one.

use cgperf_record::{Address, CallChain, CodeAddress, Hint};

use super::{Architecture, Step, Steps};

/// Appends the frames of `chain`, the user's part of a call chain, that can be trusted. Returns why
/// they are not the whole stack. `is_cut` says that the kernel stopped at its limit.
pub fn check_chain(
    cpu: &Architecture,
    chain: &[u64],
    is_cut: bool,
    steps: &mut impl Steps,
    out: &mut Vec<u64>,
) -> Option<Hint> {
    // The length of `out` when callers were first missed.
    let mut sure_until = None;
    let mut ending = if is_cut { Some(Hint::KernelDepth) } else { Some(Hint::NoFramePointer) };
    let (mut last, mut is_judged) = (None, true);
    for (depth, &word) in
        chain.iter().enumerate().take_while(|&(depth, &word)| depth == 0 || word != 0)
    {
        let code = if depth == 0 {
            CodeAddress::Instruction(Address(word))
        } else {
            CodeAddress::Return(Address(word))
        };
        let step = match steps.step(code) {
            // Of code whose file cannot be read nothing is known, and so nothing of what follows it.
            None if depth == 0 || !is_judged => Step::Unknown,
            None => {
                ending = Some(Hint::NoFramePointer);
                break;
            }
            Some(Step::NoReturnAddress) => {
                ending = Some(Hint::NoReturnAddress);
                break;
            }
            Some(step) => step,
        };
        out.push(word);
        is_judged &= !matches!(step, Step::Unknown | Step::Late);
        if step.is_thread_start() {
            // Where the C library keeps frame pointers, its own callers follow.
            if cpu.keeps_frame_pointer(&step) {
                out.extend(chain[depth + 1..].iter().take_while(|&&word| word != 0));
            }
            return sure_until.map(|_| Hint::NoFramePointer);
        }
        match &step {
            Step::End(hint) => return Some(*hint),
            Step::GoStackGrowth => return Some(Hint::GoStackGrowth),
            Step::Unknown | Step::Late => {}
            step if cpu.keeps_frame_pointer(step) => {}
            // If it leaves the register alone, the chain goes on with some caller further out.
            _ => {
                sure_until.get_or_insert(out.len());
                out.push(CallChain::MISSING);
            }
        }
        last = Some(step);
    }
    // Go ends the chains of its system stacks with a null pointer.
    let may_be_whole = !is_cut && (!is_judged || last == Some(Step::GoFrame) || chain.is_empty());
    match sure_until {
        None if may_be_whole => None,
        None => ending,
        Some(length) => {
            // What does not lead to the thread's start may be any data that looked like a frame.
            if !is_cut && !may_be_whole {
                out.truncate(length);
            }
            Some(Hint::NoFramePointer)
        }
    }
}

/// The same for the calls in a CPU's branch records, which are all true but may not reach the thread's start.
pub fn check_calls(chain: &[u64], steps: &mut impl Steps, out: &mut Vec<u64>) -> Option<Hint> {
    out.extend(chain);
    let starts_thread = |&word: &u64| {
        steps.step(CodeAddress::Return(Address(word))).is_some_and(|step| step.is_thread_start())
    };
    (!chain.iter().rev().any(starts_thread)).then_some(Hint::BranchRecordsEnd)
}

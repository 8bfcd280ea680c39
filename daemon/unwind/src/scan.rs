//! Finds the frame pointer of a thread of which only the stack pointer and the instruction are known.

use cgperf_record::{Address, CodeAddress};
use cgperf_symbols::Step;

use crate::{Position, Steps, UserStack, step_after_return, unwind_stack};

const MAX_WORDS: usize = 4096;
const MAX_TRIES: usize = 8;

pub trait Calls: Steps {
    /// Whether the call before a return address can have led to the function that has `code`.
    fn may_lead_to(&mut self, return_address: Address, code: Address) -> bool;
    /// Code that a runtime has made, whose frames its walker checks.
    fn is_made_at_run_time(&mut self, code: Address) -> bool;
}

/// Notes the last frame of a walk, and ends that at a runtime's code.
struct Watched<'a, C> {
    calls: &'a mut C,
    last: Option<Position>,
}

impl<C: Calls> Steps for Watched<'_, C> {
    fn step(&mut self, code: CodeAddress) -> Option<Step> {
        self.calls.step(code)
    }

    fn callee(&mut self, return_address: Address) -> Option<Address> {
        self.calls.callee(return_address)
    }

    fn visit(&mut self, position: impl FnOnce() -> Position) -> bool {
        let position = *self.last.insert(position());
        !self.calls.is_made_at_run_time(Address(position.for_lookup()))
    }
}

/// The frame at which unwinding fails. `None` if it reaches the thread's start or a runtime's code.
fn dead_end(stack: &UserStack<'_>, calls: &mut impl Calls) -> Option<Position> {
    let mut watched = Watched { calls, last: None };
    unwind_stack(stack.clone(), &[], &mut watched, &mut Vec::new())?;
    Some(watched.last.unwrap_or_default())
}

/// `None` if the stack unwinds without one, or with none of those that were tried. Functions that
/// keep no frame pointer leave that register alone or save it, so it is still the first one's that does.
pub fn scan_for_frame_pointer(stack: &UserStack<'_>, calls: &mut impl Calls) -> Option<u64> {
    let stuck = dead_end(stack, calls).filter(|stuck| stuck.frame == 0)?;
    let (code, mut tries) = (Address(stuck.for_lookup()), 0);
    for record in (stuck.stack..).step_by(8).take(MAX_WORDS) {
        let returns_to = stack.copy.word(record.checked_add(8)?)?;
        if step_after_return(calls, returns_to).is_none()
            || !calls.may_lead_to(Address(returns_to), code)
        {
            continue;
        }
        let mut trial = stack.clone();
        trial.registers.set(stack.cpu.frame, Some(record));
        if dead_end(&trial, calls).is_none() {
            return Some(record);
        }
        tries += 1;
        if tries == MAX_TRIES {
            break;
        }
    }
    None
}

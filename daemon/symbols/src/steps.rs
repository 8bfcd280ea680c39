//! How to get from the code at an address to its caller.

use std::sync::Arc;

use cgperf_record::{Address, CodeAddress, FileOffset, Hint};

use crate::cfi::{CfaRule, RegisterRule, Rules, UnwindTables};
use crate::elf::Elf;
use crate::epilogue::infer_rules;
use crate::go::GoFunction;
use crate::instructions::Flow;
use crate::text::Text;
use crate::{Shortfall, Tables};

/// `rt_sigreturn` on x86-64 and on arm64.
const SIGNAL_RETURNS: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f", b"\x68\x11\x80\xd2\x01\0\0\xd4"];
const GO_ENTRIES: [&[u8]; 4] =
    [b"runtime.goexit", b"runtime.mstart", b"runtime.rt0_go", b"runtime.clone"];
/// The functions from which C libraries call `main` and a thread's function.
const START_UP: [&[u8]; 4] =
    [b"__libc_start_call_main", b"__libc_start_main", b"start_thread", b"generic_start_main"];
/// A stripped glibc has no names for them, and has each just before one of these.
const AFTER_START_UP: [&[u8]; 2] = [b"__libc_start_main", b"pthread_create"];
/// A thread's first code lies between the system calls that make and end it.
const THREAD_START_BYTES: u64 = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// A thread starts here.
    Entry,
    /// There are callers, which cannot be found from here.
    End(Hint),
    Rules(Arc<Rules>),
    /// Rules that were worked out from the code, and are dropped if they lead nowhere.
    Inferred(Arc<Rules>),
    FramePointer,
    /// Likewise, and a frame pointer of 0 is the start of the thread.
    GoFrame,
    /// It has made no frame, as a PLT stub has not.
    Frameless,
    /// The stub that a signal handler returns to, where that has no rules.
    SignalReturn,
    /// `runtime.morestack`, which has left the goroutine's stack for the system's.
    GoStackGrowth,
    /// No call comes before this address, so nothing returns to it.
    NoReturnAddress,
    /// Its file cannot be read.
    Unknown,
    /// Its file cannot be read yet.
    Late,
}

impl Step {
    /// Only the C library's own start-up code lies beyond it, if anything.
    pub fn is_thread_start(&self) -> bool {
        matches!(self, Self::Rules(rules) if rules.is_start_up) || *self == Self::Entry
    }
}

fn go_step(function: &GoFunction<'_>) -> Step {
    match function.name() {
        name if GO_ENTRIES.contains(&name) => Step::Entry,
        name if name.starts_with(b"runtime.sigreturn") => Step::SignalReturn,
        b"runtime.morestack" => Step::GoStackGrowth,
        _ if function.has_frame() => Step::GoFrame,
        _ => Step::Frameless,
    }
}

fn is_start_up(elf: &Elf, tables: &UnwindTables, address: u64) -> bool {
    const ALIGNMENT: u64 = 16;
    if let Some(name) = elf.function_name(address) {
        return START_UP.contains(&&name[..]);
    }
    let end = tables.function_at(address).and_then(|it| it.end.checked_next_multiple_of(ALIGNMENT));
    end.and_then(|end| elf.function_name(end))
        .is_some_and(|next| AFTER_START_UP.contains(&&next[..]))
}

/// A return address is looked up one byte early.
fn is_signal_return(text: &Text<'_>, address: u64) -> bool {
    let code = text.around(address, 9);
    let code = &code[code.len().saturating_sub(9)..];
    SIGNAL_RETURNS.iter().any(|known| code.starts_with(known) || code.ends_with(known))
}

/// Whether the code at a return address hands the result straight to another function, as a C
/// library does with that of `main`.
fn calls_on_at_once(text: &mut Text<'_>, address: u64) -> Option<bool> {
    let first = text.instruction_at(address)?;
    let flow = if first.flow == Flow::Next {
        text.instruction_at(address.checked_add(first.length)?)?.flow
    } else {
        first.flow
    };
    Some(matches!(flow, Flow::Call(Some(_))))
}

impl Tables<'_> {
    /// For code in a file that has no rules for it. `resumes_at` is its next instruction.
    fn inferred_step(
        &self,
        elf: &Elf,
        text: &mut Text<'_>,
        resumes_at: u64,
        call: Option<Flow>,
    ) -> Step {
        let called = elf.is_stripped.then(|| self.called_functions()).flatten();
        let starts_function = |address| {
            elf.function_at(address)
                .is_some_and(|it| it.start == address && (it.is_sized || elf.is_stripped))
                || called.as_ref().is_some_and(|it| it.start_of(address) == Some(address))
        };
        // After a call that never returns, the next function may start.
        let rules = if call.is_some() && starts_function(resumes_at) {
            None
        } else {
            infer_rules(
                text.machine,
                resumes_at,
                |address| text.instruction_at(address),
                starts_function,
            )
        };
        // With a return address alone in its frame, the way went on into another function.
        let has_own_frame =
            |rules: &Rules| rules.frame != CfaRule::Register(text.machine.stack_pointer(), 8);
        let never_returns = !rules.as_ref().is_some_and(has_own_frame);
        if never_returns
            && call == Some(Flow::Call(None))
            && calls_on_at_once(text, resumes_at) == Some(true)
        {
            return Step::Entry;
        }
        rules.map_or(Step::FramePointer, |rules| Step::Inferred(Arc::new(rules)))
    }

    /// `offset` is where [`CodeAddress::for_lookup`] lies in the file. `None` if no ELF file has code there.
    pub fn step(&self, offset: FileOffset, code: CodeAddress, is_vdso: bool) -> Option<Step> {
        let elf = self.elf()?;
        Some(self.step_at(&elf, elf.link_address(offset)?, code, is_vdso))
    }

    fn step_at(&self, elf: &Elf, address: u64, code: CodeAddress, is_vdso: bool) -> Step {
        if let Some(function) = elf.go.as_ref().and_then(|go| go.function_at(address)) {
            return go_step(&function);
        }
        let (Some(tables), Some(machine)) = (self.unwind_tables(), elf.machine) else {
            return Step::Unknown;
        };
        let read_file = |range| self.read(range);
        let mut text = Text::new(machine, &read_file, &elf.segments);
        let rules = match tables.rules_at(address) {
            Some(rules) if rules.is_signal_frame && !is_vdso => {
                return Step::Rules(Arc::new(rules));
            }
            rules => rules.filter(|rules| !rules.is_signal_frame),
        };
        if rules.is_none() && is_signal_return(&text, address) {
            return Step::SignalReturn;
        }
        let (resumes_at, call) = match code {
            CodeAddress::Instruction(_) => (address, None),
            CodeAddress::Return(_) => match text.call_before(address.wrapping_add(1)) {
                Ok(None) => return Step::NoReturnAddress,
                Ok(call) => (address.wrapping_add(1), call),
                // Its rules are in memory, and have outlived the file.
                Err(_) if rules.is_some() && self.shortfall() == Some(Shortfall::Gone) => {
                    (address, None)
                }
                Err(_) => return Step::Unknown,
            },
        };
        match rules {
            // The rules of a fiber's first function say that it has no caller, too.
            Some(rules)
                if rules.registers.contains(&(rules.return_address, RegisterRule::Lost)) =>
            {
                let starts_thread =
                    text.machine.has_system_call(&text.around(address, THREAD_START_BYTES));
                if starts_thread || elf.is_entry(address) {
                    Step::Entry
                } else {
                    Step::End(Hint::Fiber)
                }
            }
            Some(rules) => Step::Rules(Arc::new(Rules {
                is_start_up: is_start_up(elf, &tables, address),
                ..rules
            })),
            None if elf.is_entry(address)
                && elf.function_name(address).is_none_or(|name| name.starts_with(b"_")) =>
            {
                Step::Entry
            }
            None if elf.function_name(address).is_some_and(|name| name.ends_with(b"@plt")) => {
                Step::Frameless
            }
            None => self.inferred_step(elf, &mut text, resumes_at, call),
        }
    }

    /// What the call before a return address calls, if it says. `offset` is that address's in the file.
    pub fn callee(&self, offset: FileOffset, return_address: Address) -> Option<Address> {
        let elf = self.elf()?;
        let linked = elf.link_address(offset)?;
        let read_file = |range| self.read(range);
        let text = Text::new(elf.machine?, &read_file, &elf.segments);
        let Flow::Call(target) = text.call_before(linked).ok()?? else { return None };
        Some(Address(return_address.0.wrapping_add(target?.wrapping_sub(linked))))
    }
}

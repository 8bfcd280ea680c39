//! Where the kernel does the work of interrupts, which on an idle CPU it does as the idle task.

use std::io::BufRead;
use std::ops::Range;

/// Softirqs, then the entries of interrupts on x86-64 and on arm64.
const FUNCTIONS: [&str; 9] = [
    "__do_softirq",
    "handle_softirqs",
    "do_softirq",
    "irq_exit_rcu",
    "__irq_exit_rcu",
    "asm_common_interrupt",
    "el1_irq",
    "el1_interrupt",
    "el1h_64_irq",
];
const X86_VECTORS: &str = "asm_sysvec_";

/// Those functions' addresses. Empty where kallsyms hides them. It lists the kernel's text in order.
pub fn interrupt_code(kallsyms: impl BufRead) -> Vec<Range<u64>> {
    let (mut ranges, mut unfinished) = (Vec::new(), None);
    for line in kallsyms.lines().map_while(Result::ok) {
        let Some((address, _, name)) = crate::kallsyms::parse_line(&line) else { continue };
        ranges.extend(unfinished.take_if(|start| *start < address).map(|start| start..address));
        // Compilers add endings such as `.part.0`.
        let stem = name.split('.').next().unwrap_or(name);
        if FUNCTIONS.contains(&stem) || stem.starts_with(X86_VECTORS) {
            unfinished = Some(address);
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_function_ends_where_the_next_begins() {
        let kallsyms = "10 T do_idle\n20 t do_softirq.part.0\n30 T __pfx_x\n40 T __do_softirq\n40 T __softirqentry_text_start\n\
                        58 T asm_sysvec_reschedule_ipi\n60 T do_softirq_post_smp_call_flush\n70 T _etext\n";
        assert_eq!(interrupt_code(kallsyms.as_bytes()), [0x20..0x30, 0x40..0x58, 0x58..0x60]);
        assert!(interrupt_code("0 T __do_softirq\n0 T _etext\n".as_bytes()).is_empty());
    }
}

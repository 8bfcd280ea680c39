//! Where the running kernel keeps what a program reads of a task.

use cgperf_bpf::Btf;

/// Without KASAN and with pages of 4 KiB.
const KERNEL_STACK_BYTES: i32 = 16 << 10;

/// Indexes of words in `pt_regs`, whose start is part of the kernel's ABI.
#[derive(Clone, Copy)]
pub(crate) struct Registers {
    pub words: i32,
    pub stack: i16,
    pub frame: i16,
    pub instruction: i16,
    pub mode: i16,
    /// The bits of the mode that tell a 64-bit task, and what they are then.
    pub mode_mask: i32,
    pub mode_of_64_bits: i32,
    /// The number of the system call, and its first arguments.
    pub call: usize,
    pub arguments: [usize; 3],
}

const X86_64: Registers = Registers {
    words: 21,
    stack: 19,
    frame: 4,
    instruction: 16,
    mode: 17,
    mode_mask: 0xffff,
    mode_of_64_bits: 0x33,
    call: 15,
    arguments: [14, 13, 12],
};
const ARM64: Registers = Registers {
    words: 34,
    stack: 31,
    frame: 29,
    instruction: 32,
    mode: 33,
    mode_mask: 0x1f,
    mode_of_64_bits: 0,
    call: 35,
    arguments: [0, 1, 2],
};

/// Byte offsets.
#[derive(Clone, Copy)]
pub struct KernelTypes {
    pub(crate) registers: Registers,
    /// From Linux 5.15. Before that, the user's registers are found at the end of the kernel's stack.
    pub(crate) has_register_helper: bool,
    pub(crate) registers_in_stack: i32,
    pub(crate) task_stack: i16,
    pub(crate) task_memory: i16,
    pub(crate) thread_pointer: i16,
    pub(crate) start_stack: i16,
    pub(crate) start_code: i16,
    pub(crate) end_code: i16,
}

impl KernelTypes {
    pub(crate) fn from_btf(bytes: &[u8], architecture: &str) -> Option<Self> {
        let (registers, thread_pointer) = match architecture {
            "x86_64" => (X86_64, "thread.fsbase"),
            "aarch64" => (ARM64, "thread.uw.tp_value"),
            _ => return None,
        };
        let btf = Btf::parse(bytes)?;
        let (task, memory) = (btf.find_struct("task_struct")?, btf.find_struct("mm_struct")?);
        Some(Self {
            registers,
            has_register_helper: true,
            registers_in_stack: KERNEL_STACK_BYTES
                - btf.find_struct("pt_regs")?.size.min(1024) as i32,
            task_stack: task.offset_of("stack")?,
            task_memory: task.offset_of("mm")?,
            thread_pointer: task.offset_of(thread_pointer)?,
            start_stack: memory.offset_of("start_stack")?,
            start_code: memory.offset_of("start_code")?,
            end_code: memory.offset_of("end_code")?,
        })
    }
}

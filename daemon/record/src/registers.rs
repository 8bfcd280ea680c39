//! Register names, in the order of each architecture's `perf_regs.h`.

const X86: &[&str] = &[
    "ax", "bx", "cx", "dx", "si", "di", "bp", "sp", "ip", "flags", "cs", "ss", "ds", "es", "fs",
    "gs", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
];
/// A 64-bit kernel refuses `ds`, `es`, `fs` and `gs`.
const X86_SEGMENTS: u64 = 0xf << 12;
const ARM64: &[&str] = &[
    "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14",
    "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27",
    "x28", "x29", "lr", "sp", "pc",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterSet {
    names: &'static [&'static str],
    /// The registers that can be sampled.
    pub mask: u64,
}

impl RegisterSet {
    /// `architecture` is what `uname -m` prints. Others than these have only numbers.
    pub fn of(architecture: &str) -> Self {
        let (names, refused) = match architecture {
            "x86_64" | "i686" | "i386" => (X86, X86_SEGMENTS),
            "aarch64" | "arm64" => (ARM64, 0),
            _ => return Self::default(),
        };
        Self { names, mask: ((1 << names.len()) - 1) & !refused }
    }

    pub fn name(self, number: u32) -> String {
        self.names.get(number as usize).map_or_else(|| format!("reg{number}"), |&name| name.into())
    }

    /// The names of the registers in `mask`, each with its bit.
    pub fn named(self, mask: u64) -> impl Iterator<Item = (String, u64)> {
        let numbers = (0..u64::BITS).filter(move |number| mask >> number & 1 == 1);
        numbers.map(move |number| (self.name(number), 1 << number))
    }
}

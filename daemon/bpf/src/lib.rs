//! Writes BPF programs, and reads the kernel's types for them. Callers load the programs.

mod assembler;
mod btf;

pub use assembler::{Arithmetic, Assembler, Condition, Helper, Label, Register, Width};
pub use btf::{Btf, Struct};

//! Writes BPF programs, and reads the kernel's types for them. Callers load the programs.

mod assembler;
mod btf;

pub use assembler::{
    Arithmetic, Assembler, Condition, Function, Helper, Label, Program, Register, Width,
};
pub use btf::{Btf, FUNCTION_TYPE, MAIN_TYPE, Struct, function_types};

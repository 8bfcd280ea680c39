//! The BPF instructions that our programs need, with labels and functions.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Register {
    /// A call's result.
    R0 = 0,
    /// The arguments of a call, which also destroys them.
    R1 = 1,
    R2 = 2,
    R3 = 3,
    R4 = 4,
    R5 = 5,
    /// These outlast a call.
    R6 = 6,
    R7 = 7,
    R8 = 8,
    R9 = 9,
    Frame = 10,
}

#[derive(Clone, Copy)]
pub enum Arithmetic {
    Add = 0x07,
    Subtract = 0x17,
    Multiply = 0x27,
    Or = 0x47,
    And = 0x57,
    ShiftLeft = 0x67,
    ShiftRight = 0x77,
    Xor = 0xa7,
    Move = 0xb7,
}

/// All unsigned.
#[derive(Clone, Copy)]
pub enum Condition {
    Always = 0x05,
    Equal = 0x15,
    Greater = 0x25,
    GreaterOrEqual = 0x35,
    AnyBit = 0x45,
    NotEqual = 0x55,
    Less = 0xa5,
    LessOrEqual = 0xb5,
}

#[derive(Clone, Copy)]
pub enum Width {
    Byte = 0x10,
    Half = 0x08,
    Word = 0x00,
    Double = 0x18,
}

#[derive(Clone, Copy)]
pub enum Helper {
    MapLookup = 1,
    Random = 7,
    CurrentCpu = 8,
    CurrentPidTid = 14,
    CurrentUidGid = 15,
    PerfEventOutput = 25,
    CurrentTask = 35,
    IsUnderCgroup = 37,
    ReadUser = 112,
    ReadKernel = 113,
    CurrentAncestorCgroup = 123,
    IteratorWrite = 127,
    TaskKernelStack = 141,
    CurrentTypedTask = 158,
    TaskRegisters = 175,
    ReadUserOfTask = 191,
}

#[derive(Clone, Copy)]
pub struct Label(usize);

/// It takes no arguments. The verifier checks it once, however often a loop calls it.
#[derive(Clone, Copy)]
pub struct Function(Label);

pub struct Program {
    pub instructions: Vec<[u8; 8]>,
    /// The first instruction of each [`Function`], in order.
    pub functions: Vec<u32>,
}

const FROM_REGISTER: u8 = 0x08;
const LOAD_64_BITS: u8 = 0x18;
const CALL: u8 = 0x85;
const ATOMIC_ADD: u8 = 0xdb;
const MAP_DESCRIPTOR: u8 = 1;
const OWN_FUNCTION: u8 = 1;
const KERNEL_FUNCTION: u8 = 2;

#[derive(Default)]
pub struct Assembler {
    instructions: Vec<[u8; 8]>,
    /// Of each label.
    places: Vec<usize>,
    /// The jumps and calls, whose distances are filled in at the end.
    references: Vec<(usize, Label)>,
    functions: Vec<u32>,
}

impl Assembler {
    fn emit(&mut self, code: u8, to: Register, from: u8, offset: i16, immediate: i32) {
        let ([o0, o1], [i0, i1, i2, i3]) = (offset.to_le_bytes(), immediate.to_le_bytes());
        self.instructions.push([code, to as u8 | from << 4, o0, o1, i0, i1, i2, i3]);
    }

    pub fn apply(&mut self, operation: Arithmetic, to: Register, immediate: i32) {
        self.emit(operation as u8, to, 0, 0, immediate);
    }

    pub fn combine(&mut self, operation: Arithmetic, to: Register, from: Register) {
        self.emit(operation as u8 | FROM_REGISTER, to, from as u8, 0, 0);
    }

    /// `to = base + offset`.
    pub fn sum(&mut self, to: Register, base: Register, offset: i32) {
        if to != base {
            self.combine(Arithmetic::Move, to, base);
        }
        if offset != 0 {
            self.apply(Arithmetic::Add, to, offset);
        }
    }

    pub fn constant(&mut self, to: Register, value: u64) {
        self.emit(LOAD_64_BITS, to, 0, 0, value as i32);
        self.emit(0, Register::R0, 0, 0, (value >> 32) as i32);
    }

    pub fn map(&mut self, to: Register, descriptor: i32) {
        self.emit(LOAD_64_BITS, to, MAP_DESCRIPTOR, 0, descriptor);
        self.emit(0, Register::R0, 0, 0, 0);
    }

    pub fn load(&mut self, width: Width, to: Register, base: Register, offset: i16) {
        self.emit(0x61 | width as u8, to, base as u8, offset, 0);
    }

    pub fn store(&mut self, width: Width, base: Register, offset: i16, from: Register) {
        self.emit(0x63 | width as u8, base, from as u8, offset, 0);
    }

    pub fn store_constant(&mut self, width: Width, base: Register, offset: i16, value: i32) {
        self.emit(0x62 | width as u8, base, 0, offset, value);
    }

    /// To 64 bits in memory.
    pub fn add_atomically(&mut self, base: Register, offset: i16, from: Register) {
        self.emit(ATOMIC_ADD, base, from as u8, offset, 0);
    }

    pub fn call(&mut self, helper: Helper) {
        self.emit(CALL, Register::R0, 0, 0, helper as i32);
    }

    pub fn call_kernel(&mut self, btf_id: u32) {
        self.emit(CALL, Register::R0, KERNEL_FUNCTION, 0, btf_id as i32);
    }

    pub fn call_function(&mut self, function: Function) {
        self.references.push((self.instructions.len(), function.0));
        self.emit(CALL, Register::R0, OWN_FUNCTION, 0, 0);
    }

    /// Ends the program, or returns from a function.
    pub fn exit_with(&mut self, verdict: i32) {
        self.apply(Arithmetic::Move, Register::R0, verdict);
        self.emit(0x95, Register::R0, 0, 0, 0);
    }

    pub fn label(&mut self) -> Label {
        self.places.push(0);
        Label(self.places.len() - 1)
    }

    pub fn place(&mut self, label: Label) {
        self.places[label.0] = self.instructions.len();
    }

    pub fn function(&mut self) -> Function {
        Function(self.label())
    }

    /// What follows, up to the next function, is its body.
    pub fn begin(&mut self, function: Function) {
        self.functions.push(self.instructions.len() as u32);
        self.place(function.0);
    }

    pub fn jump_if(&mut self, left: Register, condition: Condition, right: i32, to: Label) {
        self.references.push((self.instructions.len(), to));
        self.emit(condition as u8, left, 0, 0, right);
    }

    pub fn jump_between(
        &mut self,
        left: Register,
        condition: Condition,
        right: Register,
        to: Label,
    ) {
        self.references.push((self.instructions.len(), to));
        self.emit(condition as u8 | FROM_REGISTER, left, right as u8, 0, 0);
    }

    pub fn jump(&mut self, to: Label) {
        self.jump_if(Register::R0, Condition::Always, 0, to);
    }

    pub fn finish(mut self) -> Program {
        for (from, label) in self.references {
            let distance = self.places[label.0] as i32 - from as i32 - 1;
            let instruction = &mut self.instructions[from];
            if instruction[0] == CALL {
                instruction[4..].copy_from_slice(&distance.to_le_bytes());
            } else {
                instruction[2..4].copy_from_slice(&(distance as i16).to_le_bytes());
            }
        }
        Program { instructions: self.instructions, functions: self.functions }
    }
}

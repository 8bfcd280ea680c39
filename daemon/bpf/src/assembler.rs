//! The few BPF instructions that filters need, with forward jumps to labels.

#[derive(Clone, Copy)]
pub enum Register {
    R0 = 0,
    R1 = 1,
    R2 = 2,
    R6 = 6,
    Frame = 10,
}

#[derive(Clone, Copy)]
pub enum Arithmetic {
    Add = 0x07,
    Or = 0x47,
    And = 0x57,
    ShiftLeft = 0x67,
    ShiftRight = 0x77,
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
    Word = 0x00,
    Double = 0x18,
}

#[derive(Clone, Copy)]
pub enum Helper {
    MapLookup = 1,
    CurrentUidGid = 15,
    CurrentAncestorCgroup = 123,
}

#[derive(Clone, Copy)]
pub struct Label(usize);

const FROM_REGISTER: u8 = 0x08;
const LOAD_64_BITS: u8 = 0x18;
const CALL: u8 = 0x85;
const MAP_DESCRIPTOR: u8 = 1;
const KERNEL_FUNCTION: u8 = 2;

#[derive(Default)]
pub struct Assembler {
    instructions: Vec<[u8; 8]>,
    /// For each label, the jumps that wait for its place.
    waiting: Vec<Vec<usize>>,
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

    pub fn call(&mut self, helper: Helper) {
        self.emit(CALL, Register::R0, 0, 0, helper as i32);
    }

    pub fn call_kernel(&mut self, btf_id: u32) {
        self.emit(CALL, Register::R0, KERNEL_FUNCTION, 0, btf_id as i32);
    }

    pub fn exit_with(&mut self, verdict: i32) {
        self.apply(Arithmetic::Move, Register::R0, verdict);
        self.emit(0x95, Register::R0, 0, 0, 0);
    }

    pub fn label(&mut self) -> Label {
        self.waiting.push(Vec::new());
        Label(self.waiting.len() - 1)
    }

    pub fn jump_if(&mut self, left: Register, condition: Condition, right: i32, to: Label) {
        self.waiting[to.0].push(self.instructions.len());
        self.emit(condition as u8, left, 0, 0, right);
    }

    pub fn jump_between(
        &mut self,
        left: Register,
        condition: Condition,
        right: Register,
        to: Label,
    ) {
        self.waiting[to.0].push(self.instructions.len());
        self.emit(condition as u8 | FROM_REGISTER, left, right as u8, 0, 0);
    }

    pub fn jump(&mut self, to: Label) {
        self.jump_if(Register::R0, Condition::Always, 0, to);
    }

    pub fn place(&mut self, label: Label) {
        for jump in std::mem::take(&mut self.waiting[label.0]) {
            let distance = (self.instructions.len() - jump - 1) as i16;
            self.instructions[jump][2..4].copy_from_slice(&distance.to_le_bytes());
        }
    }

    pub fn finish(self) -> Vec<[u8; 8]> {
        self.instructions
    }
}

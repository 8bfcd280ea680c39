//! The few phrases that programs are written in. R6 points to the scratch memory throughout.

use cgperf_bpf::Arithmetic::{Add, And, Move, Multiply, ShiftRight, Xor};
use cgperf_bpf::Condition::{Equal, Less, LessOrEqual, NotEqual};
use cgperf_bpf::Register::{Frame, R0, R1, R2, R3, R4, R6, R7, R9};
use cgperf_bpf::{Assembler, Function, Helper, Label, Register, Width};
use cgperf_kernel::bpf::Map;
use cgperf_record::companion::MIXER;

use crate::Copying;
use crate::scratch::{BUFFER, BUFFER_MASK, PROBE, WORD};

/// Leaves the entry with the index in R0 in R0.
pub fn look_up(code: &mut Assembler, map: &Map, missing: Label) {
    code.store(Width::Word, Frame, -4, R0);
    code.sum(R2, Frame, -4);
    code.map(R1, map.descriptor());
    code.call(Helper::MapLookup);
    code.jump_if(R0, Equal, 0, missing);
}

pub fn look_up_by_cpu(code: &mut Assembler, map: &Map, missing: Label) {
    code.call(Helper::CurrentCpu);
    look_up(code, map, missing);
}

/// A 16-bit member of a process's probe, by its index.
#[derive(Clone, Copy)]
pub struct ProbeField(pub i16);

/// Where a function ends. It returns whether to be called again.
#[derive(Clone, Copy)]
pub struct Exits {
    pub again: Label,
    pub stop: Label,
}

pub struct Emitter<'a> {
    pub code: &'a mut Assembler,
    pub copying: Copying<'a>,
}

impl<'a> Emitter<'a> {
    pub fn new(code: &'a mut Assembler, copying: Copying<'a>) -> Self {
        Self { code, copying }
    }

    pub fn get(&mut self, to: Register, variable: i16) {
        self.code.load(Width::Double, to, R6, variable);
    }

    pub fn set(&mut self, variable: i16, from: Register) {
        self.code.store(Width::Double, R6, variable, from);
    }

    pub fn set_to(&mut self, variable: i16, value: i32) {
        self.code.store_constant(Width::Double, R6, variable, value);
    }

    /// Through R1.
    pub fn copy(&mut self, to: i16, from: i16) {
        self.get(R1, from);
        self.set(to, R1);
    }

    pub fn probe(&mut self, to: Register, field: ProbeField) {
        self.code.load(Width::Half, to, R6, PROBE + 8 + 2 * field.0);
    }

    pub fn at_most(&mut self, register: Register, most: usize) {
        let fits = self.code.label();
        self.code.jump_if(register, LessOrEqual, most as i32, fits);
        self.code.apply(Move, register, most as i32);
        self.code.place(fits);
    }

    /// From the address in R3. What cannot be read becomes zeros, and R0 then is not 0.
    pub fn read(&mut self, helper: Helper, to: i16, bytes: i32) {
        self.code.sum(R1, R6, to.into());
        self.code.apply(Move, R2, bytes);
        self.code.call(helper);
    }

    /// A word of the kernel's, or 0.
    pub fn kernel_word(&mut self, to: Register, object: Register, offset: i16) {
        self.code.sum(R3, object, offset.into());
        self.read(Helper::ReadKernel, WORD, 8);
        self.get(to, WORD);
    }

    /// The user's word at the address in R3, or 0.
    pub fn user_word(&mut self, to: Register) {
        self.read(Helper::ReadUser, WORD, 8);
        self.get(to, WORD);
    }

    /// Likewise a member of an object, which must not be in R3.
    pub fn user_member(&mut self, to: Register, object: Register, member: ProbeField) {
        self.probe(R3, member);
        self.code.combine(Add, R3, object);
        self.user_word(to);
    }

    /// Fills the buffer from the user's address in R3, up to `beyond` bytes after an offset.
    pub fn buffer_object(&mut self, last: ProbeField, beyond: i32, unreadable: Label) {
        self.probe(R2, last);
        self.code.apply(Add, R2, beyond);
        self.code.apply(And, R2, BUFFER_MASK);
        self.code.sum(R1, R6, BUFFER.into());
        self.code.call(Helper::ReadUser);
        self.code.jump_if(R0, NotEqual, 0, unreadable);
    }

    /// A member of the object in the buffer, or what is `beyond` bytes after it. Through R4.
    pub fn member(&mut self, width: Width, to: Register, member: ProbeField, beyond: i32) {
        self.probe(to, member);
        self.code.sum(to, to, beyond);
        self.code.apply(And, to, BUFFER_MASK);
        self.code.combine(Move, R4, R6);
        self.code.combine(Add, R4, to);
        self.code.load(width, to, R4, BUFFER);
    }

    /// One step of [`cgperf_record::companion::mix`], which destroys `word`.
    pub fn mix(&mut self, hash: Register, word: Register) {
        self.code.combine(Xor, hash, word);
        self.code.constant(word, MIXER);
        self.code.combine(Multiply, hash, word);
    }

    pub fn store_stamp(&mut self, variable: i16, hash: Register) {
        self.code.apply(ShiftRight, hash, 32);
        self.code.store(Width::Word, R6, variable, hash);
    }

    /// Writes as many bytes as R5 says to this CPU's event in `outputs`. Only for the main function.
    pub fn output(&mut self, outputs: &Map, from: i16) {
        const THIS_CPU: u64 = 0xffff_ffff;
        self.code.combine(Move, R1, R9);
        self.code.map(R2, outputs.descriptor());
        self.code.constant(R3, THIS_CPU);
        self.code.sum(R4, R6, from.into());
        self.code.call(Helper::PerfEventOutput);
    }

    /// Calls a function until it says to stop. It counts in R7.
    pub fn repeat(&mut self, function: Function, most: usize) {
        let (start, end) = (self.code.label(), self.code.label());
        self.code.apply(Move, R7, 0);
        self.code.place(start);
        self.code.call_function(function);
        self.code.jump_if(R0, Equal, 0, end);
        self.code.apply(Add, R7, 1);
        self.code.jump_if(R7, Less, most as i32, start);
        self.code.place(end);
        // The verifier then takes all ways out of the loop for one.
        self.code.apply(Move, R7, 0);
    }

    /// A body that runs to its end is called again.
    pub fn define(&mut self, function: Function, body: impl FnOnce(&mut Self, Exits)) {
        let exits = Exits { again: self.code.label(), stop: self.code.label() };
        self.code.begin(function);
        look_up_by_cpu(self.code, &self.copying.capturer.scratch, exits.stop);
        self.code.combine(Move, R6, R0);
        body(self, exits);
        self.code.place(exits.again);
        self.code.exit_with(1);
        self.code.place(exits.stop);
        self.code.exit_with(0);
    }
}

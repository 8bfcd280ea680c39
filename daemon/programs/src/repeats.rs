//! In a burst, a stack is nearly the one before it. Only what differs is written, so that a ring
//! holds thousands of samples and not hundreds.

use cgperf_bpf::Arithmetic::{Add, Move, Or, Subtract, Xor};
use cgperf_bpf::Condition::{Equal, Greater, NotEqual};
use cgperf_bpf::Register::{R0, R1, R2, R3, R4, R6, R7, R8, R9};
use cgperf_bpf::{Function, Width};
use cgperf_kernel::bpf::Map;
use cgperf_record::companion::at;

use crate::emitter::{Emitter, look_up_by_cpu};
use crate::scratch::*;

const BLOCK_BYTES: usize = 256;

/// Offsets in a CPU's entry: where its last stack ended, how much of that is kept, and the bytes,
/// which end with the entry.
const END: i16 = 0;
const KEPT: i16 = 8;
const BYTES: i16 = 16;
pub const ENTRY_BYTES: usize = BYTES as usize + PART_BYTES;

pub struct Repeats<'a> {
    pub previous: &'a Map,
    pub compare_block: Function,
}

impl Emitter<'_> {
    /// For when the daemon will not have the stack that is kept.
    pub fn forget_previous(&mut self, repeats: &Repeats<'_>) {
        let done = self.code.label();
        look_up_by_cpu(self.code, repeats.previous, done);
        self.code.store_constant(Width::Double, R0, KEPT, 0);
        self.code.place(done);
    }

    /// In the main function, once the first part has been copied. It destroys R7.
    pub fn leave_out_repeats(&mut self, repeats: &Repeats<'_>) {
        let [is_comparable, compared, done] = [(); 3].map(|()| self.code.label());
        self.set_to(COMPARED, 0);
        self.set_to(REPEATED, 0);
        look_up_by_cpu(self.code, repeats.previous, done);
        self.get(R1, STACK_END);
        self.code.load(Width::Double, R2, R0, END);
        self.code.store(Width::Double, R0, END, R1);
        self.code.jump_between(R1, Equal, R2, is_comparable);
        self.code.store_constant(Width::Double, R0, KEPT, 0);
        self.code.place(is_comparable);
        // A stack of several parts is written whole.
        self.get(R2, COPY_FROM);
        self.code.jump_between(R1, NotEqual, R2, compared);
        self.repeat(repeats.compare_block, PART_BYTES / BLOCK_BYTES);

        self.code.place(compared);
        look_up_by_cpu(self.code, repeats.previous, done);
        self.get(R1, COMPARED);
        self.code.store(Width::Double, R0, KEPT, R1);
        self.get(R1, REPEATED);
        self.code.store(Width::Half, R6, RECORD + at::REPEATED, R1);
        self.get(R2, COPY_TO);
        self.code.combine(Subtract, R2, R1);
        self.set(COPY_TO, R2);
        self.code.place(done);
    }

    /// Compares one more block from the stack's end, and keeps it for the next time.
    pub fn define_comparing(&mut self, repeats: &Repeats<'_>) {
        self.define(repeats.compare_block, |this, exits| {
            look_up_by_cpu(this.code, repeats.previous, exits.stop);
            this.get(R9, COMPARED);
            this.code.apply(Add, R9, BLOCK_BYTES as i32);
            this.get(R1, STACK_END);
            this.get(R2, STACK_START);
            this.code.combine(Subtract, R1, R2);
            this.code.jump_between(R9, Greater, R1, exits.stop);

            // R7 and R8 lead to the new block and to the old.
            this.get(R1, COPY_TO);
            this.code.combine(Subtract, R1, R9);
            this.at_most(R1, MAX_RECORD_BYTES - BLOCK_BYTES);
            this.code.sum(R7, R6, RECORD.into());
            this.code.combine(Add, R7, R1);
            this.code.apply(Move, R1, PART_BYTES as i32);
            this.code.combine(Subtract, R1, R9);
            this.at_most(R1, PART_BYTES - BLOCK_BYTES);
            this.code.sum(R8, R0, BYTES.into());
            this.code.combine(Add, R8, R1);
            this.code.apply(Move, R4, 0);
            for offset in (0..BLOCK_BYTES as i16).step_by(8) {
                this.code.load(Width::Double, R2, R7, offset);
                this.code.load(Width::Double, R3, R8, offset);
                this.code.store(Width::Double, R8, offset, R2);
                this.code.combine(Xor, R3, R2);
                this.code.combine(Or, R4, R3);
            }

            this.get(R1, COMPARED);
            this.set(COMPARED, R9);
            this.code.jump_if(R4, NotEqual, 0, exits.again);
            this.get(R2, REPEATED);
            this.code.jump_between(R1, NotEqual, R2, exits.again);
            this.code.load(Width::Double, R1, R0, KEPT);
            this.code.jump_between(R9, Greater, R1, exits.again);
            this.set(REPEATED, R9);
        });
    }
}

//! Follows frame pointers, and takes the function of each frame of JavaScript.
//! `cgperf_runtimes::v8` reads those, and leaves out what only looked like such a frame.

use cgperf_bpf::Arithmetic::{Add, And, Move, ShiftRight, Subtract};
use cgperf_bpf::Condition::{AnyBit, Equal, GreaterOrEqual, Less, LessOrEqual, NotEqual};
use cgperf_bpf::Register::{R0, R1, R2, R3, R6, R7, R8, R9};
use cgperf_bpf::{Helper, Label, Register, Width};
use cgperf_record::companion::CapturedFrame;
use cgperf_runtimes::v8::Probe;

use crate::emitter::{Emitter, Exits, ProbeField};
use crate::frames::FrameFunctions;
use crate::scratch::*;

const SHARED: ProbeField = ProbeField(1);
const STAMP: [ProbeField; 2] = [ProbeField(2), ProbeField(3)];
const SCRIPT: ProbeField = ProbeField(4);

/// The words around a frame pointer, as they are in the buffer.
const BYTES_BELOW: i32 = 40;
const BYTECODE_OFFSET: i16 = BUFFER;
const BYTECODE: i16 = BUFFER + 8;
const FUNCTION: i16 = BUFFER + 24;
const CONTEXT: i16 = BUFFER + 32;
const CALLERS_FRAME: i16 = BUFFER + 40;
const RETURN_ADDRESS: i16 = BUFFER + 48;

/// C libraries use the frame pointer for other things. The next frame is then looked for, word by word.
const SEARCHED_WORDS: i32 = 96;
/// With less stack left, a chain that ends has reached the C library's start of the thread.
const LEAST_STACK_TO_SEARCH: i32 = 8 << 10;
/// The daemon is told of each piece of compiled code of this size, as a power of two.
const CODE_PIECE_BITS: i32 = 10;

pub fn members(probe: &Probe) -> Vec<(ProbeField, u16)> {
    STAMP
        .into_iter()
        .zip(probe.stamp)
        .chain([(SHARED, probe.shared), (SCRIPT, probe.script)])
        .collect()
}

impl Emitter<'_> {
    /// In the main function.
    pub fn walk_v8(&mut self, functions: &FrameFunctions) {
        let registers = self.copying.capturer.types.registers;
        self.user_register(R1, registers.frame);
        self.set(CURSOR, R1);
        self.user_register(R1, registers.instruction);
        self.set(CALLER, R1);
        self.copy(SEARCH_AT, STACK_START);
        self.set_to(IS_SEARCHING, 1);
        self.set_to(SEARCH_LEFT, SEARCHED_WORDS);
        self.repeat(functions.v8_frame, 2 * self.copying.depth.frames);
    }

    /// Through R1.
    fn check_further_up(&mut self, frame: Register, below: Register, is_not: Label) {
        self.code.jump_between(frame, LessOrEqual, below, is_not);
        self.code.jump_if(frame, AnyBit, 7, is_not);
        self.get(R1, STACK_END);
        self.code.jump_between(frame, GreaterOrEqual, R1, is_not);
    }

    /// Whether R7 is a frame pointer: it leads to two more, and has no address of the stack above it.
    fn check_is_frame(&mut self, is_not: Label) {
        let is_code = self.code.label();
        self.check_further_up(R8, R7, is_not);
        self.code.jump_if(R9, Less, 1 << 16, is_not);
        self.code.jump_between(R9, Less, R7, is_code);
        self.get(R1, STACK_END);
        self.code.jump_between(R9, Less, R1, is_not);
        self.code.place(is_code);
        self.code.combine(Move, R3, R8);
        self.user_word(R2);
        self.check_further_up(R2, R8, is_not);
    }

    fn check_is_object(&mut self, variable: i16, is_not: Label) {
        self.get(R1, variable);
        self.code.apply(And, R1, 7);
        self.code.jump_if(R1, NotEqual, 1, is_not);
    }

    /// An interpreted frame has its bytecode, and a small integer for its offset there.
    fn take_position(&mut self) {
        let (is_compiled, taken) = (self.code.label(), self.code.label());
        self.check_is_object(BYTECODE, is_compiled);
        self.code.load(Width::Word, R1, R6, BYTECODE_OFFSET);
        self.code.jump_if(R1, NotEqual, 0, is_compiled);
        self.code.load(Width::Word, R1, R6, BYTECODE_OFFSET + 4);
        self.code.apply(Move, R2, 0);
        self.code.jump_if(R1, NotEqual, 0, taken);
        self.code.place(is_compiled);
        self.code.apply(Move, R1, 0);
        self.get(R2, CALLER);
        self.code.place(taken);
        self.code.store(Width::Word, R6, FRAME + CapturedFrame::EXTRA, R1);
        self.set(FRAME + CapturedFrame::POSITION, R2);
        self.code.apply(ShiftRight, R2, CODE_PIECE_BITS);
        self.set(NOVELTY, R2);
    }

    /// Makes the frame at R7, whose words are in the buffer.
    fn take_function(&mut self, is_other: Label) {
        // In a prologue, its function is not there yet.
        self.get(R1, STACK_START);
        self.code.apply(Add, R1, 16);
        self.code.jump_between(R7, Less, R1, is_other);
        // Other frames of V8's have a number in place of a context.
        self.check_is_object(CONTEXT, is_other);
        self.check_is_object(FUNCTION, is_other);
        self.set(FRAME + CapturedFrame::ANCHOR, R7);
        self.take_position();
        self.get(R2, FUNCTION);
        self.code.apply(Add, R2, -1);
        self.user_member(R3, R2, SHARED);
        self.set(FRAME + CapturedFrame::FUNCTION, R3);
        self.check_is_object(FRAME + CapturedFrame::FUNCTION, is_other);
        self.code.apply(Add, R3, -1);
        self.buffer_object(STAMP[1], 4, is_other);
        let has_script_id = self.code.label();
        self.probe(R3, SCRIPT);
        self.code.jump_if(R3, Equal, 0, has_script_id);
        self.member(Width::Double, R3, SCRIPT, 0);
        self.code.apply(Add, R3, Probe::SCRIPT_ID as i32 - 1);
        self.user_word(R3);
        self.code.place(has_script_id);
        self.code.apply(Move, R2, 0);
        for member in STAMP {
            self.member(Width::Word, R1, member, 0);
            self.mix(R2, R1);
        }
        self.mix(R2, R3);
        self.store_stamp(FRAME + CapturedFrame::STAMP, R2);
    }

    /// R7 has the frame pointer, R8 the caller's, and R9 the return address.
    fn next_v8_frame(&mut self, functions: &FrameFunctions, Exits { again, stop }: Exits) {
        let [is_frame, go_on, chain_ends, search] = [(); 4].map(|()| self.code.label());
        self.get(R7, CURSOR);
        self.get(R2, STACK_START);
        self.code.apply(Add, R2, -1);
        self.check_further_up(R7, R2, search);
        self.code.sum(R3, R7, -BYTES_BELOW);
        self.read(Helper::ReadUser, BUFFER, BYTES_BELOW + 16);
        self.get(R8, CALLERS_FRAME);
        self.get(R9, RETURN_ADDRESS);
        self.get(R1, IS_SEARCHING);
        self.code.jump_if(R1, Equal, 0, is_frame);
        self.check_is_frame(search);
        self.set_to(IS_SEARCHING, 0);

        self.code.place(is_frame);
        self.take_function(go_on);
        self.code.call_function(functions.add_frame);
        self.code.jump_if(R0, Equal, 0, stop);
        self.code.place(go_on);
        self.set(CALLER, R9);
        self.set(CURSOR, R8);
        self.check_further_up(R8, R7, chain_ends);
        self.code.jump(again);

        self.code.place(chain_ends);
        self.get(R1, STACK_END);
        self.code.combine(Subtract, R1, R7);
        self.code.jump_if(R1, Less, LEAST_STACK_TO_SEARCH, stop);
        self.code.apply(Add, R7, 16);
        self.set(SEARCH_AT, R7);
        self.set_to(IS_SEARCHING, 1);

        self.code.place(search);
        self.get(R1, SEARCH_LEFT);
        self.code.jump_if(R1, Equal, 0, stop);
        self.code.apply(Add, R1, -1);
        self.set(SEARCH_LEFT, R1);
        self.copy(CURSOR, SEARCH_AT);
        self.code.apply(Add, R1, 8);
        self.set(SEARCH_AT, R1);
    }

    pub fn define_v8(&mut self, functions: &FrameFunctions) {
        self.define(functions.v8_frame, |this, exits| this.next_v8_frame(functions, exits));
    }
}

//! What the walks of interpreters share.

use cgperf_bpf::Arithmetic::{Add, And, Move, Or, ShiftLeft, ShiftRight};
use cgperf_bpf::Condition::{Equal, GreaterOrEqual, Less, NotEqual};
use cgperf_bpf::Register::{R0, R1, R2, R5, R6, R7, R8};
use cgperf_bpf::{Assembler, Function, Label, Width};
use cgperf_record::companion::{CapturedFrame, FRAMES_ARE_CUT, HAS_INTERPRETER, NewFrames, at};

use crate::emitter::{Emitter, look_up};
use crate::interpreters::{self, KIND, PYTHON};
use crate::scratch::*;

/// Each has the tags of two functions. A function whose tag has been replaced is told of again.
pub const TOLD_WORDS: usize = 1 << 17;
const FRAME_SHIFT: i32 = CapturedFrame::BYTES.ilog2() as i32;

pub struct FrameFunctions {
    /// Adds the frame that has been made, and returns whether there is room for more.
    pub add_frame: Function,
    pub python_thread: Function,
    pub python_frame: Function,
    pub v8_frame: Function,
}

impl FrameFunctions {
    pub fn new(code: &mut Assembler) -> Self {
        let [add_frame, python_thread, python_frame, v8_frame] = [(); 4].map(|()| code.function());
        Self { add_frame, python_thread, python_frame, v8_frame }
    }
}

impl Emitter<'_> {
    /// Copies the probe of the process whose `mm_struct` is in R7. See [`interpreters::Lineage`].
    fn find_probe(&mut self, has_none: Label) {
        let (capturer, found) = (self.copying.capturer, self.code.label());
        let types = capturer.types;
        self.set_to(CURSOR, 0);
        for member in [types.start_stack, types.start_code, types.end_code] {
            self.kernel_word(R2, R7, member);
            self.get(R0, CURSOR);
            self.mix(R0, R2);
            self.set(CURSOR, R0);
        }
        self.code.combine(Move, R7, R0);
        self.code.apply(Or, R7, 1);
        self.code.apply(ShiftRight, R0, interpreters::BUCKET_SHIFT as i32);
        look_up(self.code, capturer.interpreters.map(), has_none);
        for slot in 0..interpreters::SLOTS {
            self.code.sum(R2, R0, 8 * interpreters::probe_word(slot) as i32);
            self.code.load(Width::Double, R1, R0, 8 * slot as i16);
            self.code.jump_between(R1, Equal, R7, found);
        }
        self.code.jump(has_none);
        self.code.place(found);
        for offset in (0..PROBE_WORDS as i16).map(|word| 8 * word) {
            self.code.load(Width::Double, R1, R2, offset);
            self.set(PROBE + offset, R1);
        }
    }

    /// In the main function.
    pub fn take_frames(&mut self, functions: &FrameFunctions) {
        let [is_v8, walked, done] = [(); 3].map(|()| self.code.label());
        self.find_probe(done);
        self.code.store_constant(Width::Byte, R6, RECORD + at::FLAGS, HAS_INTERPRETER.into());
        self.set_to(NEW_COUNT, 0);
        self.set_to(NOVELTY, 0);
        self.probe(R1, KIND);
        self.code.jump_if(R1, NotEqual, PYTHON.into(), is_v8);
        self.walk_python(functions, walked);
        self.code.jump(walked);
        self.code.place(is_v8);
        self.walk_v8(functions);

        self.code.place(walked);
        self.get(R5, NEW_COUNT);
        self.code.jump_if(R5, Equal, 0, done);
        self.at_most(R5, MAX_NEW_FRAMES);
        self.code.apply(ShiftLeft, R5, FRAME_SHIFT);
        self.code.apply(Add, R5, NewFrames::HEADER_BYTES as i32);
        self.output(&self.copying.capturer.new_frames, NEW_FRAMES);
        self.code.place(done);
    }

    /// To the place with the index in R8, of a list that starts at `list`.
    fn store_frame(&mut self, list: i16) {
        self.code.combine(Move, R1, R8);
        self.code.apply(ShiftLeft, R1, FRAME_SHIFT);
        self.code.combine(Move, R2, R6);
        self.code.combine(Add, R2, R1);
        for offset in (0..CapturedFrame::BYTES as i16).step_by(8) {
            self.get(R1, FRAME + offset);
            self.code.store(Width::Double, R2, list + offset, R1);
        }
        self.code.apply(Add, R8, 1);
    }

    /// Lists the frame for the daemon, unless that has been told of its function.
    fn note_if_new(&mut self, done: Label) {
        self.get(R7, FRAME + CapturedFrame::FUNCTION);
        self.code.jump_if(R7, Equal, 0, done);
        self.get(R8, NEW_COUNT);
        self.code.jump_if(R8, GreaterOrEqual, MAX_NEW_FRAMES as i32, done);
        for variable in [NEW_FRAMES + 4, FRAME + CapturedFrame::STAMP, NOVELTY] {
            self.code.load(Width::Word, R1, R6, variable);
            self.mix(R7, R1);
        }
        self.code.combine(Move, R0, R7);
        self.code.apply(ShiftRight, R0, 64 - TOLD_WORDS.ilog2() as i32);
        look_up(self.code, &self.copying.capturer.told, done);
        self.code.apply(ShiftRight, R7, 16);
        self.code.apply(And, R7, i32::MAX);
        for half in [0, 4] {
            self.code.load(Width::Word, R1, R0, half);
            self.code.jump_between(R1, Equal, R7, done);
        }
        self.code.load(Width::Word, R1, R0, 0);
        self.code.store(Width::Word, R0, 4, R1);
        self.code.store(Width::Word, R0, 0, R7);
        self.store_frame(NEW_FRAMES + NewFrames::HEADER_BYTES as i16);
        self.set(NEW_COUNT, R8);
    }

    pub fn define_frame_functions(&mut self, functions: &FrameFunctions) {
        self.define(functions.add_frame, |this, exits| {
            let has_room = this.code.label();
            this.code.load(Width::Half, R8, R6, RECORD + at::FRAME_COUNT);
            this.code.jump_if(R8, Less, this.copying.depth.frames as i32, has_room);
            let flags = HAS_INTERPRETER | FRAMES_ARE_CUT;
            this.code.store_constant(Width::Byte, R6, RECORD + at::FLAGS, flags.into());
            this.code.jump(exits.stop);
            this.code.place(has_room);
            this.store_frame(RECORD + at::FRAMES);
            this.code.store(Width::Half, R6, RECORD + at::FRAME_COUNT, R8);
            this.note_if_new(exits.again);
        });
        self.define_python(functions);
        self.define_v8(functions);
    }
}

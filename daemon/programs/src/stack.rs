//! The course of a capture, and the copy of the stack.

use cgperf_bpf::Arithmetic::{Add, And, Move, ShiftLeft, Subtract};
use cgperf_bpf::Condition::{Equal, Greater, Less, LessOrEqual, NotEqual};
use cgperf_bpf::Register::{R0, R1, R2, R3, R5, R6, R7, R8};
use cgperf_bpf::{Function, Helper, Label, Width};
use cgperf_kernel::bpf::Map;
use cgperf_record::companion::{CapturedFrame, at};

use crate::emitter::{Emitter, look_up_by_cpu};
use crate::frames::FrameFunctions;
use crate::repeats::Repeats;
use crate::scratch::*;
use crate::tallies::{self, DRAINED, UNWRITTEN, WRITTEN};

const MAX_PARTS: usize = 10;
pub const MAX_MAIN_STACK_BYTES: i32 = 1 << 30;
/// What `bpf_perf_event_output` returns for a full ring.
const NO_SPACE: i32 = -28;

/// How much is taken of one stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Depth {
    pub bytes: usize,
    pub frames: usize,
}

impl Depth {
    pub const FULL: Self = Self { bytes: MAX_PARTS * PART_BYTES, frames: MAX_FRAMES };

    /// Never less than one record's worth of stack.
    pub fn divided_by(self, divisor: usize) -> Self {
        Self {
            bytes: (self.bytes / divisor).max(PART_BYTES),
            frames: (self.frames / divisor).max(128),
        }
    }
}

impl Emitter<'_> {
    pub fn user_register(&mut self, to: cgperf_bpf::Register, index: i16) {
        self.get(to, RECORD + at::REGISTERS + 8 * index);
    }

    /// Leaves the task's `mm_struct` in R7.
    fn read_task(&mut self, has_no_stack: Label) {
        let types = self.copying.capturer.types;
        self.code.call(Helper::CurrentTask);
        self.code.combine(Move, R7, R0);
        self.kernel_word(R1, R7, types.thread_pointer);
        self.set(THREAD_POINTER, R1);
        if types.has_register_helper {
            self.code.call(Helper::CurrentTypedTask);
            self.code.combine(Move, R1, R0);
            self.code.call(Helper::TaskRegisters);
            self.code.combine(Move, R3, R0);
        } else {
            self.kernel_word(R3, R7, types.task_stack);
            self.code.apply(Add, R3, types.registers_in_stack);
        }
        self.read(Helper::ReadKernel, RECORD + at::REGISTERS, 8 * types.registers.words);
        self.kernel_word(R7, R7, types.task_memory);
        self.code.jump_if(R7, Equal, 0, has_no_stack);
        self.user_register(R1, types.registers.mode);
        self.code.apply(And, R1, types.registers.mode_mask);
        self.code.jump_if(R1, NotEqual, types.registers.mode_of_64_bits, has_no_stack);
        // The kernel's own workers in a process have no instruction.
        self.user_register(R1, types.registers.instruction);
        self.code.jump_if(R1, Equal, 0, has_no_stack);
    }

    /// C libraries put a thread's own data, which its thread pointer points to, above its stack.
    /// Goroutines, fibers and signal stacks match neither that nor the main stack, and get one part.
    fn measure_stack(&mut self) {
        let (types, measured) = (self.copying.capturer.types, self.code.label());
        self.kernel_word(R3, R7, types.start_stack);
        self.user_register(R1, types.registers.stack);
        self.set(STACK_START, R1);
        self.set(COPY_FROM, R1);
        self.get(R2, THREAD_POINTER);
        self.code.combine(Subtract, R2, R1);
        self.code.jump_if(R2, LessOrEqual, Depth::FULL.bytes as i32, measured);
        self.code.combine(Move, R2, R3);
        self.code.combine(Subtract, R2, R1);
        self.code.jump_if(R2, LessOrEqual, MAX_MAIN_STACK_BYTES, measured);
        self.code.apply(Move, R2, PART_BYTES as i32);
        self.code.place(measured);
        self.at_most(R2, self.copying.depth.bytes);
        self.code.combine(Add, R1, R2);
        self.set(STACK_END, R1);
    }

    /// The rest of the ring is kept for samples.
    fn check_credit(&mut self, has_none: Label) {
        self.code.load(Width::Double, R1, R8, tallies::offset(WRITTEN));
        self.code.load(Width::Double, R3, R8, tallies::offset(DRAINED));
        self.code.combine(Subtract, R1, R3);
        self.code.combine(Add, R1, R2);
        self.code.jump_if(R1, Greater, self.copying.credit as i32, has_none);
    }

    fn begin_record(&mut self, layout: usize) {
        self.code.call(Helper::CurrentPidTid);
        self.set(NEW_FRAMES, R0);
        self.code.store(Width::Word, R6, RECORD + at::TID, R0);
        self.code.store_constant(Width::Byte, R6, RECORD + at::IS_FIRST, 1);
        self.code.store_constant(Width::Byte, R6, RECORD + at::FLAGS, 0);
        self.code.store_constant(Width::Half, R6, RECORD + at::LAYOUT, layout as i32);
        self.code.store_constant(Width::Half, R6, RECORD + at::FRAME_COUNT, 0);
        self.code.store_constant(Width::Half, R6, RECORD + at::REPEATED, 0);
    }

    fn write_records(&mut self, copy_part: Function, repeats: Option<&Repeats<'_>>, done: Label) {
        let [write, written] = [(); 2].map(|()| self.code.label());
        self.code.load(Width::Half, R1, R6, RECORD + at::FRAME_COUNT);
        self.code.apply(ShiftLeft, R1, CapturedFrame::BYTES.ilog2() as i32);
        self.code.apply(Add, R1, at::FRAMES.into());
        self.set(COPY_TO, R1);
        self.code.call_function(copy_part);
        repeats.inspect(|repeats| self.leave_out_repeats(repeats));
        self.code.apply(Move, R7, 0);

        self.code.place(write);
        self.get(R5, COPY_TO);
        self.at_most(R5, MAX_RECORD_BYTES);
        self.code.store(Width::Word, R6, RECORD + at::SIZE, R5);
        self.code.load(Width::Double, R1, R8, tallies::offset(WRITTEN));
        self.code.combine(Add, R1, R5);
        self.set(RECORD + at::POSITION, R1);
        self.output(self.copying.outputs, RECORD);
        self.code.jump_if(R0, Equal, 0, written);
        self.code.combine(Move, R7, R0);
        repeats.inspect(|repeats| self.forget_previous(repeats));
        self.code.jump_if(R7, NotEqual, NO_SPACE, done);
        tallies::count(self.code, UNWRITTEN);
        self.code.jump(done);

        self.code.place(written);
        self.get(R1, RECORD + at::POSITION);
        self.code.store(Width::Double, R8, tallies::offset(WRITTEN), R1);
        self.code.store_constant(Width::Byte, R6, RECORD + at::IS_FIRST, 0);
        self.set_to(COPY_TO, at::REGISTERS.into());
        self.get(R1, COPY_FROM);
        self.get(R2, STACK_END);
        self.code.jump_between(R1, Equal, R2, done);
        self.code.call_function(copy_part);
        self.code.apply(Add, R7, 1);
        self.code.jump_if(R7, Less, MAX_PARTS as i32, write);
    }

    /// Copies as many bytes as R7 says, where `place` is the highest offset that they can go to.
    fn read_stack(&mut self, place: usize) {
        self.get(R2, COPY_TO);
        self.at_most(R2, place);
        self.code.sum(R1, R6, RECORD.into());
        self.code.combine(Add, R1, R2);
        self.code.combine(Move, R2, R7);
        self.get(R3, COPY_FROM);
        self.code.call(Helper::ReadUser);
    }

    /// Moves on by as many bytes as R7 says.
    fn advance(&mut self) {
        for (variable, operation) in [(COPY_FROM, Add), (COPY_TO, Add), (COPY_LEFT, Subtract)] {
            self.get(R1, variable);
            self.code.combine(operation, R1, R7);
            self.set(variable, R1);
        }
    }

    /// One absent page fails a whole read, so the part is then read page by page.
    fn define_copying(&mut self, copy_part: Function) {
        let copy_page = self.code.function();
        self.define(copy_part, |this, exits| {
            let by_pages = this.code.label();
            this.get(R7, STACK_END);
            this.get(R1, COPY_FROM);
            this.code.combine(Subtract, R7, R1);
            this.at_most(R7, PART_BYTES);
            this.set(COPY_LEFT, R7);
            this.read_stack(MAX_RECORD_BYTES - PART_BYTES);
            this.code.jump_if(R0, NotEqual, 0, by_pages);
            this.advance();
            this.code.jump(exits.stop);
            this.code.place(by_pages);
            this.repeat(copy_page, PART_BYTES / PAGE_BYTES + 1);
        });
        self.define(copy_page, |this, exits| {
            let fits = this.code.label();
            this.get(R1, COPY_FROM);
            this.code.apply(And, R1, PAGE_BYTES as i32 - 1);
            this.code.apply(Move, R2, PAGE_BYTES as i32);
            this.code.combine(Subtract, R2, R1);
            this.get(R7, COPY_LEFT);
            this.code.jump_if(R7, Equal, 0, exits.stop);
            this.code.jump_between(R7, LessOrEqual, R2, fits);
            this.code.combine(Move, R7, R2);
            this.code.place(fits);
            this.at_most(R7, PAGE_BYTES);
            this.read_stack(MAX_RECORD_BYTES);
            this.advance();
        });
    }

    /// The rest of the main function, which ends at `keep`, and all the others. `previous` is for
    /// an event that comes in bursts.
    pub fn emit(mut self, layout: usize, previous: Option<&Map>, keep: Label) {
        let repeats =
            previous.map(|previous| Repeats { previous, compare_block: self.code.function() });
        let (release, copy_part) = (self.code.label(), self.code.function());
        let frames = FrameFunctions::new(self.code);
        look_up_by_cpu(self.code, &self.copying.capturer.scratch, keep);
        self.code.combine(Move, R6, R0);
        self.code.apply(Move, R1, 1);
        self.code.add_atomically(R6, USERS, R1);
        self.get(R1, USERS);
        self.code.jump_if(R1, NotEqual, 1, release);

        self.read_task(release);
        self.measure_stack();
        self.check_credit(release);
        self.begin_record(layout);
        self.take_frames(&frames);
        self.write_records(copy_part, repeats.as_ref(), release);

        self.code.place(release);
        self.code.apply(Move, R1, -1);
        self.code.add_atomically(R6, USERS, R1);
        self.code.place(keep);
        self.code.exit_with(1);

        self.define_copying(copy_part);
        self.define_frame_functions(&frames);
        repeats.inspect(|repeats| self.define_comparing(repeats));
    }
}

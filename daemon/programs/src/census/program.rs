//! The program's instructions. R6 points to the shared memory, R7 to the task and R9 to the context.

use cgperf_bpf::Arithmetic::{Add, And, Move, Multiply, ShiftRight, Subtract, Xor};
use cgperf_bpf::Condition::{AnyBit, Equal, Greater, GreaterOrEqual, LessOrEqual, NotEqual};
use cgperf_bpf::Register::{Frame, R0, R1, R2, R3, R4, R5, R6, R7, R8, R9};
use cgperf_bpf::Width::{Byte, Double, Word};
use cgperf_bpf::{Assembler, Helper, Label, Program, Register};
use cgperf_kernel::bpf::Map;
use cgperf_record::companion::MIXER;

use super::marks::{BUCKET_SHIFT, SLOTS};
use super::records::{
    ALL_IS_VALID, KERNEL_FRAMES_ARE_VALID, MAX_BYTES, NOTHING_IS_VALID, REGISTERS_ARE_VALID,
    STACK_PAGES, at,
};
use super::types::Throttling;
use super::{
    BUSY_WITH, CHANCE, CONTROL_WORDS, COPIES_DISPLACED, CensusTypes, HEADER_BYTES, Mark,
    ThreadState,
};
use crate::Depth;
use crate::emitter::look_up;
use crate::scratch::PAGE_BYTES;
use crate::stack::MAX_MAIN_STACK_BYTES;

const RECORD: i16 = 8 * CONTROL_WORDS as i16;
/// Variables on the program's own stack.
const SWITCHES: i16 = -16;
const COPY_FROM: i16 = -24;
const COPY_END: i16 = -32;
const PIECE: i16 = -40;

/// In `task_struct.flags`.
const EXITING_OR_OF_KERNEL: i32 = 0x4 | 0x20_0000;
/// In `task_struct.__state`.
const WAKING: i32 = 0x200;
/// In a semaphore's count.
const HAS_WRITER_OR_WAITERS: i32 = 3;
/// Of a stack whose end is not known, as Go's and a fiber's are not.
const UNBOUNDED_STACK_BYTES: i32 = 16 << 10;

struct Writer<'a> {
    code: Assembler,
    types: &'a CensusTypes,
    marks: &'a Map,
}

impl Writer<'_> {
    fn put(&mut self, field: i16, from: Register) {
        self.code.store(Double, R6, RECORD + field, from);
    }

    /// Through R2.
    fn count_switches(&mut self, to: Register) {
        self.code.load(Double, to, R7, self.types.switches[0]);
        self.code.load(Double, R2, R7, self.types.switches[1]);
        self.code.combine(Add, to, R2);
    }

    fn write_ids(&mut self, is_v2: bool) {
        let types = self.types;
        for (field, member) in [(at::TID, types.tid), (at::PID, types.pid)] {
            self.code.load(Word, R1, R7, member);
            self.code.store(Word, R6, RECORD + field, R1);
        }
        self.code.combine(Move, R1, R7);
        for &member in if is_v2 { &types.to_v2_cgroup[..] } else { &types.to_v1_cgroup[..] } {
            self.code.load(Double, R1, R1, member);
        }
        self.put(at::CGROUP, R1);
        self.code.store_constant(Word, R6, RECORD + at::COPY_BYTES, 0);
    }

    /// The reader has taken a CPU from one thread, and keeps it from those that wake meanwhile.
    /// Without it, the first would be running, and the others were asleep when it came.
    fn correct_for_reader(&mut self, was_running: Label, was_blocked: Label) {
        let unaffected = self.code.label();
        self.code.call(Helper::CurrentTypedTask);
        self.code.load(Word, R1, R0, self.types.cpu);
        self.code.load(Word, R2, R7, self.types.cpu);
        self.code.jump_between(R1, NotEqual, R2, unaffected);
        self.code.load(Double, R1, R7, self.types.last_queued);
        self.code.load(Double, R2, R0, self.types.last_arrival);
        self.code.jump_between(R1, Equal, R2, was_running);
        self.code.jump_between(R1, Greater, R2, was_blocked);
        self.code.place(unaffected);
    }

    /// Leaves the [`ThreadState`] in R8.
    fn find_state(&mut self) {
        let [runnable, blocked, found] = [(); 3].map(|()| self.code.label());
        let types = self.types;
        self.code.apply(Move, R8, ThreadState::Running as i32);
        self.code.load(Byte, R1, R7, types.on_cpu);
        self.code.jump_if(R1, NotEqual, 0, found);
        self.code.load(Word, R1, R7, types.state);
        self.code.jump_if(R1, AnyBit, !WAKING, blocked);
        self.correct_for_reader(found, blocked);
        self.code.apply(Move, R8, ThreadState::Throttled as i32);
        match types.throttling {
            Throttling::OfTask(flag) => self.code.load(Byte, R1, R7, flag),
            Throttling::OfQueue(queue, count) => {
                self.code.load(Double, R1, R7, queue);
                self.code.load(Word, R1, R1, count);
            }
            Throttling::Absent => self.code.apply(Move, R1, 0),
        }
        self.code.jump_if(R1, Equal, 0, runnable);
        self.code.jump(found);
        self.code.place(runnable);
        self.code.apply(Move, R8, ThreadState::Runnable as i32);
        self.code.jump(found);

        self.code.place(blocked);
        let stalled = types.in_memstall.map(|bit| (bit, ThreadState::InMemoryStall));
        for ((byte, mask), state) in
            stalled.into_iter().chain([(types.in_iowait, ThreadState::InIoWait)])
        {
            self.code.apply(Move, R8, state as i32);
            self.code.load(Byte, R1, R7, byte);
            self.code.jump_if(R1, AnyBit, mask.into(), found);
        }
        self.code.apply(Move, R8, ThreadState::Blocked as i32);
        self.code.place(found);
    }

    /// Leaves a key in R8, as [`cgperf_record::companion::mix`] makes one of the words that it is given.
    fn make_key(&mut self, words: &[(cgperf_bpf::Width, Register, i16)]) {
        self.code.apply(Move, R8, 0);
        self.code.constant(R2, MIXER);
        for &(width, base, offset) in words {
            self.code.load(width, R1, base, offset);
            self.code.combine(Xor, R8, R1);
            self.code.combine(Multiply, R8, R2);
        }
        self.code.apply(And, R8, !1);
    }

    /// Goes on if the key in R8 has no mark.
    fn obey_mark(&mut self, skip: Label, copy: Label) {
        self.code.combine(Move, R0, R8);
        self.code.apply(ShiftRight, R0, BUCKET_SHIFT as i32);
        look_up(&mut self.code, self.marks, skip);
        for slot in 0..SLOTS as i16 {
            self.code.load(Double, R1, R0, 8 * slot);
            self.code.combine(Xor, R1, R8);
            self.code.jump_if(R1, Equal, Mark::Skip as i32, skip);
            self.code.jump_if(R1, Equal, Mark::Copy as i32, copy);
        }
    }

    /// Goes on if the thread is to be copied.
    fn choose(&mut self, skip: Label) {
        let [may_be_copied, chosen] = [(); 2].map(|()| self.code.label());
        let (cgroup, state) = ((Double, R6, RECORD + at::CGROUP), (Word, R6, RECORD + at::STATE));
        self.make_key(&[(Word, R6, RECORD + at::TID), (Double, Frame, SWITCHES), state, cgroup]);
        self.put(at::KEY, R8);
        self.code.load(Word, R1, R6, RECORD + at::STATE);
        self.code.jump_if(R1, NotEqual, ThreadState::Running as i32, may_be_copied);
        self.code.load(Double, R1, R6, 8 * COPIES_DISPLACED as i16);
        self.code.jump_if(R1, Equal, 0, skip);

        self.code.place(may_be_copied);
        self.obey_mark(skip, chosen);
        self.code.call(Helper::Random);
        self.code.load(Double, R1, R6, 8 * CHANCE as i16);
        self.code.jump_between(R0, GreaterOrEqual, R1, skip);
        self.make_key(&[(Word, R6, RECORD + at::PID), cgroup]);
        self.obey_mark(skip, skip);
        self.code.place(chosen);
    }

    /// Unless the thread has run since it was first looked at.
    fn declare_valid(&mut self, valid: i32, has_run: Label) {
        self.code.load(Byte, R1, R7, self.types.on_cpu);
        self.code.jump_if(R1, NotEqual, 0, has_run);
        self.count_switches(R1);
        self.code.load(Double, R2, Frame, SWITCHES);
        self.code.jump_between(R1, NotEqual, R2, has_run);
        self.code.store_constant(Double, R6, RECORD + at::VALID, valid);
    }

    fn copy_registers(&mut self) {
        let of_task = self.types.of_task;
        self.code.store_constant(Double, R6, RECORD + at::VALID, NOTHING_IS_VALID);
        for (field, member) in
            [(at::RUNS, self.types.runs), (at::THREAD_POINTER, of_task.thread_pointer)]
        {
            self.code.load(Double, R1, R7, member);
            self.put(field, R1);
        }
        self.code.combine(Move, R1, R7);
        self.code.call(Helper::TaskRegisters);
        self.code.combine(Move, R3, R0);
        self.code.sum(R1, R6, (RECORD + at::REGISTERS).into());
        let words = of_task.registers.words.max(of_task.registers.call as i32 + 1);
        self.code.apply(Move, R2, 8 * words);
        self.code.call(Helper::ReadKernel);
    }

    fn copy_kernel_frames(&mut self) {
        self.code.combine(Move, R1, R7);
        self.code.sum(R2, R6, (RECORD + at::KERNEL_FRAMES).into());
        self.code.apply(Move, R3, (at::STACK - at::KERNEL_FRAMES).into());
        self.code.apply(Move, R4, 0);
        self.code.call(Helper::TaskKernelStack);
        self.put(at::KERNEL_BYTES, R0);
    }

    /// As an event's program does. R4 has the task's `mm_struct`.
    fn measure_stack(&mut self) {
        let (of_task, measured) = (self.types.of_task, self.code.label());
        self.code.load(Double, R1, R6, RECORD + at::REGISTERS + 8 * of_task.registers.stack);
        self.code.store(Double, Frame, COPY_FROM, R1);
        for (base, member, most) in [
            (R7, of_task.thread_pointer, Depth::FULL.bytes as i32),
            (R4, of_task.start_stack, MAX_MAIN_STACK_BYTES),
        ] {
            self.code.load(Double, R3, base, member);
            self.put(at::STACK_END, R3);
            self.code.sum(R2, R3, 0);
            self.code.combine(Subtract, R2, R1);
            self.code.jump_if(R2, LessOrEqual, most, measured);
        }
        self.code.store_constant(Double, R6, RECORD + at::STACK_END, 0);
        self.code.sum(R3, R1, UNBOUNDED_STACK_BYTES);
        self.code.place(measured);
        self.code.store(Double, Frame, COPY_END, R3);
    }

    fn at_most(&mut self, register: Register, most: usize) {
        let fits = self.code.label();
        self.code.jump_if(register, LessOrEqual, most as i32, fits);
        self.code.apply(Move, register, most as i32);
        self.code.place(fits);
    }

    /// Up to the end of a page, since one that is absent fails a whole read. R8 has the record's size.
    fn copy_page(&mut self, done: Label) {
        let is_last = self.code.label();
        self.code.load(Double, R3, Frame, COPY_FROM);
        self.code.load(Double, R2, Frame, COPY_END);
        self.code.jump_between(R3, GreaterOrEqual, R2, done);
        self.code.sum(R1, R3, PAGE_BYTES as i32);
        self.code.apply(And, R1, -(PAGE_BYTES as i32));
        self.code.jump_between(R2, LessOrEqual, R1, is_last);
        self.code.combine(Move, R2, R1);
        self.code.place(is_last);
        self.code.store(Double, Frame, COPY_FROM, R2);
        self.code.combine(Subtract, R2, R3);
        self.at_most(R2, PAGE_BYTES);
        self.code.store(Double, Frame, PIECE, R2);

        self.code.sum(R1, R6, RECORD.into());
        self.code.combine(Add, R1, R8);
        self.code.combine(Move, R4, R7);
        self.code.apply(Move, R5, 0);
        self.code.call(Helper::ReadUserOfTask);
        self.code.jump_if(R0, NotEqual, 0, done);
        self.code.load(Double, R1, Frame, PIECE);
        self.at_most(R1, PAGE_BYTES);
        self.code.combine(Add, R8, R1);
    }

    /// Leaves the record's size in R8.
    fn copy_thread(&mut self) {
        let [copied, done] = [(); 2].map(|()| self.code.label());
        self.code.apply(Move, R8, at::STACK.into());
        self.copy_registers();
        self.declare_valid(REGISTERS_ARE_VALID, done);
        self.copy_kernel_frames();
        self.declare_valid(KERNEL_FRAMES_ARE_VALID, done);
        self.code.load(Double, R4, R7, self.types.of_task.task_memory);
        // The copy would have to wait for whoever changes its mappings.
        if let Some(lock) = self.types.map_lock {
            self.code.load(Double, R1, R4, lock);
            self.code.jump_if(R1, AnyBit, HAS_WRITER_OR_WAITERS, done);
        }
        self.measure_stack();
        self.code.load(Word, R1, R6, RECORD + at::PID);
        self.code.store(Double, R6, 8 * BUSY_WITH as i16, R1);
        (0..STACK_PAGES).for_each(|_| self.copy_page(copied));
        self.code.place(copied);
        self.code.store_constant(Double, R6, 8 * BUSY_WITH as i16, 0);
        self.declare_valid(ALL_IS_VALID, done);
        self.code.place(done);
        self.at_most(R8, MAX_BYTES);
        self.code.sum(R1, R8, -(HEADER_BYTES as i32));
        self.code.store(Word, R6, RECORD + at::COPY_BYTES, R1);
    }

    /// As many bytes as R8 says.
    fn write_record(&mut self) {
        self.code.load(Double, R1, R9, 0);
        self.code.load(Double, R1, R1, 0);
        self.code.sum(R2, R6, RECORD.into());
        self.code.combine(Move, R3, R8);
        self.code.call(Helper::IteratorWrite);
        self.code.exit_with(0);
    }
}

pub(super) fn assemble(types: &CensusTypes, is_v2: bool, shared: &Map, marks: &Map) -> Program {
    let mut writer = Writer { code: Assembler::default(), types, marks };
    let [header_only, left_out] = [(); 2].map(|()| writer.code.label());
    let code = &mut writer.code;
    code.combine(Move, R9, R1);
    code.load(Double, R7, R9, 8);
    code.jump_if(R7, Equal, 0, left_out);
    code.load(Word, R1, R7, types.flags);
    code.jump_if(R1, AnyBit, EXITING_OR_OF_KERNEL, left_out);
    code.apply(Move, R0, 0);
    look_up(code, shared, left_out);
    code.combine(Move, R6, R0);

    writer.count_switches(R1);
    writer.code.store(Double, Frame, SWITCHES, R1);
    writer.find_state();
    writer.code.store(Word, R6, RECORD + at::STATE, R8);
    writer.write_ids(is_v2);
    writer.choose(header_only);
    writer.copy_thread();
    writer.write_record();

    writer.code.place(header_only);
    writer.code.apply(Move, R8, HEADER_BYTES as i32);
    writer.write_record();
    writer.code.place(left_out);
    writer.code.exit_with(0);
    writer.code.finish()
}

//! Finds the thread's state, and takes its frames. `cgperf_runtimes::cpython` reads what they point to.

use cgperf_bpf::Arithmetic::{And, Move, Subtract};
use cgperf_bpf::Condition::{Equal, Greater, Less, NotEqual};
use cgperf_bpf::Register::{R0, R1, R2, R3, R6, R7, R8};
use cgperf_bpf::{Label, Width};
use cgperf_record::companion::CapturedFrame;
use cgperf_runtimes::cpython::Probe;

use crate::emitter::{Emitter, Exits, ProbeField, look_up};
use crate::frames::FrameFunctions;
use crate::scratch::*;

pub const THREAD_STATES: usize = 1 << 14;
const MAX_THREADS: usize = 1024;
/// `pthread_self` is the thread pointer on x86-64, and a little below it on arm64.
const THREAD_ID_BELOW_POINTER: i32 = 4096;

/// The members that every version has in the same place.
const STATE_PREVIOUS: i16 = 0;
const STATE_NEXT: i16 = 8;
const STATE_INTERPRETER: i16 = 16;
/// In 3.11.
const CFRAME_FRAME: i32 = 8;
const CFRAME_PREVIOUS: i32 = 16;

const INTERPRETER_NEXT: ProbeField = ProbeField(1);
const FIRST_THREAD: ProbeField = ProbeField(2);
const THREAD_ID: ProbeField = ProbeField(3);
const THREAD_FRAME: ProbeField = ProbeField(4);
const CFRAME_STYLE: ProbeField = ProbeField(5);
const FRAME_BYTES: ProbeField = ProbeField(6);
const FRAME_PREVIOUS: ProbeField = ProbeField(7);
const FRAME_CODE: ProbeField = ProbeField(8);
const FRAME_POSITION: ProbeField = ProbeField(9);
const FRAME_COPY: ProbeField = ProbeField(10);
const FRAME_MARK: ProbeField = ProbeField(11);
const ENTRY_MARK: ProbeField = ProbeField(12);
const CODE_FIRST_LINE: ProbeField = ProbeField(13);
const CODE_FILE: ProbeField = ProbeField(14);
const CODE_LINES: ProbeField = ProbeField(15);
const STRING_HASH: ProbeField = ProbeField(16);

pub fn members(probe: &Probe) -> Vec<(ProbeField, u16)> {
    vec![
        (INTERPRETER_NEXT, probe.next_interpreter),
        (FIRST_THREAD, probe.first_thread),
        (THREAD_ID, probe.thread_id),
        (THREAD_FRAME, probe.thread_frame),
        (CFRAME_STYLE, probe.cframe_style),
        (FRAME_BYTES, probe.frame_bytes),
        (FRAME_PREVIOUS, probe.frame_previous),
        (FRAME_CODE, probe.frame_code),
        (FRAME_POSITION, probe.frame_position),
        (FRAME_COPY, probe.frame_copy),
        (FRAME_MARK, probe.frame_mark),
        (ENTRY_MARK, probe.entry_mark),
        (CODE_FIRST_LINE, probe.code_first_line),
        (CODE_FILE, probe.code_file),
        (CODE_LINES, probe.code_lines),
        (STRING_HASH, probe.string_hash),
    ]
}

impl Emitter<'_> {
    /// Leaves the thread's place among the remembered states in R0.
    fn look_up_thread_state(&mut self, missing: Label) {
        self.code.load(Width::Word, R0, R6, NEW_FRAMES);
        self.code.apply(And, R0, THREAD_STATES as i32 - 1);
        look_up(self.code, &self.copying.capturer.thread_states, missing);
    }

    /// In the main function. The state that the thread last had is tried before all the others.
    pub fn walk_python(&mut self, functions: &FrameFunctions, done: Label) {
        let found = self.code.label();
        self.set_to(THREAD_STATE, 0);
        self.set_to(NEXT_INTERPRETER, 0);
        self.look_up_thread_state(done);
        self.code.load(Width::Double, R1, R0, 0);
        self.set(CURSOR, R1);
        self.code.call_function(functions.python_thread);
        self.get(R1, THREAD_STATE);
        self.code.jump_if(R1, NotEqual, 0, found);

        self.set_to(CURSOR, 0);
        self.get(R3, PROBE);
        self.user_word(R1);
        self.set(NEXT_INTERPRETER, R1);
        self.repeat(functions.python_thread, MAX_THREADS);
        self.look_up_thread_state(done);
        self.get(R1, THREAD_STATE);
        self.code.jump_if(R1, Equal, 0, done);
        self.code.store(Width::Double, R0, 0, R1);

        self.code.place(found);
        self.repeat(functions.python_frame, self.copying.depth.frames + 1);
    }

    fn check_thread_id(&mut self, is_another: Label) {
        let (has_pointer, matches) = (self.code.label(), self.code.label());
        self.get(R2, THREAD_POINTER);
        self.code.jump_if(R2, NotEqual, 0, has_pointer);
        // On arm64 the kernel learns a new main thread's pointer when it first switches it out.
        // That thread's state is the last.
        self.get(R1, CURSOR);
        self.code.jump_if(R1, NotEqual, 0, is_another);
        self.code.jump(matches);
        self.code.place(has_pointer);
        self.member(Width::Double, R1, THREAD_ID, 0);
        self.code.combine(Subtract, R2, R1);
        self.code.jump_if(R2, Greater, THREAD_ID_BELOW_POINTER, is_another);
        self.code.place(matches);
    }

    /// A state that has been freed keeps its bytes, but its list no longer leads to it. It is in R7.
    fn check_listed(&mut self, is_freed: Label) {
        let (is_first, compare) = (self.code.label(), self.code.label());
        self.get(R3, BUFFER + STATE_PREVIOUS);
        self.code.jump_if(R3, Equal, 0, is_first);
        self.code.sum(R3, R3, STATE_NEXT.into());
        self.user_word(R1);
        self.code.jump(compare);
        self.code.place(is_first);
        self.get(R8, BUFFER + STATE_INTERPRETER);
        self.user_member(R1, R8, FIRST_THREAD);
        self.code.place(compare);
        self.code.jump_between(R1, NotEqual, R7, is_freed);
    }

    /// Looks at one thread state. If that is the thread's, it stops with the cursor at its frame.
    fn next_thread(&mut self, Exits { again, stop }: Exits) {
        let [has_state, has_frame, has_cframe] = [(); 3].map(|()| self.code.label());
        self.get(R7, CURSOR);
        self.code.jump_if(R7, NotEqual, 0, has_state);
        self.get(R8, NEXT_INTERPRETER);
        self.code.jump_if(R8, Equal, 0, stop);
        self.user_member(R1, R8, FIRST_THREAD);
        self.set(CURSOR, R1);
        self.user_member(R1, R8, INTERPRETER_NEXT);
        self.set(NEXT_INTERPRETER, R1);
        self.code.jump(again);

        self.code.place(has_state);
        self.code.combine(Move, R3, R7);
        self.buffer_object(THREAD_ID, 8, stop);
        self.copy(CURSOR, BUFFER + STATE_NEXT);
        self.check_thread_id(again);
        self.check_listed(again);
        self.member(Width::Double, R3, THREAD_FRAME, 0);
        self.set(CALLER, R3);
        self.probe(R1, CFRAME_STYLE);
        self.code.jump_if(R1, Equal, 0, has_frame);
        self.code.jump_if(R1, Equal, 1, has_cframe);
        self.code.sum(R3, R3, CFRAME_FRAME);
        self.code.place(has_cframe);
        self.user_word(R3);
        self.code.place(has_frame);
        // A thread can have a state in each interpreter, and runs only one.
        self.code.jump_if(R3, Equal, 0, again);
        self.set(CURSOR, R3);
        self.set(THREAD_STATE, R7);
        self.code.jump(stop);
    }

    /// As `Probe::stamp_of` works it out. The code object is in the buffer.
    fn stamp_code(&mut self) {
        self.code.apply(Move, R7, 0);
        for (width, member) in [
            (Width::Word, CODE_FIRST_LINE),
            (Width::Double, CODE_FILE),
            (Width::Double, CODE_LINES),
        ] {
            self.member(width, R1, member, 0);
            self.mix(R7, R1);
        }
        self.member(Width::Double, R8, CODE_FILE, 8);
        self.user_member(R1, R8, STRING_HASH);
        self.mix(R7, R1);
        self.store_stamp(FRAME + CapturedFrame::STAMP, R7);
    }

    fn next_frame(&mut self, functions: &FrameFunctions, Exits { stop, .. }: Exits) {
        let [has_code, has_cframe, add] = [(); 3].map(|()| self.code.label());
        self.get(R7, CURSOR);
        self.code.jump_if(R7, Equal, 0, stop);
        // If the frame cannot be read, this is one that the daemon cannot verify, and the last.
        self.set_to(CURSOR, 0);
        self.set(FRAME + CapturedFrame::FUNCTION, R7);
        self.set_to(FRAME + CapturedFrame::ANCHOR, 0);
        self.set_to(FRAME + CapturedFrame::STAMP, 0);
        self.code.combine(Move, R3, R7);
        self.buffer_object(FRAME_BYTES, 0, add);
        self.member(Width::Double, R1, FRAME_PREVIOUS, 0);
        self.set(CURSOR, R1);
        self.member(Width::Double, R1, FRAME_POSITION, 0);
        self.set(FRAME + CapturedFrame::POSITION, R1);
        self.member(Width::Word, R1, FRAME_COPY, 0);
        self.code.store(Width::Word, R6, FRAME + CapturedFrame::EXTRA, R1);
        self.member(Width::Double, R8, FRAME_CODE, 0);
        // From 3.14 its low bits are tags.
        self.code.apply(And, R8, !7);
        self.set(FRAME + CapturedFrame::FUNCTION, R8);

        self.member(Width::Byte, R1, FRAME_MARK, 0);
        self.probe(R2, ENTRY_MARK);
        self.code.jump_between(R1, Less, R2, has_code);
        self.probe(R1, CFRAME_STYLE);
        self.code.jump_if(R1, Equal, 2, has_cframe);
        // From 3.12, a call from C has a frame of its own on the native stack.
        self.set(FRAME + CapturedFrame::ANCHOR, R7);
        self.set_to(FRAME + CapturedFrame::FUNCTION, 0);
        self.code.jump(add);
        self.code.place(has_cframe);
        self.get(R3, CALLER);
        self.set(FRAME + CapturedFrame::ANCHOR, R3);
        self.code.sum(R3, R3, CFRAME_PREVIOUS);
        self.user_word(R1);
        self.set(CALLER, R1);

        self.code.place(has_code);
        self.code.combine(Move, R3, R8);
        self.buffer_object(CODE_LINES, 8, add);
        self.stamp_code();
        self.code.place(add);
        self.code.call_function(functions.add_frame);
        self.code.jump_if(R0, Equal, 0, stop);
    }

    pub fn define_python(&mut self, functions: &FrameFunctions) {
        self.define(functions.python_thread, |this, exits| this.next_thread(exits));
        self.define(functions.python_frame, |this, exits| this.next_frame(functions, exits));
    }
}

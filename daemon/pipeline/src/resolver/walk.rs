//! The stack of one sample of a process that has a runtime. Native unwinding and its walker take turns.

use cgperf_record::companion::{FRAMES_ARE_CUT, HAS_INTERPRETER};
use cgperf_record::{Address, CallChain, CodeAddress, Hint};
use cgperf_runtimes::{
    Answer, AppFrame, Entry, Language, NativeCode, NativeFrame, Next, Question, cpython,
};
use cgperf_symbols::Step;
use cgperf_unwind::{Position, Steps, UserStack, unwind_stack};

use super::Resolver;
use super::code::Code;
use super::stacks::{Copied, Unwound};
use super::views::{CodeView, LearningView, ReadOnlyView};

const USUAL_FRAMES: usize = 32;

/// Notes each native frame. It names no compiled code, which the walker will.
struct NotedSteps<'a, V> {
    view: &'a mut V,
    language: Language,
    natives: Vec<NativeFrame>,
    /// Of the last step that was asked for.
    code: NativeCode,
}

fn kind_of(code: &Code, step: &Step) -> NativeCode {
    let name = &code.outermost().name;
    if cpython::is_interpreter_loop(name) {
        NativeCode::InterpreterLoop
    } else if name.starts_with("Builtins_") || !matches!(step, Step::Rules(_) | Step::Entry) {
        NativeCode::Assembly
    } else {
        NativeCode::Other
    }
}

impl<V: CodeView> NotedSteps<'_, V> {
    fn step_of_code(&mut self, address: CodeAddress) -> Option<Step> {
        let place = address.for_lookup();
        if let Some(code) = self.view.image().code.get(&place) {
            if let Some(step) = code.step(address).get() {
                self.code = kind_of(code, step);
                return Some(step.clone());
            }
        } else if self.view.is_jit(place) {
            self.code = NativeCode::Jit;
            return Some(Step::FramePointer);
        }
        let step = self.view.step(address)?;
        let code = self.view.image().code.get(&place);
        self.code = code.map_or(NativeCode::Other, |code| kind_of(code, &step));
        Some(step)
    }
}

impl<V: CodeView> Steps for NotedSteps<'_, V> {
    fn step(&mut self, address: CodeAddress) -> Option<Step> {
        let is_from_v8 = self.language == Language::JavaScript
            && self.natives.last().is_some_and(|callee| callee.code != NativeCode::Other);
        let step = self.step_of_code(address)?;
        // V8's own code makes a frame before it calls. It moves return addresses about, and in
        // deoptimising makes up some that follow no call.
        let is_misleading = matches!(step, Step::Inferred(_) | Step::NoReturnAddress);
        if is_from_v8
            && is_misleading
            && matches!(address, CodeAddress::Return(_))
            && self.code == NativeCode::Assembly
        {
            return Some(Step::FramePointer);
        }
        Some(step)
    }

    fn callee(&mut self, return_address: Address) -> Option<Address> {
        self.view.callee(return_address)
    }

    fn visit(&mut self, position: impl FnOnce() -> Position) -> bool {
        self.natives.push(NativeFrame { position: position(), code: self.code });
        !(self.language == Language::Java && self.code == NativeCode::Jit)
    }
}

enum Stage {
    Unwinding,
    Asking(Question),
    /// The walker is at work on so many native frames.
    Asked(usize),
    Answered(usize, Answer),
    /// The walker does not know the last native frame, so native unwinding goes on to the end.
    Declined,
    /// The application's frames could not be had.
    WithoutWalker,
    Ended,
}

/// What native unwinding has found in one turn.
struct Natives {
    words: Vec<u64>,
    frames: Vec<NativeFrame>,
    ending: Option<Hint>,
}

/// Until it ends, each word of the user's part is a return address.
pub(super) struct Walk<'a> {
    pub copied: &'a Copied<'a>,
    stage: Stage,
    language: Language,
    /// How much of the stack copy a question needs.
    stack_bytes: usize,
    unwound: Unwound,
    user_start: usize,
    /// The user's part of the kernel's chain, until it has been used.
    kernels: Vec<u64>,
    stack: UserStack<'a>,
    /// The native frames that the walker is being asked about, and the last one's position.
    natives: Vec<u64>,
    last: Position,
}

impl<'a> Walk<'a> {
    pub fn new(copied: &'a Copied<'a>, resolver: &Resolver) -> Option<Self> {
        let (cpu, mut kernels) = (resolver.architecture?, Vec::new());
        let walker = resolver.image(copied.image).runtime.walker()?;
        let chain = copied.sample.call_chain.unwrap_or_default();
        let unwound = Unwound::of(chain, Some(cpu), |_, chain, _| {
            kernels.extend(chain);
            None
        });
        let stack = match (&copied.companion, kernels.first()) {
            (Some(companion), _) => UserStack::of_companion(cpu, companion)?,
            // A precise event's instruction can be of an earlier moment than its stack.
            (None, Some(&first)) => {
                UserStack::of_sample(cpu, &copied.sample)?.with_instruction(first)
            }
            (None, None) => UserStack::of_sample(cpu, &copied.sample)?,
        };
        Some(Self {
            copied,
            stage: Stage::Unwinding,
            language: walker.language(),
            stack_bytes: walker.stack_bytes(),
            user_start: unwound.words.len(),
            unwound,
            kernels,
            stack,
            natives: Vec::new(),
            last: Position::default(),
        })
    }

    fn unwind_natively(&self, steps: &mut impl Steps) -> (Vec<u64>, Option<Hint>) {
        let mut words = Vec::with_capacity(USUAL_FRAMES);
        let ending = unwind_stack(self.stack.clone(), &self.kernels, steps, &mut words);
        if let Some(first) = words.first_mut() {
            *first = first.wrapping_add(self.stack.is_interrupted.into());
        }
        (words, ending)
    }

    /// Unwinds as far as it can alone.
    fn find_natives(&self, view: &mut impl CodeView) -> Natives {
        let natives = Vec::with_capacity(USUAL_FRAMES);
        let mut steps =
            NotedSteps { view, language: self.language, natives, code: NativeCode::Other };
        let (words, ending) = self.unwind_natively(&mut steps);
        Natives { words, frames: steps.natives, ending }
    }

    fn end_with_natives(&mut self) -> Stage {
        self.unwound.words.append(&mut self.natives);
        Stage::Ended
    }

    fn take_natives(&mut self, Natives { words, frames, ending }: Natives) -> Stage {
        (self.natives, self.unwound.ending, self.kernels) = (words, ending, Vec::new());
        let Copied { time, companion, .. } = self.copied;
        let has = |code| frames.iter().any(|native| native.code == code);
        let flags = companion.map_or(0, |it| it.flags);
        let captured = companion.map_or_else(Vec::new, |it| it.frames().collect());
        let runs_application = has(NativeCode::Jit) || has(NativeCode::InterpreterLoop);
        if captured.is_empty() && !runs_application {
            return self.end_with_natives();
        }
        // It has only just started, and the program did not know of it yet, or did not find the thread.
        let is_missed = match self.language {
            Language::Java => false,
            Language::Python => captured.is_empty(),
            _ => flags & HAS_INTERPRETER == 0,
        };
        if is_missed {
            return Stage::WithoutWalker;
        }
        if flags & FRAMES_ARE_CUT != 0 {
            self.unwound.ending = Some(Hint::DeepStack);
        }
        self.last = frames.last().map(|native| native.position).unwrap_or_default();
        Stage::Asking(Question {
            time: *time,
            natives: frames,
            is_whole: ending.is_none(),
            captured,
            stack_start: self.stack.copy.start,
            stack: self.stack.copy.to_vec(self.stack_bytes),
        })
    }

    /// The resolver must know the answer's frames.
    fn take_answer(&mut self, asked: usize, answer: Answer) -> Stage {
        // These come from the kernel's chain, beyond the copy.
        let mut further = self.natives.split_off(asked.min(self.natives.len()));
        for entry in answer.entries {
            let words = &mut self.unwound.words;
            match entry {
                Entry::Native(index) => words.extend(self.natives.get(index)),
                Entry::App(frame) => words.push(return_address_for(&frame)),
                Entry::Gap => words.extend(further.drain(..).chain([CallChain::MISSING])),
            }
        }
        self.natives = further;
        match answer.next {
            Next::Resume(position) => {
                self.stack = self.stack.from(&position);
                return Stage::Unwinding;
            }
            Next::AsNative => {}
            Next::Cut(hint) => self.unwound.ending = Some(hint),
            Next::Declined => {
                self.stack = self.stack.from(&self.last);
                return Stage::Declined;
            }
        }
        self.end_with_natives()
    }

    /// Goes on as far as it can without a walker, and without adding to what the resolver knows.
    pub fn advance_if_known(&mut self, resolver: &Resolver) {
        let Copied { image, time, .. } = *self.copied;
        let is_known = |frame: &AppFrame| resolver.image(image).code.contains_key(&frame.address);
        self.stage = match std::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Answered(asked, answer) if app_frames(&answer).all(is_known) => {
                self.take_answer(asked, answer)
            }
            other => other,
        };
        if matches!(self.stage, Stage::Unwinding) {
            let mut code = ReadOnlyView::new(resolver, image, time);
            let natives = self.find_natives(&mut code);
            if let Some(natives) = code.unless_missed(natives) {
                self.stage = self.take_natives(natives);
            }
        }
    }

    /// Goes on until it has a question, or has ended.
    pub fn advance(&mut self, resolver: &mut Resolver) {
        let Copied { image, time, .. } = *self.copied;
        while !matches!(self.stage, Stage::Asking(_) | Stage::Ended) {
            self.stage = match std::mem::replace(&mut self.stage, Stage::Ended) {
                Stage::Unwinding => {
                    let natives = self.find_natives(&mut LearningView { resolver, image, time });
                    self.take_natives(natives)
                }
                Stage::Answered(asked, answer) => {
                    app_frames(&answer).for_each(|frame| resolver.learn_frame(image, frame));
                    self.take_answer(asked, answer)
                }
                Stage::Declined => {
                    (self.natives, self.unwound.ending) =
                        self.unwind_natively(&mut LearningView { resolver, image, time });
                    self.end_with_natives()
                }
                // No answer has come, since its process has stalled.
                Stage::Asked(_) => {
                    self.unwound.ending = Some(Hint::LateRules);
                    Stage::WithoutWalker
                }
                Stage::WithoutWalker => {
                    let mark = AppFrame::unverified(self.language);
                    resolver.learn_frame(image, &mark);
                    self.unwound.words.push(return_address_for(&mark));
                    self.end_with_natives()
                }
                done @ (Stage::Asking(_) | Stage::Ended) => done,
            };
        }
    }

    pub fn take_question(&mut self) -> Option<Question> {
        let Stage::Asking(question) = &mut self.stage else { return None };
        let question = std::mem::take(question);
        self.stage = Stage::Asked(question.natives.len());
        Some(question)
    }

    pub fn hear(&mut self, answer: Answer) {
        if let Stage::Asked(asked) = self.stage {
            self.stage = Stage::Answered(asked, answer);
        }
    }

    /// Of its stack copy.
    pub fn question_bytes(&self) -> usize {
        self.stack.copy.bytes().min(self.stack_bytes)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended)
    }

    pub fn finish(mut self) -> Unwound {
        if !self.has_ended() {
            self.unwound.ending = Some(Hint::JavaFrame);
        }
        // Readers take the first for an instruction.
        match self.unwound.words.get_mut(self.user_start) {
            Some(first) => *first = first.wrapping_sub(1),
            None => self.unwound.ending = None,
        }
        self.unwound
    }
}

fn return_address_for(frame: &AppFrame) -> u64 {
    frame.address.0 + 1
}

fn app_frames(answer: &Answer) -> impl Iterator<Item = &AppFrame> {
    answer.entries.iter().filter_map(|entry| match entry {
        Entry::App(frame) => Some(&**frame),
        Entry::Native(_) | Entry::Gap => None,
    })
}

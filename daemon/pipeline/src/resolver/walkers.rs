//! Stacks of processes that have a runtime: native unwinding and its walker take turns.
//!
//! A walker reads the process, which can stall, so it runs elsewhere. Each visit there costs as much
//! as several stacks, so it is asked about all of a process's samples at once.

use std::sync::Arc;

use cgperf_record::companion::{FRAMES_ARE_CUT, HAS_INTERPRETER};
use cgperf_record::{Address, CallChain, CodeAddress, Hint};
use cgperf_runtimes::{
    Answer, AppFrame, Entry, Language, NativeCode, NativeFrame, Next, Question, cpython,
};
use cgperf_symbols::Step;
use cgperf_unwind::{Position, Steps, UserStack, unwind_stack};
use indexmap::IndexMap;

use super::code::Code;
use super::stacks::{Copied, ImageSteps, Unwound};
use super::{ImageId, Resolver, RuntimeWalker};

/// Each call of Java from native code takes one.
const MAX_TURNS: usize = 24;
/// A JVM's each have a copy of their stack.
const QUESTIONS_AT_ONCE: usize = 256;

/// Notes each native frame. It names no compiled code, which the walker will.
struct NotedSteps<'a> {
    steps: ImageSteps<'a>,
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

impl NotedSteps<'_> {
    fn step_of_code(&mut self, address: CodeAddress) -> Option<Step> {
        let ImageSteps { resolver, image, time } = &mut self.steps;
        let (image, place) = (*image, address.for_lookup());
        if let Some(code) = resolver.images[image.0].code.get(&place) {
            if let Some(step) = code.step(address).get() {
                self.code = kind_of(code, step);
                return Some(step.clone());
            }
        } else if resolver.is_jit(image, place, *time) {
            self.code = NativeCode::Jit;
            return Some(Step::FramePointer);
        }
        let step = self.steps.step(address)?;
        let code = self.steps.resolver.images[image.0].code.get(&place);
        self.code = code.map_or(NativeCode::Other, |code| kind_of(code, &step));
        Some(step)
    }
}

impl Steps for NotedSteps<'_> {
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
        self.steps.callee(return_address)
    }

    fn visit(&mut self, position: impl FnOnce() -> Position) -> bool {
        self.natives.push(NativeFrame { position: position(), code: self.code });
        !(self.language == Language::Java && self.code == NativeCode::Jit)
    }
}

/// One sample's walk. Until it ends, each word of the user's part is a return address.
struct Walk<'a> {
    copied: &'a Copied<'a>,
    unwound: Unwound,
    user_start: usize,
    /// The user's part of the kernel's chain, until it has been used.
    kernels: Vec<u64>,
    stack: UserStack<'a>,
    /// The native frames that the walker is being asked about, and the last one's position.
    natives: Vec<u64>,
    last: Position,
    has_ended: bool,
}

impl<'a> Walk<'a> {
    fn new(copied: &'a Copied<'a>, resolver: &Resolver) -> Option<Self> {
        let (cpu, mut kernels) = (resolver.architecture?, Vec::new());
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
        let (user_start, (natives, last, has_ended)) = (unwound.words.len(), Default::default());
        Some(Self { copied, unwound, user_start, kernels, stack, natives, last, has_ended })
    }

    fn unwind_natively(&mut self, steps: &mut impl Steps) {
        self.natives.clear();
        let kernels = std::mem::take(&mut self.kernels);
        self.unwound.ending = unwind_stack(self.stack.clone(), &kernels, steps, &mut self.natives);
        if let Some(first) = self.natives.first_mut() {
            *first = first.wrapping_add(self.stack.is_interrupted.into());
        }
    }

    fn end_with_natives(&mut self) {
        self.unwound.words.append(&mut self.natives);
        self.has_ended = true;
    }

    /// Where the application's frames could not be had, a mark stands for them.
    fn end_without_walker(&mut self, language: Language, resolver: &mut Resolver) {
        let mark = resolver.word_for(self.copied.image, &AppFrame::unverified(language));
        self.unwound.words.push(mark);
        self.end_with_natives();
    }

    /// Unwinds as far as it can alone. `None` if that has ended the walk.
    fn next_question(
        &mut self,
        walker: &dyn RuntimeWalker,
        resolver: &mut Resolver,
    ) -> Option<Question> {
        let (Copied { image, time, companion, .. }, language) =
            (self.copied, walker.build().language());
        let mut steps = NotedSteps {
            steps: ImageSteps { resolver, image: *image, time: *time },
            language,
            natives: Vec::with_capacity(64),
            code: NativeCode::Other,
        };
        self.unwind_natively(&mut steps);
        let natives = steps.natives;
        let has = |code| natives.iter().any(|native| native.code == code);
        let flags = companion.map_or(0, |it| it.flags);
        let captured: Vec<_> = companion.iter().flat_map(|it| it.frames()).collect();
        let runs_application = has(NativeCode::Jit) || has(NativeCode::InterpreterLoop);
        if captured.is_empty() && !runs_application {
            self.end_with_natives();
            return None;
        }
        // It has only just started, and the program did not know of it yet, or did not find the thread.
        let is_missed = match language {
            Language::Java => false,
            Language::Python => captured.is_empty(),
            _ => flags & HAS_INTERPRETER == 0,
        };
        if is_missed {
            self.end_without_walker(language, resolver);
            return None;
        }
        let is_whole = self.unwound.ending.is_none();
        if flags & FRAMES_ARE_CUT != 0 {
            self.unwound.ending = Some(Hint::DeepStack);
        }
        self.last = natives.last().map(|native| native.position).unwrap_or_default();
        let (stack_start, stack) =
            (self.stack.copy.start, self.stack.copy.to_vec(walker.build().stack_bytes()));
        Some(Question { time: *time, natives, is_whole, captured, stack_start, stack })
    }

    fn take_answer(&mut self, answer: Answer, asked: usize, resolver: &mut Resolver) {
        let Copied { image, time, .. } = *self.copied;
        // These come from the kernel's chain, beyond the copy.
        let mut further = self.natives.split_off(asked.min(self.natives.len()));
        for entry in answer.entries {
            let words = &mut self.unwound.words;
            match entry {
                Entry::Native(index) => words.extend(self.natives.get(index)),
                Entry::App(frame) => words.push(resolver.word_for(image, &frame)),
                Entry::Gap => words.extend(further.drain(..).chain([CallChain::MISSING])),
            }
        }
        self.natives = further;
        match answer.next {
            Next::Resume(position) => return self.stack = self.stack.from(&position),
            Next::AsNative => {}
            Next::Cut(hint) => self.unwound.ending = Some(hint),
            Next::Declined => {
                self.stack = self.stack.from(&self.last);
                self.unwind_natively(&mut ImageSteps { resolver, image, time });
            }
        }
        self.end_with_natives();
    }

    fn finish(mut self) -> Unwound {
        if !self.has_ended {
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

impl Resolver {
    /// Whether its samples are for [`Self::unwind_with_walkers`].
    pub(crate) fn has_walker(&self, image: ImageId) -> bool {
        self.images[image.0].runtime.walker().is_some()
    }

    /// One turn of the walks of one process.
    fn take_turn(&mut self, walker: &Arc<dyn RuntimeWalker>, walks: &mut [&mut Walk<'_>]) {
        let (mut questions, mut asking) = (Vec::new(), Vec::new());
        for walk in walks.iter_mut().filter(|walk| !walk.has_ended) {
            if let Some(question) = walk.next_question(&**walker, self) {
                asking.push((walk, question.natives.len()));
                questions.push(question);
            }
        }
        let Some((first, _)) = asking.first() else { return };
        let thread = first.copied.sample.task.unwrap_or_default().1;
        let mut answers = walker.clone().answer(thread, questions).unwrap_or_default().into_iter();
        for (walk, asked) in asking {
            match answers.next() {
                Some(answer) => walk.take_answer(answer, asked, self),
                None => {
                    walk.unwound.ending = Some(Hint::LateRules);
                    walk.end_without_walker(walker.build().language(), self);
                }
            }
        }
    }

    /// One for each sample, or `None` where it is left to plain unwinding.
    pub(crate) fn unwind_with_walkers(&mut self, samples: &[Copied<'_>]) -> Vec<Option<Unwound>> {
        let mut walks: Vec<_> = samples.iter().map(|copied| Walk::new(copied, self)).collect();
        let mut by_image = IndexMap::<ImageId, Vec<&mut Walk<'_>>>::new();
        for walk in walks.iter_mut().flatten() {
            by_image.entry(walk.copied.image).or_default().push(walk);
        }
        for (image, mut walks) in by_image {
            let Some(walker) = self.images[image.0].runtime.walker().cloned() else { continue };
            for walks in walks.chunks_mut(QUESTIONS_AT_ONCE) {
                (0..MAX_TURNS).for_each(|_| self.take_turn(&walker, walks));
            }
        }
        walks.into_iter().map(|walk| walk.map(Walk::finish)).collect()
    }
}

//! From call chains and stack copies to named stacks.

use std::sync::Arc;

use cgperf_process::Layer;
use cgperf_profile::{Frame, Stack};
use cgperf_record::companion::Companion;
use cgperf_record::{Address, CallChain, CodeAddress, Hint, Privilege, Sample, Timestamp, Words};
use cgperf_runtimes::AppFrame;
use cgperf_symbols::{Shortfall, Step};
use cgperf_unwind::{Architecture, Steps, UserStack, unwind_stack};

use super::{Image, ImageId, Resolver, plumbing, skid};
use crate::EventLayout;

/// For one process between two sweeps.
const MAX_ABSENT_PAGES: usize = 64;
/// A companion with less has the whole stack.
const LEAST_CUT_COPY: usize = 16 << 10;

/// A call chain whose user's part has been found or checked.
pub struct Unwound {
    pub(super) words: Vec<u64>,
    /// Why that part is not the whole stack.
    pub(super) ending: Option<Hint>,
}

/// A sample with a copy of its stack: the kernel's, or that of its companion.
pub struct Copied<'a> {
    pub image: ImageId,
    pub time: Timestamp,
    pub sample: Sample<'a>,
    pub companion: Option<Companion<'a>>,
}

impl Copied<'_> {
    fn unwind(
        &self,
        architecture: Option<&'static Architecture>,
        steps: &mut impl Steps,
    ) -> Unwound {
        Unwound::of(
            self.sample.call_chain.unwrap_or_default(),
            architecture,
            |cpu, kernels, out| match &self.companion {
                Some(it) => unwind_stack(UserStack::of_companion(cpu, it)?, kernels, steps, out),
                None => cgperf_unwind::unwind(cpu, &self.sample, kernels, steps, out),
            },
        )
    }
}

impl Unwound {
    /// `walk` is given the user's part as the kernel has it, and adds the new one.
    pub(super) fn of(
        chain: CallChain<'_>,
        architecture: Option<&'static Architecture>,
        walk: impl FnOnce(&'static Architecture, &[u64], &mut Vec<u64>) -> Option<Hint>,
    ) -> Self {
        let mut words = Vec::with_capacity(128);
        words.extend(chain.0.iter());
        let Some(cpu) = architecture else { return Self { words, ending: None } };
        let kernels = words.split_off(chain.user_start());
        if words.last() != Some(&CallChain::USER_MARKER) {
            words.push(CallChain::USER_MARKER);
        }
        let first = words.len();
        let ending = walk(cpu, &kernels, &mut words).filter(|_| words.len() > first);
        Self { words, ending }
    }

    fn into_bytes(mut self) -> Vec<u8> {
        self.words.extend(self.ending.map(|hint| hint as u64));
        self.words.into_iter().map(u64::to_le_bytes).collect::<Vec<_>>().into_flattened()
    }
}

/// The code of one process at one time, looked up as it is needed.
pub(super) struct ImageSteps<'a> {
    pub resolver: &'a mut Resolver,
    pub image: ImageId,
    pub time: Timestamp,
}

impl ImageSteps<'_> {
    #[cold]
    fn look_up(&mut self, code: CodeAddress) -> Option<Step> {
        let Self { resolver, image: id, time } = self;
        let image = &resolver.images[id.0];
        if let Some(step) = image.provisional_steps.get(&code) {
            return Some(step.clone());
        }
        let has_late_maps = image.late_maps.is_some();
        let Some(region) = resolver.region(*id, code.for_lookup(), *time) else {
            return has_late_maps.then_some(Step::Late);
        };
        let image = &mut resolver.images[id.0];
        let answer = resolver.lookup.step(&image.space, &region, code);
        let step = match answer.shortfall {
            None => {
                let remember =
                    |it: &super::Code| it.step(code).get_or_init(|| answer.value).clone();
                return resolver.with_code(*id, code.for_lookup(), *time, remember);
            }
            Some(Shortfall::Gone | Shortfall::Downloading) => answer.value,
            Some(Shortfall::NoRoom | Shortfall::Failing | Shortfall::Stalled) => Step::Late,
        };
        image.provisional_steps.insert(code, step.clone());
        Some(step)
    }
}

impl Steps for ImageSteps<'_> {
    #[inline]
    fn step(&mut self, code: CodeAddress) -> Option<Step> {
        let known = self.resolver.with_code(self.image, code.for_lookup(), self.time, |it| {
            it.step(code).get().cloned()
        })?;
        known.or_else(|| self.look_up(code))
    }

    fn callee(&mut self, return_address: Address) -> Option<Address> {
        let region = self.resolver.region(self.image, return_address, self.time)?;
        self.resolver.lookup.callee(&self.resolver.image(self.image).space, &region, return_address)
    }
}

/// The same as far as it is known already, which several threads can read at once.
struct KnownSteps<'a> {
    image: &'a Image,
    time: Timestamp,
    has_missed: bool,
}

impl Steps for KnownSteps<'_> {
    #[inline]
    fn step(&mut self, code: CodeAddress) -> Option<Step> {
        let (image, address) = (self.image, code.for_lookup());
        let known = image.code.get(&address).or_else(|| image.jit.code.get(&address));
        let step = known.and_then(|it| it.step(code).get()).cloned();
        if step.is_none() {
            self.has_missed |= image.late_maps.is_some()
                || image.space.find(Layer::Code, address, self.time).is_some();
        }
        step
    }

    fn callee(&mut self, _: Address) -> Option<Address> {
        self.has_missed = true;
        None
    }
}

impl Resolver {
    /// Makes sure that the mapping of an address is among the image's used ones.
    pub fn touch(&mut self, image: ImageId, address: Address, time: Timestamp) {
        self.with_code(image, address, time, |_| ());
    }

    fn truncated_frame(&mut self, hint: Hint) -> Arc<Frame> {
        let frame = || Arc::new(Frame::placeholder(Frame::TRUNCATED).with_hint(Some(hint)));
        self.truncated.entry(hint).or_insert_with(frame).clone()
    }

    /// Appends the frames of each address.
    fn name_frames(
        &mut self,
        image: ImageId,
        addresses: impl Iterator<Item = (Privilege, CodeAddress)>,
        time: Timestamp,
        frames: &mut Vec<Arc<Frame>>,
    ) {
        let is_outside = self.is_outside(self.images[image.0].space.pid);
        for (privilege, code) in addresses {
            if let CodeAddress::Return(word) = code
                && let Some(hint) = CallChain::truncation(word.0)
            {
                frames.push(self.truncated_frame(hint));
                break;
            }
            let is_named = match privilege {
                Privilege::Kernel => {
                    frames.push(self.kernel_frame(code.for_lookup(), time));
                    continue;
                }
                Privilege::User if is_outside => {
                    frames.push(self.outside.clone());
                    break;
                }
                Privilege::User => self.with_code(image, code.for_lookup(), time, |code| {
                    frames.extend_from_slice(&code.frames)
                }),
                Privilege::Foreign => None,
            };
            // A walk that has lost its way finds no code for as long as it goes on.
            if is_named.is_none()
                && frames.last().is_none_or(|last| !Arc::ptr_eq(last, &self.unknown))
            {
                frames.push(self.unknown.clone());
            }
        }
    }

    /// `leaf` is where the sample was, unless `chain` starts there.
    pub(crate) fn stack(
        &mut self,
        image: ImageId,
        leaf: Option<(Privilege, Address)>,
        bytes: &[u8],
        time: Timestamp,
    ) -> Stack {
        let mut frames = std::mem::take(&mut self.frames);
        let chain = CallChain(Words::new(bytes)).frames();
        // Compiled code of an application has its frames from the chain.
        let starts_in_app = Words::new(bytes).get(1).is_some_and(AppFrame::is_address);
        let leaf = leaf.filter(|&(privilege, _)| privilege == Privilege::Kernel || !starts_in_app);
        let leaf = leaf.map(|(privilege, address)| (privilege, CodeAddress::Instruction(address)));
        self.name_frames(image, leaf.into_iter(), time, &mut frames);
        if let Some(leaf) = frames.last().cloned() {
            let mut later = Vec::new();
            self.name_frames(image, chain, time, &mut later);
            let (callers, has_gap) = skid::callers_of(&leaf, &later);
            let is_marked =
                callers.first().into_iter().chain([&leaf]).any(|it| Arc::ptr_eq(it, &self.unknown));
            frames.extend((has_gap && !is_marked).then(|| self.unknown.clone()));
            frames.extend_from_slice(callers);
        } else {
            self.name_frames(image, chain, time, &mut frames);
        }
        plumbing::tidy(&mut frames, self.keeps_runtime_frames);
        let stack = Stack::new(if frames.is_empty() {
            std::slice::from_ref(&self.unknown)
        } else {
            &frames
        });
        frames.clear();
        self.frames = frames;
        stack
    }

    /// For a sample whose stack copy there was no room for.
    pub(crate) fn truncate(&mut self, stack: &Stack) -> Stack {
        Stack::new(&[stack.frames(), &[self.truncated_frame(Hint::NotUnwound)]].concat())
    }

    pub(crate) fn unwind(&mut self, copied: &Copied<'_>) -> Unwound {
        let Copied { image, time, .. } = *copied;
        copied.unwind(self.architecture, &mut ImageSteps { resolver: self, image, time })
    }

    /// `None` if some address on the way has yet to be looked up, or a walker is needed.
    pub(crate) fn unwind_if_known(&self, copied: &Copied<'_>) -> Option<Unwound> {
        if self.has_walker(copied.image) {
            return None;
        }
        let mut steps =
            KnownSteps { image: self.image(copied.image), time: copied.time, has_missed: false };
        let unwound = copied.unwind(self.architecture, &mut steps);
        (!steps.has_missed).then_some(unwound)
    }

    /// The call chain of a sample that was to have `copy_bytes` of its stack.
    pub(crate) fn chain_of(
        &mut self,
        mut unwound: Unwound,
        Copied { image, sample, companion, .. }: &Copied<'_>,
        copy_bytes: u32,
    ) -> Vec<u8> {
        if let (Some(Hint::ShortCopy), Some(it)) = (unwound.ending, companion) {
            let may_be_cut = it.stack.len() + it.outer_stack.len() >= LEAST_CUT_COPY;
            unwound.ending = Some(if may_be_cut { Hint::DeepStack } else { Hint::NoReturnAddress });
        }
        if unwound.ending == Some(Hint::ShortCopy)
            && let Some(cpu) = self.architecture
            && let Some(rest) = cgperf_unwind::uncopied_stack(cpu, sample, copy_bytes)
        {
            unwound.ending = Some(Hint::AbsentPage);
            // So that later copies are whole.
            let image = &mut self.images[image.0];
            if image.absent_pages.len() < MAX_ABSENT_PAGES && image.absent_pages.insert(rest.start)
            {
                self.lookup.bring_in_stack(image.space.pid, rest);
            }
        }
        unwound.into_bytes()
    }

    /// A chain as far as it can be trusted, and marked if it ends early. `None` if it needs no check.
    pub(crate) fn check(
        &mut self,
        image: ImageId,
        chain: &[u8],
        layout: &EventLayout,
        time: Timestamp,
    ) -> Option<Vec<u8>> {
        let mut checked = match layout.frame_pointer_limit {
            Some(limit) => self.check_chain(image, chain, limit.into(), time),
            None if layout.stacks_from_branches() => self.check_calls(image, chain, time),
            None => return None,
        };
        let wants_copy = matches!(
            checked.ending,
            Some(Hint::NoFramePointer | Hint::KernelDepth | Hint::JvmFramePointer)
        );
        if layout.has_companions && wants_copy {
            checked.ending = Some(Hint::NotUnwound);
        }
        Some(checked.into_bytes())
    }

    /// A chain of the calls in branch records.
    fn check_calls(&mut self, image: ImageId, chain: &[u8], time: Timestamp) -> Unwound {
        Unwound::of(CallChain(Words::new(chain)), self.architecture, |_, calls, out| {
            cgperf_unwind::check_calls(calls, &mut ImageSteps { resolver: self, image, time }, out)
        })
    }

    /// A chain of frame pointers. The kernel stops after `limit` frames.
    fn check_chain(
        &mut self,
        image: ImageId,
        chain: &[u8],
        limit: usize,
        time: Timestamp,
    ) -> Unwound {
        let chain = CallChain(Words::new(chain));
        let is_cut = chain.frames().count() >= limit;
        Unwound::of(chain, self.architecture, |cpu, kernels, out| {
            let steps = &mut ImageSteps { resolver: self, image, time };
            cgperf_unwind::check_chain(cpu, kernels, is_cut, steps, out)
        })
    }
}

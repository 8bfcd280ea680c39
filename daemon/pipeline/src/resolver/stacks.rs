//! From stack copies and the kernel's call chains to chains that can be trusted.

use std::ops::Range;

use cgperf_record::companion::Companion;
use cgperf_record::{CallChain, Hint, Sample, Timestamp, Words};
use cgperf_unwind::{Architecture, Steps, UserStack, unwind_stack};

use super::views::{LearningView, ReadOnlyView};
use super::{ImageId, Resolver};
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

/// An unwound stack, laid out as the kernel's call chains are.
pub struct Chain {
    pub bytes: Vec<u8>,
    /// Where the kernel's copy of the stack stopped short.
    pub uncopied: Option<Range<u64>>,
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
}

fn chain_bytes(words: &[u64], ending: Option<Hint>) -> Vec<u8> {
    let words = words.iter().copied().chain(ending.map(|hint| hint as u64));
    words.map(u64::to_le_bytes).collect::<Vec<_>>().into_flattened()
}

impl Resolver {
    pub(crate) fn unwind(&mut self, copied: &Copied<'_>) -> Unwound {
        let Copied { image, time, .. } = *copied;
        copied.unwind(self.architecture, &mut LearningView { resolver: self, image, time })
    }

    /// `None` if some address on the way has yet to be looked up, or a walker is needed.
    pub(crate) fn unwind_if_known(&self, copied: &Copied<'_>) -> Option<Unwound> {
        if self.has_walker(copied.image) {
            return None;
        }
        let mut code = ReadOnlyView::new(self, copied.image, copied.time);
        let unwound = copied.unwind(self.architecture, &mut code);
        code.unless_missed(unwound)
    }

    /// The call chain of a sample that was to have `copy_bytes` of its stack.
    pub(crate) fn chain_of(
        &self,
        unwound: &Unwound,
        Copied { sample, companion, .. }: &Copied<'_>,
        copy_bytes: u32,
    ) -> Chain {
        let mut ending = unwound.ending;
        if let (Some(Hint::ShortCopy), Some(it)) = (ending, companion) {
            let may_be_cut = it.stack.len() + it.outer_stack.len() >= LEAST_CUT_COPY;
            ending = Some(if may_be_cut { Hint::DeepStack } else { Hint::NoReturnAddress });
        }
        let cpu = self.architecture.filter(|_| ending == Some(Hint::ShortCopy));
        let uncopied = cpu.and_then(|cpu| cgperf_unwind::uncopied_stack(cpu, sample, copy_bytes));
        if uncopied.is_some() {
            ending = Some(Hint::AbsentPage);
        }
        Chain { bytes: chain_bytes(&unwound.words, ending), uncopied }
    }

    /// So that later copies are whole.
    pub(crate) fn bring_in_stack(&mut self, image: ImageId, addresses: Range<u64>) {
        let image = &mut self.images[image.0];
        if image.absent_pages.len() < MAX_ABSENT_PAGES && image.absent_pages.insert(addresses.start)
        {
            self.lookup.bring_in_stack(image.space.pid, addresses);
        }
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
        Some(chain_bytes(&checked.words, checked.ending))
    }

    /// A chain of the calls in branch records.
    fn check_calls(&mut self, image: ImageId, chain: &[u8], time: Timestamp) -> Unwound {
        Unwound::of(CallChain(Words::new(chain)), self.architecture, |_, calls, out| {
            cgperf_unwind::check_calls(
                calls,
                &mut LearningView { resolver: self, image, time },
                out,
            )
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
            let steps = &mut LearningView { resolver: self, image, time };
            cgperf_unwind::check_chain(cpu, kernels, is_cut, steps, out)
        })
    }
}

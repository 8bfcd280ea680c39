//! From call chains to named stacks.

use std::sync::Arc;

use cgperf_profile::{Frame, Stack};
use cgperf_record::{Address, CallChain, CodeAddress, Hint, Privilege, Timestamp, Words};
use cgperf_runtimes::AppFrame;

use super::views::{CodeView, LearningView, ReadOnlyView};
use super::{ImageId, Resolver, plumbing, skid};

const USUAL_FRAMES: usize = 64;

fn name_frames(
    code: &mut impl CodeView,
    addresses: impl Iterator<Item = (Privilege, CodeAddress)>,
) -> Vec<Arc<Frame>> {
    let mut frames = Vec::with_capacity(USUAL_FRAMES);
    let is_outside = code.resolver().is_outside(code.image().space.pid);
    for (privilege, address) in addresses {
        if let CodeAddress::Return(word) = address
            && let Some(hint) = CallChain::truncation(word.0)
        {
            frames.push(code.truncated_frame(hint));
            break;
        }
        let is_named = match privilege {
            Privilege::Kernel => {
                frames.push(code.kernel_frame(address.for_lookup()));
                continue;
            }
            Privilege::User if is_outside => {
                frames.push(code.resolver().outside.clone());
                break;
            }
            Privilege::User => code.add_user_frames(address.for_lookup(), &mut frames),
            Privilege::Foreign => false,
        };
        // A walk that has lost its way finds no code for as long as it goes on.
        let unknown = &code.resolver().unknown;
        if !is_named && frames.last().is_none_or(|last| !Arc::ptr_eq(last, unknown)) {
            frames.push(unknown.clone());
        }
    }
    frames
}

fn name_stack(code: &mut impl CodeView, leaf: Option<(Privilege, Address)>, chain: &[u8]) -> Stack {
    // Compiled code of an application has its frames from the chain.
    let starts_in_app = Words::new(chain).get(1).is_some_and(AppFrame::is_address);
    let leaf = leaf.filter(|&(privilege, _)| privilege == Privilege::Kernel || !starts_in_app);
    let of_leaf = leaf.map(|(privilege, address)| {
        name_frames(code, [(privilege, CodeAddress::Instruction(address))].into_iter())
    });
    let mut frames = name_frames(code, CallChain(Words::new(chain)).frames());
    let Resolver { unknown, keeps_runtime_frames, .. } = code.resolver();
    if let Some(mut joined) = of_leaf
        && let Some(leaf) = joined.last().cloned()
    {
        let (callers, has_gap) = skid::callers_of(&leaf, &frames);
        let is_marked =
            callers.first().into_iter().chain([&leaf]).any(|it| Arc::ptr_eq(it, unknown));
        joined.extend((has_gap && !is_marked).then(|| unknown.clone()));
        joined.extend_from_slice(callers);
        frames = joined;
    }
    plumbing::tidy(&mut frames, *keeps_runtime_frames);
    if frames.is_empty() {
        frames.push(unknown.clone());
    }
    Stack::from(frames)
}

impl Resolver {
    /// Makes sure that the mapping of an address is among the image's used ones.
    pub fn touch(&mut self, image: ImageId, address: Address, time: Timestamp) {
        self.with_code(image, address, time, |_| ());
    }

    pub(super) fn truncated_frame(&mut self, hint: Hint) -> Arc<Frame> {
        let frame = || Arc::new(Frame::placeholder(Frame::TRUNCATED).with_hint(Some(hint)));
        self.truncated.entry(hint).or_insert_with(frame).clone()
    }

    /// `leaf` is where the sample was, unless `chain` starts there.
    pub(crate) fn stack(
        &mut self,
        image: ImageId,
        leaf: Option<(Privilege, Address)>,
        chain: &[u8],
        time: Timestamp,
    ) -> Stack {
        name_stack(&mut LearningView { resolver: self, image, time }, leaf, chain)
    }

    /// `None` if some address has yet to be looked up.
    pub(crate) fn stack_if_known(
        &self,
        image: ImageId,
        leaf: Option<(Privilege, Address)>,
        chain: &[u8],
        time: Timestamp,
    ) -> Option<Stack> {
        let mut code = ReadOnlyView::new(self, image, time);
        let stack = name_stack(&mut code, leaf, chain);
        code.unless_missed(stack)
    }

    /// For a sample whose stack copy there was no room for.
    pub(crate) fn truncate(&mut self, stack: &Stack) -> Stack {
        Stack::from([stack.frames(), &[self.truncated_frame(Hint::NotUnwound)]].concat())
    }
}

//! From call chains and stack copies to named stacks.

use std::sync::Arc;

use cgperf_profile::Stack;
use cgperf_record::{Address, CallChain, CodeAddress, Privilege, Sample, Timestamp, Words};

use super::{ImageId, Namer};

impl Namer {
    /// Makes sure that the mapping of an address is among the image's used ones.
    pub fn touch(&mut self, image: ImageId, address: Address, time: Timestamp) {
        self.with_code(image, address, time, |_| ());
    }

    pub fn stack(
        &mut self,
        image: ImageId,
        leaf: Option<(Privilege, Address)>,
        chain: &[u8],
        time: Timestamp,
    ) -> Stack {
        let mut frames = std::mem::take(&mut self.frames);
        let leaf = leaf.map(|(privilege, address)| (privilege, CodeAddress::Instruction(address)));
        for (privilege, code) in leaf.into_iter().chain(CallChain(Words::new(chain)).frames()) {
            let is_named = match privilege {
                _ if code == CodeAddress::Return(Address(CallChain::TRUNCATED)) => {
                    frames.push(self.truncated.clone());
                    continue;
                }
                Privilege::Kernel => {
                    frames.push(self.kernel_frame(code.for_lookup()));
                    continue;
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
        let stack = Stack::new(if frames.is_empty() {
            std::slice::from_ref(&self.unknown)
        } else {
            &frames
        });
        frames.clear();
        self.frames = frames;
        stack
    }

    pub fn is_truncated(&self, stack: &Stack) -> bool {
        stack.frames().last().is_some_and(|root| Arc::ptr_eq(root, &self.truncated))
    }

    /// For a sample whose stack copy there was no room for.
    pub fn truncate(&self, stack: &Stack) -> Stack {
        Stack::new(&[stack.frames(), std::slice::from_ref(&self.truncated)].concat())
    }

    /// The sample's call chain, with the user's part of it found by unwinding.
    pub fn unwind(&mut self, image: ImageId, sample: &Sample<'_>, time: Timestamp) -> Vec<u8> {
        let chain = sample.call_chain.unwrap_or_default();
        let mut words = Vec::with_capacity(128);
        words.extend(chain.0.iter());
        let kernels = words.split_off(chain.user_start());
        if words.last() != Some(&CallChain::USER_MARKER) {
            words.push(CallChain::USER_MARKER);
        }
        let (first, architecture) = (words.len(), self.architecture);
        let is_whole = architecture.is_some_and(|cpu| {
            cgperf_symbols::unwind(
                cpu,
                sample,
                &kernels,
                |address| self.step(image, address, time),
                &mut words,
            )
        });
        words.extend((!is_whole && words.len() > first).then_some(CallChain::TRUNCATED));
        words.into_iter().map(u64::to_le_bytes).collect::<Vec<_>>().into_flattened()
    }
}

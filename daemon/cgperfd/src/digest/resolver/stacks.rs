//! From call chains and stack copies to named stacks.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use cgperf_profile::{Frame, Stack};
use cgperf_record::{Address, CallChain, CodeAddress, Hint, Privilege, Sample, Timestamp, Words};
use cgperf_symbols::{Architecture, Step, Steps};

use super::code::Code;
use super::{ImageId, Resolver};

/// For one process between two sweeps.
const MAX_ABSENT_PAGES: usize = 64;

/// The code of one process at one time.
struct ImageSteps<'a> {
    resolver: &'a mut Resolver,
    image: ImageId,
    time: Timestamp,
}

fn known_step(code: &Code, address: CodeAddress) -> &OnceLock<Step> {
    match address {
        CodeAddress::Instruction(_) => &code.instruction_step,
        CodeAddress::Return(_) => &code.return_step,
    }
}

impl Steps for ImageSteps<'_> {
    #[inline]
    fn step(&mut self, address: CodeAddress) -> Option<Step> {
        let (resolver, image, time, at) =
            (&mut *self.resolver, self.image, self.time, address.for_lookup());
        resolver
            .with_code(image, at, time, |code| known_step(code, address).get().cloned())?
            .or_else(|| {
                let region = resolver.region(image, at, time)?;
                let step =
                    resolver.symbolizer.step(&resolver.images[image.0].space, &region, address);
                resolver.with_code(image, at, time, |code| {
                    known_step(code, address).get_or_init(|| step).clone()
                })
            })
    }

    fn callee(&mut self, return_address: Address) -> Option<Address> {
        let region = self.resolver.region(self.image, return_address, self.time)?;
        self.resolver.symbolizer.callee(&region, return_address)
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

    pub fn stack(
        &mut self,
        image: ImageId,
        leaf: Option<(Privilege, Address)>,
        chain: &[u8],
        time: Timestamp,
    ) -> Stack {
        let mut frames = std::mem::take(&mut self.frames);
        let is_outside = self.is_outside(self.images[image.0].space.pid);
        let leaf = leaf.map(|(privilege, address)| (privilege, CodeAddress::Instruction(address)));
        for (privilege, code) in leaf.into_iter().chain(CallChain(Words::new(chain)).frames()) {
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
    pub fn truncate(&mut self, stack: &Stack) -> Stack {
        Stack::new(&[stack.frames(), &[self.truncated_frame(Hint::NotUnwound)]].concat())
    }

    /// `chain` with another user's part. `walk` is given the old part, and adds the new one.
    fn with_user_part(
        &mut self,
        chain: CallChain<'_>,
        image: ImageId,
        time: Timestamp,
        walk: impl FnOnce(
            &'static Architecture,
            &[u64],
            &mut ImageSteps<'_>,
            &mut Vec<u64>,
        ) -> Option<Hint>,
    ) -> Vec<u8> {
        let mut words = Vec::with_capacity(128);
        words.extend(chain.0.iter());
        if let Some(cpu) = self.architecture {
            let kernels = words.split_off(chain.user_start());
            if words.last() != Some(&CallChain::USER_MARKER) {
                words.push(CallChain::USER_MARKER);
            }
            let first = words.len();
            let ending =
                walk(cpu, &kernels, &mut ImageSteps { resolver: self, image, time }, &mut words);
            words.extend(ending.filter(|_| words.len() > first).map(|hint| hint as u64));
        }
        words.into_iter().map(u64::to_le_bytes).collect::<Vec<_>>().into_flattened()
    }

    /// So that later copies are whole.
    fn ask_for_stack(&mut self, image: ImageId, addresses: Range<u64>) {
        let image = &mut self.images[image.0];
        if let Some(tracker) = &self.tracker
            && image.absent_pages.len() < MAX_ABSENT_PAGES
            && image.absent_pages.insert(addresses.start)
        {
            tracker.bring_in_stack(image.space.pid, addresses);
        }
    }

    /// The sample's call chain, with the user's part of it found by unwinding.
    pub fn unwind(
        &mut self,
        image: ImageId,
        sample: &Sample<'_>,
        copy_bytes: u32,
        time: Timestamp,
    ) -> Vec<u8> {
        self.with_user_part(
            sample.call_chain.unwrap_or_default(),
            image,
            time,
            |cpu, kernels, steps, out| {
                let ending = cgperf_symbols::unwind(cpu, sample, kernels, steps, out)?;
                match cgperf_symbols::uncopied_stack(cpu, sample, copy_bytes) {
                    Some(rest) if ending == Hint::ShortCopy => {
                        steps.resolver.ask_for_stack(image, rest);
                        Some(Hint::AbsentPage)
                    }
                    _ => Some(ending),
                }
            },
        )
    }

    /// A chain of frame pointers, as far as it can be trusted. The kernel stops after `limit` frames.
    pub fn check_chain(
        &mut self,
        image: ImageId,
        chain: &[u8],
        limit: usize,
        time: Timestamp,
    ) -> Vec<u8> {
        let chain = CallChain(Words::new(chain));
        let is_cut = chain.frames().count() >= limit;
        self.with_user_part(chain, image, time, |cpu, kernels, steps, out| {
            cgperf_symbols::check_chain(cpu, kernels, is_cut, steps, out)
        })
    }
}

//! Two views of the code of one process at one time, for unwinding and naming. The worker's looks up
//! what it meets. That of other threads has only what is known already, and notes if that was not enough.

use std::sync::Arc;

use cgperf_process::Layer;
use cgperf_profile::Frame;
use cgperf_record::{Address, CodeAddress, Hint, Timestamp};
use cgperf_symbols::{Shortfall, Step};
use cgperf_unwind::Steps;

use super::code::Code;
use super::{Image, ImageId, Resolver};

pub(super) trait CodeView: Steps {
    fn resolver(&self) -> &Resolver;
    fn image(&self) -> &Image;
    /// Whether a runtime made the code at an address.
    fn is_jit(&mut self, address: Address) -> bool;
    /// Returns false where there is no code.
    fn add_user_frames(&mut self, address: Address, frames: &mut Vec<Arc<Frame>>) -> bool;
    fn kernel_frame(&mut self, address: Address) -> Arc<Frame>;
    fn truncated_frame(&mut self, hint: Hint) -> Arc<Frame>;
}

pub(super) struct LearningView<'a> {
    pub resolver: &'a mut Resolver,
    pub image: ImageId,
    pub time: Timestamp,
}

impl LearningView<'_> {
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
                let remember = |it: &Code| it.step(code).get_or_init(|| answer.value).clone();
                return resolver.with_code(*id, code.for_lookup(), *time, remember);
            }
            Some(Shortfall::Gone | Shortfall::Downloading) => answer.value,
            Some(Shortfall::NoRoom | Shortfall::Failing | Shortfall::Stalled) => Step::Late,
        };
        image.provisional_steps.insert(code, step.clone());
        Some(step)
    }
}

impl Steps for LearningView<'_> {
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

impl CodeView for LearningView<'_> {
    fn resolver(&self) -> &Resolver {
        self.resolver
    }

    fn image(&self) -> &Image {
        self.resolver.image(self.image)
    }

    fn is_jit(&mut self, address: Address) -> bool {
        self.resolver.is_jit(self.image, address, self.time)
    }

    #[inline]
    fn add_user_frames(&mut self, address: Address, frames: &mut Vec<Arc<Frame>>) -> bool {
        let add = |code: &Code| frames.extend_from_slice(&code.frames);
        self.resolver.with_code(self.image, address, self.time, add).is_some()
    }

    fn kernel_frame(&mut self, address: Address) -> Arc<Frame> {
        self.resolver.kernel_frame(address, self.time)
    }

    fn truncated_frame(&mut self, hint: Hint) -> Arc<Frame> {
        self.resolver.truncated_frame(hint)
    }
}

pub(super) struct ReadOnlyView<'a> {
    resolver: &'a Resolver,
    image: &'a Image,
    time: Timestamp,
    has_missed: bool,
}

impl<'a> ReadOnlyView<'a> {
    pub fn new(resolver: &'a Resolver, image: ImageId, time: Timestamp) -> Self {
        Self { resolver, image: resolver.image(image), time, has_missed: false }
    }

    pub fn unless_missed<T>(self, result: T) -> Option<T> {
        (!self.has_missed).then_some(result)
    }

    #[inline]
    fn code_at(&self, address: Address) -> Option<&'a Arc<Code>> {
        let Image { code, jit, .. } = self.image;
        code.get(&address).or_else(|| jit.code_in_round(address, self.resolver.round))
    }

    /// It has missed nothing if no mapping has the address.
    #[cold]
    fn note_unknown(&mut self, address: Address) {
        self.has_missed |= self.image.late_maps.is_some()
            || self.image.space.find(Layer::Code, address, self.time).is_some();
    }

    fn or_missed(&mut self, frame: Option<Arc<Frame>>) -> Arc<Frame> {
        self.has_missed |= frame.is_none();
        frame.unwrap_or_else(|| self.resolver.unknown.clone())
    }
}

impl Steps for ReadOnlyView<'_> {
    #[inline]
    fn step(&mut self, code: CodeAddress) -> Option<Step> {
        let step = self.code_at(code.for_lookup()).and_then(|it| it.step(code).get()).cloned();
        if step.is_none() {
            self.note_unknown(code.for_lookup());
        }
        step
    }

    fn callee(&mut self, _: Address) -> Option<Address> {
        self.has_missed = true;
        None
    }
}

impl CodeView for ReadOnlyView<'_> {
    fn resolver(&self) -> &Resolver {
        self.resolver
    }

    fn image(&self) -> &Image {
        self.image
    }

    fn is_jit(&mut self, address: Address) -> bool {
        let is_jit = self.image.jit.has_region_of(address);
        if !is_jit {
            self.note_unknown(address);
        }
        is_jit
    }

    #[inline]
    fn add_user_frames(&mut self, address: Address, frames: &mut Vec<Arc<Frame>>) -> bool {
        let code = self.code_at(address);
        match code {
            Some(code) => frames.extend_from_slice(&code.frames),
            None => self.note_unknown(address),
        }
        code.is_some()
    }

    fn kernel_frame(&mut self, address: Address) -> Arc<Frame> {
        self.or_missed(self.resolver.known_kernel_frame(address, self.time))
    }

    fn truncated_frame(&mut self, hint: Hint) -> Arc<Frame> {
        self.or_missed(self.resolver.truncated.get(&hint).cloned())
    }
}

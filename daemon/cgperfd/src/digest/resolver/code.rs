//! The frames and the unwind step at one address.

use std::sync::{Arc, OnceLock};

use cgperf_profile::{Dso, Frame, Text};
use cgperf_record::{Address, Hint, Timestamp};
use cgperf_symbols::{Call, CodeName, Layer, Region, Runtime, Step};

use super::{ImageId, Resolver, is_kernel};

pub struct Code {
    /// Innermost first, and never empty.
    pub frames: Box<[Arc<Frame>]>,
    /// For a thread that is interrupted here, and for one that returns to the next byte.
    pub instruction_step: OnceLock<Step>,
    pub return_step: OnceLock<Step>,
}

impl Code {
    pub fn new(name: CodeName, kernel: bool) -> Self {
        let dso = Dso {
            path: name.dso.into(),
            build_id: name.build_id.map(|id| id.as_str().into()),
            layout: name.layout,
            detail: name.detail,
        };
        let calls = if name.calls.is_empty() { vec![Call::default()] } else { name.calls };
        let outermost = calls.len() - 1;
        let by_start = name.function_start.map(|start| Frame::name_by_offset(&dso, start));
        let frame = |(depth, call): (usize, Call)| {
            let function = call.function.map(Text::from).or_else(|| by_start.clone());
            let frame = Frame::new(dso.clone(), name.offset, function, kernel);
            Arc::new(frame.with_source(call.source, depth < outermost).with_hint(name.hint))
        };
        Self::of_frames(calls.into_iter().enumerate().map(frame).collect())
    }

    fn of_frames(frames: Box<[Arc<Frame>]>) -> Self {
        Self { frames, instruction_step: OnceLock::new(), return_step: OnceLock::new() }
    }

    fn with_hint(&self, hint: Hint) -> Self {
        Self::of_frames(
            self.frames
                .iter()
                .map(|frame| Arc::new(Frame::clone(frame).with_hint(Some(hint))))
                .collect(),
        )
    }

    /// The function that has a symbol.
    pub fn outermost(&self) -> &Arc<Frame> {
        &self.frames[self.frames.len() - 1]
    }
}

impl Resolver {
    /// Code that was copied out of a file counts as that file's.
    pub(super) fn region(
        &mut self,
        id: ImageId,
        address: Address,
        time: Timestamp,
    ) -> Option<Region> {
        let image = &mut self.images[id.0];
        let mapped = image.space.find(Layer::Code, address, time)?;
        let region = self.symbolizer.original_of(&image.space, mapped, address);
        image.note_use(Layer::Code, &region);
        Some(region)
    }

    /// An address outside every mapping is not remembered, since one may yet appear there.
    #[inline]
    pub(super) fn with_code<T>(
        &mut self,
        image: ImageId,
        address: Address,
        time: Timestamp,
        visit: impl FnOnce(&Code) -> T,
    ) -> Option<T> {
        match self.images[image.0].code.get(&address) {
            Some(code) => Some(visit(code)),
            None => self.look_up(image, address, time).map(|code| visit(&code)),
        }
    }

    fn look_up(&mut self, id: ImageId, address: Address, time: Timestamp) -> Option<Arc<Code>> {
        if let Some(code) = self.known_jit(id, address) {
            return Some(code);
        }
        let region = self.region(id, address, time)?;
        if region.backing.may_hold_jit() && !self.symbolizer.is_elf(&region.backing) {
            return Some(self.jit_code(id, address));
        }
        let key = self
            .symbolizer
            .identity(&region.backing)
            .map(|file| (file, region.offset_of(address).0));
        let shared = key
            .as_ref()
            .and_then(|key| self.in_files.get(key))
            .filter(|code| *code.frames[0].dso.path == region.backing.path());
        let mut code = shared.cloned().unwrap_or_else(|| {
            let name = self.symbolizer.user_code(&region, address, self.reads_lines);
            let code = Arc::new(Code::new(name, false));
            self.in_files.extend(key.map(|key| (key, code.clone())));
            code
        });
        if *code.outermost().name == *Runtime::PYTHON_LOOP && !self.has_jit_names(id) {
            code = Arc::new(code.with_hint(Hint::PythonMap));
        }
        self.images[id.0].code.insert(address, code.clone());
        Some(code)
    }

    /// One end of a branch. Unlike a frame it is never a guess, so an unknown one keeps its address.
    pub fn branch_end(&mut self, image: ImageId, address: Address, time: Timestamp) -> Arc<Frame> {
        if is_kernel(address) {
            return self.kernel_frame(address, time);
        }
        let frame = self.with_code(image, address, time, |code| code.outermost().clone());
        frame.unwrap_or_else(|| {
            Arc::new(Frame::new(self.unknown.dso.clone(), address.0, None, false))
        })
    }
}

//! The frames and the unwind step at one address.

use std::sync::{Arc, OnceLock};

use cgperf_process::{AddressSpace, Layer, Region};
use cgperf_profile::{Dso, Frame, FrameKind, Text};
use cgperf_record::{Address, CodeAddress, Timestamp};
use cgperf_runtimes::AppFrame;
use cgperf_symbols::{Answer, Call, CodeName, Step};

use super::{ImageId, Resolver, application, is_kernel};

pub struct Code {
    /// Innermost first, and never empty.
    pub frames: Box<[Arc<Frame>]>,
    /// For a thread that is interrupted here, and for one that returns to the next byte.
    instruction_step: OnceLock<Step>,
    return_step: OnceLock<Step>,
}

/// Innermost first, and never empty.
pub fn frames_of(name: CodeName, kind: FrameKind) -> Vec<Frame> {
    let dso = Dso {
        path: name.dso.into(),
        build_id: name.build_id.map(|id| id.as_str().into()),
        layout: name.layout,
        detail: name.detail,
    };
    let calls = if name.calls.is_empty() { vec![Call::default()] } else { name.calls };
    let outermost = calls.len() - 1;
    let by_start = name.function_start.map(|start| Frame::name_by_offset(&dso, start));
    let mut frames = Vec::with_capacity(calls.len());
    for (depth, call) in calls.into_iter().enumerate() {
        let function = call.function.map(Text::from).or_else(|| by_start.clone());
        let frame = Frame::new(dso.clone(), name.offset, function, kind);
        frames.push(frame.with_source(call.source, depth < outermost).with_hint(name.hint));
    }
    frames
}

impl Code {
    pub fn new(name: CodeName, kind: FrameKind) -> Self {
        Self::of_frames(frames_of(name, kind).into_iter().map(Arc::new).collect())
    }

    pub fn of_frames(frames: Box<[Arc<Frame>]>) -> Self {
        Self { frames, instruction_step: OnceLock::new(), return_step: OnceLock::new() }
    }

    pub fn with_each_frame(&self, change: impl Fn(Frame) -> Frame) -> Self {
        Self::of_frames(
            self.frames.iter().map(|frame| Arc::new(change(Frame::clone(frame)))).collect(),
        )
    }

    /// The function that has a symbol.
    pub fn outermost(&self) -> &Arc<Frame> {
        &self.frames[self.frames.len() - 1]
    }

    pub fn step(&self, address: CodeAddress) -> &OnceLock<Step> {
        match address {
            CodeAddress::Instruction(_) => &self.instruction_step,
            CodeAddress::Return(_) => &self.return_step,
        }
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
        let region = self.lookup.original_of(&image.space, mapped, address);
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

    /// Processes that map one file share its whole answers.
    pub(super) fn code_in_file(
        &mut self,
        space: &Arc<AddressSpace>,
        region: &Region,
        address: Address,
    ) -> Answer<Arc<Code>> {
        let key = self.lookup.file_key(space, region).map(|file| (file, region.offset_of(address)));
        let shared = key.as_ref().and_then(|key| self.in_files.get(key));
        if let Some(code) = shared.filter(|code| *code.frames[0].dso.path == region.backing.path())
        {
            return Answer::whole(code.clone());
        }
        let Answer { value: name, shortfall } =
            self.lookup.name(space, region, address, self.reads_lines);
        let code = Arc::new(Code::new(name, FrameKind::Native));
        if let (Some(key), None) = (key, shortfall) {
            self.in_files.insert(key, code.clone());
        }
        Answer { value: code, shortfall }
    }

    /// Memory that a runtime has filled itself, unless its file turns out to be a program.
    pub(super) fn holds_jit(&self, space: &Arc<AddressSpace>, region: &Region) -> bool {
        if !region.backing.may_hold_jit() {
            return false;
        }
        let is_elf = self.lookup.is_elf(space, region);
        !is_elf.value && is_elf.late_hint().is_none()
    }

    pub(super) fn is_jit(&mut self, id: ImageId, address: Address, time: Timestamp) -> bool {
        if self.images[id.0].jit.has_region_of(address) {
            return true;
        }
        let Some(region) = self.region(id, address, time) else { return false };
        let is_jit = self.holds_jit(&self.images[id.0].space, &region);
        // Until that is set, it may yet turn out to be a copy of a file's code.
        if is_jit && region.backing.original.get().is_some() {
            self.images[id.0].jit.add_region(&region);
        }
        is_jit
    }

    fn look_up(&mut self, id: ImageId, address: Address, time: Timestamp) -> Option<Arc<Code>> {
        if let Some(code) = self.known_jit(id, address) {
            return Some(code);
        }
        let space = self.images[id.0].space.clone();
        let Some(region) = self.region(id, address, time) else {
            let image = &self.images[id.0];
            return Some(self.late_files.without_maps(image, address, time, image.late_maps?));
        };
        if self.holds_jit(&space, &region) {
            return Some(self.jit_code(id, address));
        }
        if AppFrame::is_address(address.0) {
            let code =
                Arc::new(application::code_of(&*AppFrame::from_path(&region.backing.path())?));
            self.images[id.0].code.insert(address, code.clone());
            return Some(code);
        }
        let answer = self.code_in_file(&space, &region, address);
        let code = if let Some(hint) = answer.late_hint() {
            self.late_files.in_file(&self.images[id.0], &region, address, time, &answer.value, hint)
        } else if let Some(hint) = self.missing_functions(id, answer.value.outermost()) {
            Arc::new(answer.value.with_each_frame(|frame| frame.with_hint(Some(hint))))
        } else {
            answer.value
        };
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
            Arc::new(Frame::new(self.unknown.dso.clone(), address.0, None, FrameKind::Native))
        })
    }
}

//! The frames and the unwind step at one address.

use std::sync::{Arc, OnceLock};

use cgperf_profile::{Dso, Frame, Text};
use cgperf_record::{Address, Timestamp};
use cgperf_symbols::{Call, CodeName, Layer, Runtime, Step};

use super::{ImageId, Namer, is_kernel};

const BPF: &str = "[bpf]";

pub struct Code {
    /// Innermost first, and never empty.
    pub frames: Box<[Arc<Frame>]>,
    pub step: OnceLock<Step>,
}

impl Code {
    pub fn new(name: CodeName, kernel: bool) -> Self {
        let dso = Dso {
            path: name.dso.into(),
            build_id: name.build_id.map(|id| id.as_str().into()),
            layout: name.layout,
        };
        let calls = if name.calls.is_empty() { vec![Call::default()] } else { name.calls };
        let outermost = calls.len() - 1;
        let frame = |(depth, call): (usize, Call)| {
            Arc::new(
                Frame::new(dso.clone(), name.offset, call.function.map(Text::from), kernel)
                    .with_source(call.source, depth < outermost),
            )
        };
        Self { frames: calls.into_iter().enumerate().map(frame).collect(), step: OnceLock::new() }
    }

    /// The function that has a symbol.
    pub fn outermost(&self) -> &Arc<Frame> {
        &self.frames[self.frames.len() - 1]
    }
}

/// An address outside the kernel's text has no offset.
pub fn may_be_bpf(frame: &Frame) -> bool {
    *frame.dso.path != *"[kernel]" || frame.offset == 0
}

impl Namer {
    pub(super) fn kernel_frame(&mut self, address: Address) -> Arc<Frame> {
        let name = || {
            let mut name = self.symbolizer.kernel.kernel_code(address);
            // Anyone may see a frame, so none may tell where this kernel lies.
            if self.tracker.is_some() && is_kernel(Address(name.offset)) {
                name.offset = 0;
                name.calls.resize_with(1, Call::default);
                name.calls[0].function.get_or_insert_with(|| name.dso.clone());
            }
            let named = Code::new(name, true).outermost().clone();
            let programs = (self.tracker.is_some() && may_be_bpf(&named))
                .then(|| &*self.bpf_programs.get_or_insert_with(cgperf_kernel::bpf::loaded_code));
            programs
                .into_iter()
                .flatten()
                .find(|program| program.addresses.contains(&address.0))
                .map_or(named, |program| {
                    let dso = Dso { path: BPF.into(), build_id: None, layout: None };
                    Arc::new(Frame::new(
                        dso,
                        address.0 - program.addresses.start,
                        Some(program.name.as_str().into()),
                        true,
                    ))
                })
        };
        self.in_kernel.entry(address).or_insert_with(name).clone()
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
        let region = self.images[id.0].find(Layer::Code, address, time)?;
        if region.backing.may_hold_jit()
            && self.symbolizer.user_code(&region, address, false).layout.is_none()
        {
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
        let code = shared.cloned().unwrap_or_else(|| {
            let name = self.symbolizer.user_code(&region, address, self.reads_lines);
            if name.is_incomplete {
                self.advise(&format!("{} has more symbols or source lines than limits.symbol_memory allows for; raise that for all of them.", name.dso));
            }
            let code = Arc::new(Code::new(name, false));
            self.in_files.extend(key.map(|key| (key, code.clone())));
            code
        });
        if *code.outermost().name == *Runtime::PYTHON_LOOP && !self.has_jit_names(id) {
            self.advise(Runtime::Python.advice());
        }
        self.images[id.0].code.insert(address, code.clone());
        Some(code)
    }

    #[inline]
    pub(super) fn step(
        &mut self,
        image: ImageId,
        address: Address,
        time: Timestamp,
    ) -> Option<Step> {
        self.with_code(image, address, time, |code| code.step.get().cloned())?.or_else(|| {
            let region = self.images[image.0].find(Layer::Code, address, time)?;
            let step = self.symbolizer.step(&region, address);
            self.with_code(image, address, time, |code| code.step.get_or_init(|| step).clone())
        })
    }

    /// One end of a branch. Unlike a frame it is never a guess, so an unknown one keeps its address.
    pub fn branch_end(&mut self, image: ImageId, address: Address, time: Timestamp) -> Arc<Frame> {
        if is_kernel(address) {
            return self.kernel_frame(address);
        }
        let frame = self.with_code(image, address, time, |code| code.outermost().clone());
        frame.unwrap_or_else(|| {
            Arc::new(Frame::new(self.unknown.dso.clone(), address.0, None, false))
        })
    }
}

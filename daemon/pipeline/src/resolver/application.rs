//! Frames of Python, Java and JavaScript. In a call chain each is an address that no process can have.

use std::sync::Arc;

use cgperf_process::{Layer, Region};
use cgperf_profile::{Dso, Frame, FrameKind};
use cgperf_record::{FileOffset, Hint, Mapping};
use cgperf_runtimes::{AppFrame, Language, Runtime, cpython};

use super::code::Code;
use super::{Image, ImageId, Resolver, RuntimeSupport};

pub(super) fn code_of(frame: &AppFrame) -> Code {
    let dso = frame.language.dso();
    let named =
        Frame::new(Dso::named(dso), 0, Some(frame.function.clone()), FrameKind::of(dso, false))
            .with_source(frame.source.clone(), frame.inlined)
            .with_hint(frame.is_unverified().then_some(Hint::Unverified));
    Code::of_frames([Arc::new(named)].into())
}

impl Image {
    /// A recording has each frame as a mapping.
    fn note_frame(&mut self, frame: &AppFrame) {
        let path = frame.to_path();
        let mapping = Mapping {
            pid: self.space.pid,
            tid: self.tid,
            start: frame.address,
            length: 2,
            offset: FileOffset(0),
            executable: true,
            inode: None,
            build_id: None,
            path: path.as_bytes(),
        };
        self.note_use(Layer::Code, &Region::new(&mapping, None));
    }
}

impl Resolver {
    /// Makes its address stand for the frame in that image.
    pub(super) fn learn_frame(&mut self, id: ImageId, frame: &AppFrame) {
        let image = &mut self.images[id.0];
        if !image.code.contains_key(&frame.address) {
            let code =
                self.in_applications.entry(frame.address).or_insert_with(|| code_of(frame).into());
            image.code.insert(frame.address, code.clone());
            if self.keeps_samples {
                image.note_frame(frame);
            }
        }
    }

    /// `may_search` has its files looked through. Later ones are noticed as they are mapped.
    pub(super) fn update_runtime(&mut self, id: ImageId, may_search: bool) {
        if !self.copies_stacks {
            return;
        }
        let image = &mut self.images[id.0];
        image.runtime = match self.lookup.runtime_of(&image.space, may_search) {
            // Its process has ended, and its last samples are still to be named.
            RuntimeSupport::Absent => return,
            RuntimeSupport::Known(it)
                if it.language() != Language::Java && !self.has_companions =>
            {
                RuntimeSupport::Absent
            }
            support => support,
        };
    }

    /// For native code in whose place an application's functions are missing.
    pub(super) fn missing_functions(&mut self, id: ImageId, frame: &Frame) -> Option<Hint> {
        match Runtime::of_file(&frame.dso.path) {
            Some(runtime @ (Runtime::Ruby | Runtime::Php)) => Some(runtime.hint()),
            _ if cpython::is_interpreter_loop(&frame.name) => {
                let is_missing = !self.has_walker(id) && !self.has_jit_names(id);
                is_missing.then(|| self.images[id.0].runtime.hint_for(Runtime::Python))
            }
            _ => None,
        }
    }
}

//! Code that a runtime made itself, whose names can change, and can come late.

use std::sync::Arc;

use cgperf_profile::Frame;
use cgperf_record::{Address, Hint};
use cgperf_symbols::{Call, CodeName, JitCode, Runtime};
use hashbrown::HashMap;

use super::code::Code;
use super::{ImageId, Resolver};

const MAX_UNNAMED: usize = 1 << 16;

type FramesAt = HashMap<Address, Arc<Frame>>;

#[derive(Default)]
pub struct ImageJit {
    pub code: HashMap<Address, Arc<Code>>,
    /// With the count of its changes.
    source: Option<(Arc<JitCode>, u64)>,
    /// The rounds in which the source was last read, and an address last had no name.
    read_in: u64,
    missed_in: u64,
    /// What would name the code that had no name then.
    hint: Option<Hint>,
}

/// Frames that a map may yet name, as a JVM's does when it is written at the exit.
#[derive(Default)]
pub struct Unnamed {
    by_source: HashMap<usize, (Arc<JitCode>, u64, FramesAt)>,
    count: usize,
}

fn code(dso: String, address: Address, function: Option<&str>, hint: Option<Hint>) -> Code {
    let calls = vec![Call { function: function.map(String::from), source: None }];
    Code::new(CodeName { dso, offset: address.0, calls, hint, ..CodeName::default() }, false)
}

fn named_code(address: Address, function: &str) -> Code {
    code("[jit]".into(), address, Some(function), None)
}

impl Resolver {
    fn refresh_jit(&mut self, id: ImageId) {
        let image = &mut self.images[id.0];
        if std::mem::replace(&mut image.jit.read_in, self.round) != self.round {
            let source = self.symbolizer.jit(&image.space);
            if source.as_ref().map(|(_, changes)| changes)
                != image.jit.source.as_ref().map(|(_, changes)| changes)
            {
                image.jit.code.clear();
            }
            image.jit.source = source;
        }
    }

    pub(super) fn has_jit_names(&mut self, id: ImageId) -> bool {
        self.refresh_jit(id);
        self.images[id.0].jit.source.as_ref().is_some_and(|(_, changes)| *changes > 0)
    }

    pub(super) fn known_jit(&mut self, id: ImageId, address: Address) -> Option<Arc<Code>> {
        self.images[id.0].jit.code.get(&address)?;
        self.refresh_jit(id);
        self.images[id.0].jit.code.get(&address).cloned()
    }

    pub(super) fn jit_code(&mut self, id: ImageId, address: Address) -> Arc<Code> {
        self.refresh_jit(id);
        let image = &mut self.images[id.0];
        let (source, pid) = (image.jit.source.clone(), image.space.pid);
        if let Some(name) = source.as_ref().and_then(|(source, _)| source.name(address)) {
            let code = Arc::new(named_code(address, &name));
            image.jit.code.insert(address, code.clone());
            return code;
        }
        if std::mem::replace(&mut image.jit.missed_in, self.round) != self.round {
            let runtime =
                self.symbolizer.miss_jit(&image.space, source.as_ref().map(|(source, _)| source));
            image.jit.hint = match &source {
                Some((source, _)) if source.is_incomplete() => Some(Hint::JitMemory),
                _ => runtime.map(Runtime::hint),
            };
        }
        // Until it has a name, an address means something only in its own process.
        let code = Arc::new(code(format!("[jit:{pid}]"), address, None, image.jit.hint));
        image.jit.code.insert(address, code.clone());
        if let Some((source, changes)) = source.filter(|_| self.unnamed.count < MAX_UNNAMED) {
            let (.., frames) = self
                .unnamed
                .by_source
                .entry(Arc::as_ptr(&source).addr())
                .or_insert_with(|| (source, changes, HashMap::new()));
            self.unnamed.count +=
                usize::from(frames.insert(address, code.outermost().clone()).is_none());
        }
        code
    }

    /// Gives `rename` each frame that had no name and has one now.
    pub fn name_late(&mut self, mut rename: impl FnMut(&Arc<Frame>, Arc<Frame>)) {
        self.unnamed.by_source.retain(|_, (source, seen, frames)| {
            let (is_alive, changes) = (source.is_alive(), source.refresh());
            if std::mem::replace(seen, changes) != changes {
                frames.retain(|&address, frame| {
                    let named = source.name(address).map(|name| named_code(address, &name));
                    named.map(|named| rename(frame, named.outermost().clone())).is_none()
                });
            }
            is_alive && !frames.is_empty()
        });
        self.unnamed.count = self.unnamed.by_source.values().map(|(.., frames)| frames.len()).sum();
    }
}

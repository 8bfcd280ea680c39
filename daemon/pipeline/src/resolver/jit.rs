//! Code that a runtime made itself, whose names can change, and can come late.

use std::collections::BTreeMap;
use std::sync::Arc;

use cgperf_process::{Region, SpaceId};
use cgperf_profile::{Frame, FrameKind};
use cgperf_record::{Address, Hint, Pid};
use cgperf_runtimes::Runtime;
use cgperf_symbols::{Call, CodeName};
use hashbrown::HashMap;

use super::code::Code;
use super::{ImageId, JitNames, Rename, Resolver};

const MAX_UNNAMED: usize = 1 << 16;

#[derive(Default)]
pub struct ImageJit {
    pub code: HashMap<Address, Arc<Code>>,
    /// The end of each mapping that has been found to hold such code, by its start.
    regions: BTreeMap<Address, Address>,
    names: Option<Arc<dyn JitNames>>,
    /// What their last refresh returned.
    version: u64,
    /// The rounds in which the names were last read, and an address last had none.
    read_in: u64,
    missed_in: u64,
    /// What would name the code that had no name then.
    hint: Option<Hint>,
}

impl ImageJit {
    pub fn code_in_round(&self, address: Address, round: u64) -> Option<&Arc<Code>> {
        self.code.get(&address).filter(|_| self.read_in == round)
    }

    pub fn has_region_of(&self, address: Address) -> bool {
        self.regions.range(..=address).next_back().is_some_and(|(_, &end)| address < end)
    }

    pub fn add_region(&mut self, region: &Region) {
        self.regions.insert(region.start, region.end);
    }
}

struct UnnamedFrames {
    names: Arc<dyn JitNames>,
    version: u64,
    frames: HashMap<Address, Arc<Frame>>,
}

/// Frames that a map may yet name, as a JVM's does when it is written at the exit.
#[derive(Default)]
pub struct UnnamedJit {
    by_space: HashMap<SpaceId, UnnamedFrames>,
    pub frames: usize,
}

fn code(dso: String, address: Address, function: Option<&str>, hint: Option<Hint>) -> Code {
    let calls = vec![Call { function: function.map(String::from), source: None }];
    Code::new(
        CodeName { dso, offset: address.0, calls, hint, ..CodeName::default() },
        FrameKind::Jit,
    )
}

fn named_code(address: Address, function: &str) -> Code {
    code("[jit]".into(), address, Some(function), None)
}

/// Until it has a name, an address means something only in its own process.
pub fn unnamed_code(pid: Pid, address: Address, hint: Option<Hint>) -> Code {
    code(format!("[jit:{pid}]"), address, None, hint)
}

impl UnnamedFrames {
    fn name_late(&mut self, rename: Rename<'_>) {
        let version = self.names.refresh();
        if version == self.version {
            return;
        }
        self.version = version;
        self.frames.retain(|&address, frame| {
            let Some(name) = self.names.name(address) else { return true };
            rename(frame, &named_code(address, &name).frames);
            false
        });
    }
}

impl UnnamedJit {
    pub(super) fn name_late(&mut self, is_thorough: bool, rename: Rename<'_>) {
        self.by_space.retain(|_, unnamed| {
            let has_ended = unnamed.names.has_ended();
            if is_thorough || has_ended {
                unnamed.name_late(rename);
            }
            !has_ended && !unnamed.frames.is_empty()
        });
        self.frames = self.by_space.values().map(|unnamed| unnamed.frames.len()).sum();
    }
}

impl Resolver {
    fn refresh_jit(&mut self, id: ImageId) {
        let image = &mut self.images[id.0];
        let jit = &mut image.jit;
        if jit.read_in == self.round {
            return;
        }
        jit.read_in = self.round;
        if jit.names.is_none() {
            jit.names = self.lookup.jit_names(&image.space);
        }
        let version = jit.names.as_ref().map_or(0, |names| names.refresh());
        if version != jit.version {
            jit.version = version;
            jit.code.clear();
        }
    }

    /// So that other threads can use the names of this round's processes.
    pub(crate) fn refresh_sampled_jit(&mut self) {
        for index in 0..self.images.len() {
            let image = &self.images[index];
            if image.sampled_in == self.round && !image.jit.code.is_empty() {
                self.refresh_jit(ImageId(index));
            }
        }
    }

    pub(super) fn has_jit_names(&mut self, id: ImageId) -> bool {
        self.refresh_jit(id);
        self.images[id.0].jit.version > 0
    }

    pub(super) fn known_jit(&mut self, id: ImageId, address: Address) -> Option<Arc<Code>> {
        self.images[id.0].jit.code.get(&address)?;
        self.refresh_jit(id);
        self.images[id.0].jit.code.get(&address).cloned()
    }

    pub(super) fn jit_code(&mut self, id: ImageId, address: Address) -> Arc<Code> {
        self.refresh_jit(id);
        let image = &mut self.images[id.0];
        let jit = &mut image.jit;
        if let Some(name) = jit.names.as_ref().and_then(|names| names.name(address)) {
            let code = Arc::new(named_code(address, &name));
            jit.code.insert(address, code.clone());
            return code;
        }
        if jit.missed_in != self.round {
            jit.missed_in = self.round;
            let runtime = Runtime::with_jit_in(&image.space);
            if let Some(runtime) = runtime {
                self.lookup.ask_for_jit_names(&image.space, runtime);
            }
            let is_incomplete = jit.names.as_ref().is_some_and(|names| names.is_incomplete());
            jit.hint = if is_incomplete {
                Some(Hint::JitMemory)
            } else {
                runtime.map(|it| image.runtime.hint_for(it))
            };
        }
        let code = Arc::new(unnamed_code(image.space.pid, address, jit.hint));
        jit.code.insert(address, code.clone());
        if let Some(names) = jit.names.as_ref().filter(|_| self.unnamed_jit.frames < MAX_UNNAMED) {
            let new = || UnnamedFrames {
                names: names.clone(),
                version: jit.version,
                frames: HashMap::new(),
            };
            let unnamed = self.unnamed_jit.by_space.entry(image.space.id).or_insert_with(new);
            if unnamed.frames.insert(address, code.outermost().clone()).is_none() {
                self.unnamed_jit.frames += 1;
            }
        }
        code
    }
}

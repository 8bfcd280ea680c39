//! Names for tasks and addresses, each worked out once.

mod application;
mod code;
mod data;
mod jit;
mod kernel;
mod late;
mod lookup;
mod naming;
mod plumbing;
mod scan;
mod skid;
mod stacks;
mod tasks;
mod views;
mod walk;
mod walkers;

use std::collections::BTreeMap;
use std::sync::Arc;

use cgperf_process::{AddressSpace, Layer, Processes, Region, SpaceId, Task};
use cgperf_profile::Frame;
use cgperf_record::{Address, CodeAddress, FileOffset, Hint, Pid, Tid, Timestamp};
use cgperf_symbols::{FileKey, Shortfall, Step};
use cgperf_unwind::Architecture;
use hashbrown::{HashMap, HashSet};
use indexmap::IndexMap;

use code::Code;
pub use code::frames_of;
pub use data::DataPlace;
use data::KnownVariable;
use jit::{ImageJit, UnnamedJit};
use late::LateFiles;
pub use lookup::{CodeLookup, JitNames, RuntimeSupport, RuntimeWalker, Visit};
pub(crate) use plumbing::without_machinery;
pub use stacks::{Chain, Copied, Unwound};
pub use tasks::NamedTask;
use tasks::{KnownTask, TaskKey};

use crate::{EventLayout, Schema};

const UNKNOWN: &str = "[unknown]";
const MAX_CACHED_NAMES: usize = 1 << 16;
/// On a host with many services, most are sampled only every few seconds.
const MAX_IDLE_SWEEPS: u32 = 15;
/// A frame or two with their names, and the rules for unwinding.
const BYTES_FOR_EACH_NAME: usize = 512;

/// Is given each frame that had no name, and the frames that stand for it now.
type Rename<'a> = &'a mut dyn FnMut(&Arc<Frame>, &[Arc<Frame>]);

/// Valid until the round ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ImageId(usize);

/// An address space during a span in which no address changed its meaning.
pub struct Image {
    pub space: Arc<AddressSpace>,
    /// Never reused.
    pub serial: u64,
    /// Each mapping that some name came from, in the order of first use.
    pub used_regions: Vec<(Layer, Region)>,
    used_starts: HashSet<Address>,
    /// A thread through which /proc can be asked.
    tid: Tid,
    /// Why /proc has not yet told of the mappings that it had before we looked.
    late_maps: Option<Hint>,
    code: HashMap<Address, Arc<Code>>,
    /// Steps that their file could better. They last for a round.
    provisional_steps: HashMap<CodeAddress, Step>,
    jit: ImageJit,
    runtime: RuntimeSupport,
    has_data: bool,
    /// By their start.
    variables: BTreeMap<Address, KnownVariable>,
    /// Where copies of its stacks have stopped since the last sweep.
    absent_pages: HashSet<u64>,
    /// The round of its last sample, and the sweeps since.
    sampled_in: u64,
    idle_sweeps: u32,
}

impl Image {
    fn find(&mut self, layer: Layer, address: Address, time: Timestamp) -> Option<Region> {
        let region = self.space.find(layer, address, time)?;
        self.note_use(layer, &region);
        Some(region)
    }

    fn note_use(&mut self, layer: Layer, region: &Region) {
        if self.used_starts.insert(region.start) {
            self.used_regions.push((layer, region.clone()));
        }
    }

    /// Whether its process runs on with the mappings that it has had `since`.
    fn is_current(&self, since: Timestamp) -> bool {
        let has_ended = self.space.is_superseded() || self.space.has_lost_leader();
        !has_ended
            && self.late_maps.is_none()
            && self.space.unchanged_around(Timestamp::MAX).from == since
    }

    fn meet(&mut self, processes: &Processes) {
        self.late_maps = processes.meet(&self.space, self.tid).err().and_then(Shortfall::hint);
    }
}

pub struct Resolver {
    pub processes: Processes,
    lookup: Arc<dyn CodeLookup>,
    reads_lines: bool,
    keeps_runtime_frames: bool,
    copies_stacks: bool,
    has_companions: bool,
    /// They go to a recording, which must be told of each application frame.
    pub keeps_samples: bool,
    /// Tasks get the labels `exe` and `exe_build_id`.
    pub names_programs: bool,
    architecture: Option<&'static Architecture>,
    /// By their space, and the start of their span.
    images: IndexMap<(SpaceId, Timestamp), Image, foldhash::fast::RandomState>,
    images_made: u64,
    tasks: HashMap<TaskKey, KnownTask>,
    in_files: HashMap<(FileKey, FileOffset), Arc<Code>>,
    in_kernel: HashMap<Address, Arc<Frame>>,
    in_applications: HashMap<Address, Arc<Code>>,
    kernel_version: u64,
    late_files: LateFiles,
    unnamed_jit: UnnamedJit,
    round: u64,
    unknown: Arc<Frame>,
    /// The user's code of a process outside our pid namespace.
    outside: Arc<Frame>,
    /// The root of a stack that lacks callers, for each reason.
    truncated: HashMap<Hint, Arc<Frame>>,
}

/// On both architectures the kernel has the upper half.
fn is_kernel(address: Address) -> bool {
    address.0 >> 63 == 1
}

impl Resolver {
    pub fn new(lookup: Arc<dyn CodeLookup>, processes: Processes, schema: &Schema) -> Self {
        Self {
            processes,
            kernel_version: lookup.kernel_version(),
            lookup,
            reads_lines: !schema.symbols_only,
            // The kind of a wait is told from those, and they are left out after that.
            keeps_runtime_frames: schema.runtime_frames || schema.is_of_waits(),
            copies_stacks: schema.samplers().any(EventLayout::copies_stacks),
            has_companions: schema.has_companions(),
            keeps_samples: false,
            names_programs: false,
            architecture: Architecture::of(&schema.architecture),
            images: IndexMap::default(),
            images_made: 0,
            tasks: HashMap::new(),
            in_files: HashMap::new(),
            in_kernel: HashMap::new(),
            in_applications: HashMap::new(),
            late_files: LateFiles::default(),
            unnamed_jit: UnnamedJit::default(),
            round: 1,
            unknown: Arc::new(Frame::placeholder(UNKNOWN)),
            outside: Arc::new(Frame::placeholder(UNKNOWN).with_hint(Some(Hint::OutsideNamespace))),
            truncated: HashMap::new(),
        }
    }

    /// What can change under an address, as JIT code does, is looked at again once in a round.
    pub(crate) fn begin_round(&mut self) {
        self.round += 1;
        for index in 0..self.images.len() {
            let image = &mut self.images[index];
            image.provisional_steps.clear();
            if image.late_maps.is_some() {
                image.meet(&self.processes);
                self.update_runtime(ImageId(index), true);
            }
        }
    }

    fn is_outside(&self, pid: Pid) -> bool {
        pid == Pid(0) && self.lookup.has_own_pid_namespace()
    }

    pub fn image_of(&mut self, task: &Task, time: Timestamp) -> ImageId {
        let entry = self.images.entry((task.space.id, task.space.unchanged_around(time).from));
        let (id, made_before) = (ImageId(entry.index()), self.images_made);
        let image = entry.or_insert_with(|| {
            self.images_made += 1;
            let mut image = Image {
                space: task.space.clone(),
                serial: self.images_made,
                used_regions: Vec::new(),
                used_starts: HashSet::new(),
                tid: task.tid,
                late_maps: None,
                code: HashMap::new(),
                provisional_steps: HashMap::new(),
                jit: ImageJit::default(),
                runtime: RuntimeSupport::Absent,
                has_data: false,
                variables: BTreeMap::new(),
                absent_pages: HashSet::new(),
                sampled_in: 0,
                idle_sweeps: 0,
            };
            image.meet(&self.processes);
            image
        });
        image.idle_sweeps = 0;
        if std::mem::replace(&mut image.sampled_in, self.round) != self.round {
            self.update_runtime(id, self.images_made != made_before);
        }
        id
    }

    pub fn image(&self, id: ImageId) -> &Image {
        &self.images[id.0]
    }

    /// With `is_thorough`, the maps of running JIT compilers are read again too.
    pub(crate) fn name_late(&mut self, is_thorough: bool, rename: Rename<'_>) {
        self.name_late_files(rename);
        self.unnamed_jit.name_late(is_thorough, rename);
    }

    /// Forgets what has not been used lately, or everything if too much is cached.
    pub(crate) fn sweep(&mut self) {
        let version = self.lookup.kernel_version();
        if version != self.kernel_version {
            self.kernel_version = version;
            self.in_kernel.clear();
        }
        self.images.retain(|&(_, since), image| {
            image.idle_sweeps += 1;
            image.idle_sweeps == 1
                || image.idle_sweeps <= MAX_IDLE_SWEEPS && image.is_current(since)
        });
        self.images.values_mut().for_each(|image| image.absent_pages.clear());
        self.sweep_tasks();
        if self.is_full() {
            self.forget_names();
        }
    }

    /// Call it between rounds. Late names are still to come.
    pub fn forget_names(&mut self) {
        self.images = IndexMap::default();
        self.tasks = HashMap::new();
        self.in_files = HashMap::new();
        self.in_kernel = HashMap::new();
        self.in_applications = HashMap::new();
    }

    fn cached_names(&self) -> usize {
        // An image's own entry for a name is a fraction of the name, which images share.
        let of_image = |image: &Image| {
            4 + image.code.len() / 4
                + image.jit.code.len()
                + image.used_regions.len()
                + image.variables.len()
        };
        let in_images: usize = self.images.values().map(of_image).sum();
        in_images
            + self.tasks.len()
            + self.in_files.len()
            + self.in_kernel.len()
            + self.in_applications.len()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.cached_names() > MAX_CACHED_NAMES
    }

    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        (self.cached_names() + self.late_files.frames + self.unnamed_jit.frames)
            * BYTES_FOR_EACH_NAME
    }
}

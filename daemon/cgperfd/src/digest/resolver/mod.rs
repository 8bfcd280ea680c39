//! Names for tasks and addresses, each worked out once.

mod code;
mod jit;
mod kernel;
mod stacks;
mod tasks;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Frame, Text};
use cgperf_record::{Address, Hint, Pid, Tid, Timestamp};
use cgperf_symbols::{AddressSpace, Architecture, CodeIdentity, Layer, Region, Symbolizer, Task};
use hashbrown::{HashMap, HashSet};
use indexmap::IndexMap;
use parking_lot::Mutex;

use code::Code;
use jit::{ImageJit, Unnamed};
use tasks::KnownTask;
pub use tasks::NamedTask;

use crate::schema::Schema;
use crate::tracker::{ProcessTable, Tracker};

const UNKNOWN: &str = "[unknown]";
const MAX_CACHED_NAMES: usize = 1 << 16;

/// Valid until the next [`Resolver::sweep`].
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
    code: HashMap<Address, Arc<Code>>,
    jit: ImageJit,
    has_data: bool,
    /// Where copies of its stacks have stopped since the last sweep.
    absent_pages: HashSet<u64>,
    in_use: bool,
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
}

/// Where a data address points.
#[derive(Debug, Default)]
pub struct DataPlace {
    pub mapping: Option<Text>,
    /// The variable, and how far into it.
    pub variable: Option<(Text, u64)>,
}

pub struct Resolver {
    pub symbolizer: Arc<Symbolizer>,
    /// `None` for a recording.
    pub tracker: Option<Arc<Tracker>>,
    pub world: Arc<Mutex<ProcessTable>>,
    reads_lines: bool,
    architecture: Option<&'static Architecture>,
    images: IndexMap<(usize, Timestamp), Image, foldhash::fast::RandomState>,
    images_made: u64,
    tasks: HashMap<(usize, Pid, Option<CgroupPath>), KnownTask>,
    in_files: HashMap<(CodeIdentity, u64), Arc<Code>>,
    in_kernel: HashMap<Address, Arc<Frame>>,
    kernel_changes: u64,

    unnamed: Unnamed,
    round: u64,
    unknown: Arc<Frame>,
    /// The user's code of a process outside our pid namespace.
    outside: Arc<Frame>,
    /// The root of a stack that lacks callers, for each reason.
    truncated: HashMap<Hint, Arc<Frame>>,
    frames: Vec<Arc<Frame>>,
}

/// On both architectures the kernel has the upper half.
fn is_kernel(address: Address) -> bool {
    address.0 >> 63 == 1
}

impl Resolver {
    pub fn new(
        symbolizer: Arc<Symbolizer>,
        tracker: Option<Arc<Tracker>>,
        world: Arc<Mutex<ProcessTable>>,
        schema: &Schema,
    ) -> Self {
        let (truncated, images, tasks, in_files, in_kernel, unnamed, frames) = Default::default();
        Self {
            reads_lines: !schema.symbols_only,
            architecture: Architecture::of(&schema.architecture),
            unknown: Arc::new(Frame::placeholder(UNKNOWN)),
            outside: Arc::new(Frame::placeholder(UNKNOWN).with_hint(Some(Hint::OutsideNamespace))),
            images_made: 0,
            kernel_changes: 0,

            round: 1,
            symbolizer,
            tracker,
            world,
            truncated,
            images,
            tasks,
            in_files,
            in_kernel,
            unnamed,
            frames,
        }
    }

    /// What can change under an address, as JIT code does, is looked at again once in a round.
    pub fn begin_round(&mut self) {
        self.round += 1;
    }

    /// In a pid namespace, the kernel gives every process outside it the number 0.
    fn is_outside(&self, pid: Pid) -> bool {
        pid == Pid(0) && self.tracker.as_ref().is_some_and(|tracker| tracker.has_own_pid_namespace)
    }

    pub fn image_of(&mut self, task: &Task, time: Timestamp) -> ImageId {
        let entry = self
            .images
            .entry((Arc::as_ptr(&task.space).addr(), task.space.unchanged_around(time).from));
        let id = ImageId(entry.index());
        let image = entry.or_insert_with(|| {
            self.tracker.iter().for_each(|tracker| drop(tracker.meet(task)));
            self.images_made += 1;
            let (used_regions, used_starts, code, jit) = Default::default();
            Image {
                space: task.space.clone(),
                serial: self.images_made,
                used_regions,
                used_starts,
                code,
                jit,
                has_data: false,
                absent_pages: HashSet::new(),
                in_use: true,
            }
        });
        image.in_use = true;
        id
    }

    pub fn image(&self, id: ImageId) -> &Image {
        &self.images[id.0]
    }

    pub fn data(
        &mut self,
        image: ImageId,
        tid: Tid,
        address: Address,
        time: Timestamp,
    ) -> DataPlace {
        if is_kernel(address) {
            return DataPlace { mapping: Some("[kernel]".into()), variable: None };
        }
        let image = &mut self.images[image.0];
        if let (false, Some(tracker)) =
            (std::mem::replace(&mut image.has_data, true), &self.tracker)
        {
            tracker.complete(&image.space, tid, Layer::Data);
        }
        let region = image
            .find(Layer::Data, address, time)
            .or_else(|| image.find(Layer::Code, address, time));
        let variable =
            self.symbolizer.variable(&image.space, address, time).map(|(code, name, inside)| {
                image.find(Layer::Code, code, time);
                (name.into(), inside)
            });
        DataPlace { mapping: region.map(|region| region.backing.path().into()), variable }
    }

    /// Forgets what was not used since the last sweep, or everything if too much is cached.
    pub fn sweep(&mut self) {
        let changes = self
            .tracker
            .as_ref()
            .map_or(0, |tracker| tracker.kernel_changes.load(Ordering::Relaxed));
        if std::mem::replace(&mut self.kernel_changes, changes) != changes {
            self.in_kernel.clear();
        }
        self.images.retain(|_, image| std::mem::take(&mut image.in_use));
        self.images.values_mut().for_each(|image| image.absent_pages.clear());
        self.tasks.retain(|_, task| std::mem::take(&mut task.in_use));
        if self.is_full() {
            (self.images, self.tasks, self.in_files, self.in_kernel) = Default::default();
        }
    }

    pub fn is_full(&self) -> bool {
        let in_images: usize = self
            .images
            .values()
            .map(|image| 4 + image.code.len() / 4 + image.jit.code.len() + image.used_regions.len())
            .sum();
        in_images + self.tasks.len() + self.in_files.len() + self.in_kernel.len() > MAX_CACHED_NAMES
    }
}

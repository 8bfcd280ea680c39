//! Names for tasks and addresses, each worked out once.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cgperf_kernel::cgroup::CgroupPath;
use cgperf_profile::{Dso, Frame, Key, Labels, Stack, Text, Value};
use cgperf_record::{Address, CallChain, Pid, Privilege, Tid, Timestamp, Words};
use cgperf_symbols::{
    AddressSpace, CodeIdentity, CodeName, Layer, Region, Symbolizer, Task, Thread,
};
use hashbrown::{HashMap, HashSet};
use indexmap::IndexMap;

use crate::collect::batch::BatchTask;
use crate::tracker::Tracker;

const UNKNOWN: &str = "[unknown]";
const MAX_CACHED_NAMES: usize = 1 << 17;

#[derive(Debug)]
pub struct NamedTask {
    pub pid: Option<Pid>,
    pub tid: Option<Tid>,
    pub comm: Text,
    pub cgroup: Option<CgroupPath>,
    pub labels: Labels,
}

impl NamedTask {
    fn new(pid: Option<Pid>, tid: Option<Tid>, comm: Text, cgroup: Option<CgroupPath>) -> Self {
        let labels = [
            pid.map(|pid| (Key::PID, Value::Number(pid.0.into()))),
            tid.map(|tid| (Key::TID, Value::Number(tid.0.into()))),
            Some((Key::COMM, Value::Text(comm.clone()))),
            cgroup.as_ref().map(|path| (Key::CGROUP, Value::Text(path.to_string().into()))),
        ];
        Self { pid, tid, comm, cgroup, labels: labels.into_iter().flatten().collect() }
    }

    /// For what belongs to no one thread.
    pub fn placeholder(name: &str, cgroup: Option<CgroupPath>) -> Self {
        Self::new(None, None, name.into(), cgroup)
    }
}

/// Valid until the next [`Namer::sweep`].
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
    frames: HashMap<Address, Arc<Frame>>,
    has_data: bool,
    in_use: bool,
}

impl Image {
    fn find(&mut self, layer: Layer, address: Address, time: Timestamp) -> Option<Region> {
        let region = self.space.find(layer, address, time)?;
        if self.used_starts.insert(region.start) {
            self.used_regions.push((layer, region.clone()));
        }
        Some(region)
    }
}

/// Where a data address points.
#[derive(Debug, Default)]
pub struct DataPlace {
    pub mapping: Option<Text>,
    /// The variable, and how far into it.
    pub variable: Option<(Text, u64)>,
}

struct KnownTask {
    /// Keeps the address in its key from being reused.
    _thread: Arc<Thread>,
    named: Arc<NamedTask>,
    in_use: bool,
}

pub struct Namer {
    pub symbolizer: Arc<Symbolizer>,
    /// `None` for a recording.
    pub tracker: Option<Arc<Tracker>>,
    images: IndexMap<(usize, Timestamp), Image, foldhash::fast::RandomState>,
    images_made: u64,
    tasks: HashMap<(usize, Pid, Option<CgroupPath>), KnownTask>,
    in_files: HashMap<(CodeIdentity, u64), Arc<Frame>>,
    in_kernel: HashMap<Address, Arc<Frame>>,
    kernel_changes: u64,
    unknown: Arc<Frame>,
}

fn frame_of(name: CodeName, kernel: bool) -> Arc<Frame> {
    let build_id = name.build_id.map(|id| id.as_str().into());
    let dso = Dso { path: name.dso.into(), build_id, layout: name.layout };
    Arc::new(
        Frame::new(dso, name.offset, name.function.map(Text::from), kernel)
            .with_source(name.source),
    )
}

/// On both architectures the kernel has the upper half.
fn is_kernel(address: Address) -> bool {
    address.0 >> 63 == 1
}

impl Namer {
    pub fn new(symbolizer: Arc<Symbolizer>, tracker: Option<Arc<Tracker>>) -> Self {
        let (images, tasks, in_files, in_kernel) = Default::default();
        let unknown = Arc::new(Frame::placeholder(UNKNOWN));
        Self {
            symbolizer,
            tracker,
            images,
            images_made: 0,
            tasks,
            in_files,
            in_kernel,
            kernel_changes: 0,
            unknown,
        }
    }

    pub fn task(&mut self, BatchTask { task, cgroup, .. }: &BatchTask) -> Arc<NamedTask> {
        let name = || {
            let tid = Some(task.tid).filter(|&tid| tid != Tid::RELEASED);
            let read = || self.tracker.as_ref()?.comm(task);
            let comm = task.thread.comm.get().cloned().or_else(read).unwrap_or_else(|| match tid {
                Some(Tid(0)) => "swapper".into(),
                Some(tid) => format!(":{tid}").into(),
                None => UNKNOWN.into(),
            });
            let pid = Some(task.pid).filter(|pid| pid.0 != Tid::RELEASED.0);
            let named = Arc::new(NamedTask::new(pid, tid, comm, cgroup.clone()));
            KnownTask { _thread: task.thread.clone(), named, in_use: true }
        };
        let known = self
            .tasks
            .entry((Arc::as_ptr(&task.thread).addr(), task.pid, cgroup.clone()))
            .or_insert_with(name);
        known.in_use = true;
        known.named.clone()
    }

    pub fn image_of(&mut self, task: &Task, time: Timestamp) -> ImageId {
        let entry = self
            .images
            .entry((Arc::as_ptr(&task.space).addr(), task.space.unchanged_around(time).from));
        let id = ImageId(entry.index());
        let image = entry.or_insert_with(|| {
            self.tracker
                .iter()
                .for_each(|tracker| drop(tracker.complete(&task.space, task.tid, Layer::Code)));
            self.images_made += 1;
            let (used_regions, used_starts, frames) = Default::default();
            Image {
                space: task.space.clone(),
                serial: self.images_made,
                used_regions,
                used_starts,
                frames,
                has_data: false,
                in_use: true,
            }
        });
        image.in_use = true;
        id
    }

    pub fn image(&self, id: ImageId) -> &Image {
        &self.images[id.0]
    }

    fn kernel_frame(&mut self, address: Address) -> Arc<Frame> {
        let name = || frame_of(self.symbolizer.kernel_code(address), true);
        self.in_kernel.entry(address).or_insert_with(name).clone()
    }

    /// An address outside every mapping is not remembered, since one may yet appear there.
    fn user_frame(
        &mut self,
        image: ImageId,
        address: Address,
        time: Timestamp,
    ) -> Option<Arc<Frame>> {
        let image = &mut self.images[image.0];
        if let Some(frame) = image.frames.get(&address) {
            return Some(frame.clone());
        }
        let region = image.find(Layer::Code, address, time)?;
        let name = || frame_of(self.symbolizer.user_code(&region, address), false);
        let shared = self.symbolizer.identity(&region.backing).map(|file| {
            self.in_files.entry((file, region.offset_of(address).0)).or_insert_with(name).clone()
        });
        let frame =
            shared.filter(|frame| *frame.dso.path == region.backing.path()).unwrap_or_else(name);
        image.frames.insert(address, frame.clone());
        Some(frame)
    }

    pub fn frame(
        &mut self,
        image: ImageId,
        (privilege, address): (Privilege, Address),
        time: Timestamp,
    ) -> Arc<Frame> {
        match privilege {
            Privilege::Kernel => self.kernel_frame(address),
            Privilege::User => {
                self.user_frame(image, address, time).unwrap_or_else(|| self.unknown.clone())
            }
            Privilege::Foreign => self.unknown.clone(),
        }
    }

    pub fn stack(
        &mut self,
        image: ImageId,
        leaf: Option<(Privilege, Address)>,
        chain: &[u8],
        time: Timestamp,
    ) -> Stack {
        let chain = CallChain(Words::new(chain))
            .frames()
            .map(|(privilege, code)| (privilege, code.for_lookup()));
        let mut frames: Vec<_> =
            leaf.into_iter().chain(chain).map(|place| self.frame(image, place, time)).collect();
        // A walk that has lost its way finds no code for as long as it goes on.
        frames.dedup_by(|a, b| Arc::ptr_eq(a, &self.unknown) && Arc::ptr_eq(a, b));
        if frames.is_empty() {
            frames.push(self.unknown.clone());
        }
        Stack::new(&frames)
    }

    /// One end of a branch. Unlike a frame it is never a guess, so an unknown one keeps its address.
    pub fn branch_end(&mut self, image: ImageId, address: Address, time: Timestamp) -> Arc<Frame> {
        if is_kernel(address) {
            return self.kernel_frame(address);
        }
        let frame = self.user_frame(image, address, time);
        frame.unwrap_or_else(|| {
            Arc::new(Frame::new(self.unknown.dso.clone(), address.0, None, false))
        })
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
        self.tasks.retain(|_, task| std::mem::take(&mut task.in_use));
        if self.is_full() {
            *self = Self {
                images_made: self.images_made,
                ..Self::new(self.symbolizer.clone(), self.tracker.clone())
            };
        }
    }

    pub fn is_full(&self) -> bool {
        let in_images: usize = self
            .images
            .values()
            .map(|image| 4 + image.frames.len() + image.used_regions.len())
            .sum();
        in_images + self.tasks.len() + self.in_files.len() + self.in_kernel.len() > MAX_CACHED_NAMES
    }
}

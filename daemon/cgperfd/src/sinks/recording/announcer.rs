//! Writes the side-band records that a sample needs, just before the first sample that does.
//!
//! The real ones are the whole host's, and would tell a file's reader about other cgroups.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use crate::loader::{Lookup, RecordedFiles};
use cgperf_process::{AddressSpace, Layer, Region};
use cgperf_profile::Text;
use cgperf_record::perf_data::write::{Bytes, Stamp};
use cgperf_record::{Address, CgroupId, Mapping, Pid, Privilege, Tid};
use hashbrown::{HashMap, HashSet};

use cgperf_pipeline::{NamedSample, Resolver};

/// Beyond this many, all are forgotten and announced again.
const MAX_TASKS: usize = 1 << 14;

#[derive(Default)]
struct Process {
    space: Weak<AddressSpace>,
    /// The last image seen, and how many of its regions have been looked at.
    image: (u64, usize),
    /// Each announced mapping's end, file offset and path.
    mapped: BTreeMap<Address, (Address, u64, Box<[u8]>)>,
}

#[derive(Default)]
pub struct Announcer {
    processes: HashMap<Pid, Process>,
    comms: HashMap<(Pid, Tid), Text>,
    cgroups: HashSet<CgroupId>,
}

/// Tells the build ids of files, and keeps the files themselves for a replay.
pub struct Files {
    pub lookup: Arc<Lookup>,
    pub kept: Arc<RecordedFiles>,
}

impl Process {
    fn announce(
        &mut self,
        space: &Arc<AddressSpace>,
        layer: Layer,
        region: &Region,
        stamp: Stamp,
        files: &Files,
        out: &mut Bytes,
    ) {
        let (backing, offset) = (&region.backing, region.offset_of(region.start));
        let entry = (region.end, offset.0, backing.path_bytes.clone());
        if self.mapped.get(&region.start) == Some(&entry) {
            return;
        }
        while let Some((&start, _)) =
            self.mapped.range(..region.end).next_back().filter(|(_, (end, ..))| *end > region.start)
        {
            self.mapped.remove(&start);
        }
        self.mapped.insert(region.start, entry);
        let executable = layer == Layer::Code;
        let mut build_id = None;
        if executable {
            build_id = files.lookup.build_id(space, backing).map(|id| id.to_bytes());
            files.lookup.lend(space, backing, &files.kept);
        }
        let mapping = Mapping {
            pid: stamp.task.0,
            tid: stamp.task.1,
            start: region.start,
            length: region.end.0 - region.start.0,
            offset,
            executable,
            inode: backing.inode,
            build_id: build_id.as_deref(),
            path: if &*backing.path_bytes == b"[anon]" { b"//anon" } else { &backing.path_bytes },
        };
        out.mapping(&mapping, Privilege::User, stamp);
    }
}

impl Announcer {
    pub fn announce(
        &mut self,
        named: &NamedSample<'_>,
        stamp: Stamp,
        resolver: &Resolver,
        files: &Files,
        out: &mut Bytes,
    ) {
        if self.comms.len() > MAX_TASKS {
            *self = Self::default();
        }
        if let (Some(id), Some(path)) = (named.sample.cgroup, &named.task.cgroup)
            && self.cgroups.insert(id)
        {
            out.cgroup(id, path.to_string().as_bytes(), stamp);
        }
        let image = resolver.image(named.image);
        let process = self.processes.entry(stamp.task.0).or_default();
        let is_new_program = process.space.as_ptr() != Arc::as_ptr(&image.space);
        if is_new_program {
            *process = Process { space: Arc::downgrade(&image.space), ..Process::default() };
        }
        if is_new_program || self.comms.get(&stamp.task) != Some(&named.task.comm) {
            self.comms.insert(stamp.task, named.task.comm.clone());
            out.comm(&named.task.comm, is_new_program, stamp);
        }
        let seen = if process.image.0 == image.serial { process.image.1 } else { 0 };
        process.image = (image.serial, image.used_regions.len());
        for (layer, region) in &image.used_regions[seen..] {
            process.announce(&image.space, *layer, region, stamp, files, out);
        }
    }
}

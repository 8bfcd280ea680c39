//! Reads how much memory each of a session's cgroups has, and how long it stalls for want of more.

use std::time::{Duration, Instant};

use cgperf_history::{MemoryReading, MemoryUse, Pressure, Starvation, Starvations, UnixMs, WINDOW};
use cgperf_kernel::cgroup::{self, CgroupPath, ResidentMemory};
use cgperf_kernel::thread_cpu_time;
use cgperf_pipeline::gather::CgroupSelection;
use cgperf_proto as api;
use hashbrown::HashMap;

use crate::procfs;
use crate::source::Target;

/// Between the ends of windows, it rests so many times as long as a reading takes.
const REST_FACTOR: u32 = 5000;
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// It leaves out the ends of windows rather than take more than this share of the machine.
const LARGEST_SHARE: f64 = 0.0003;
const LONGEST_REST: Duration = Duration::from_secs(55);

pub struct MemoryMeter {
    target: Target,
    pressures: HashMap<CgroupPath, cgroup::Pressure>,
    cpus: usize,
    /// When the last reading ended, and its CPU time.
    last_read: Instant,
    last_cost: Option<Duration>,
}

impl MemoryMeter {
    pub fn new(target: &Target, cpus: usize) -> Self {
        let (target, pressures) = (target.clone(), HashMap::new());
        Self { target, pressures, cpus, last_read: Instant::now(), last_cost: None }
    }

    fn is_resting(&self, ends_window: bool) -> bool {
        let Some(cost) = self.last_cost else { return false };
        let rest = if ends_window {
            LONGEST_REST.min(cost.div_f64(LARGEST_SHARE * self.cpus.max(1) as f64))
        } else {
            SHORTEST_REST.max(cost * REST_FACTOR)
        };
        // A short rest must not cost a window its reading.
        self.last_read.elapsed() < rest && (rest > WINDOW || !ends_window)
    }

    /// Without its descendants', so that cgroups add up. `None` for one without processes.
    fn resident_in(&self, path: &CgroupPath) -> Option<ResidentMemory> {
        let hierarchy = &self.target.reach.hierarchy;
        let pids = Some(hierarchy.processes_in(path)).filter(|pids| !pids.is_empty())?;
        hierarchy.memory_of(path).or_else(|| {
            pids.into_iter().filter_map(procfs::resident_memory).reduce(|a, b| ResidentMemory {
                anonymous: a.anonymous + b.anonymous,
                in_files: a.in_files + b.in_files,
            })
        })
    }

    /// Nothing while it rests.
    pub fn read(&mut self, ends_window: bool) -> Starvations {
        let mut all = Starvations::default();
        if self.is_resting(ends_window) {
            return all;
        }
        let (cpu_time, now) = (thread_cpu_time(), UnixMs::now());
        // It is filed with the window that ends.
        let time =
            if ends_window { now.floor(WINDOW).minus(Duration::from_millis(1)) } else { now };
        let (hierarchy, earlier) =
            (&self.target.reach.hierarchy, std::mem::take(&mut self.pressures));
        let mut paths: Vec<_> =
            self.target.cgroups().iter().flat_map(|it| hierarchy.subtree(&it.path)).collect();
        paths.retain(|path| {
            self.target.membership().is_none_or(|it| it.includes(path) == Some(true))
        });
        for (index, path) in paths.iter().enumerate() {
            let Some(ResidentMemory { anonymous, in_files }) = self.resident_in(path) else {
                continue;
            };
            // A cgroup's pressure has its descendants', which come right after it.
            let is_leaf = paths.get(index + 1).is_none_or(|next| !path.contains(next));
            let total = is_leaf.then(|| hierarchy.memory_pressure(path)).flatten();
            self.pressures.extend(total.map(|total| (path.clone(), total)));
            let pressure = total.map(|total| {
                let before = earlier.get(path).unwrap_or(&total);
                let [some_ns, full_ns] = [(total.some, before.some), (total.full, before.full)]
                    .map(|(now, before)| now.saturating_sub(before).as_nanos() as u64);
                Pressure { some_ns, full_ns }
            });
            let readings = Some([MemoryReading { time, anonymous, in_files }; 2]);
            let memory = MemoryUse { readings, pressure };
            // That nothing is said of its CPUs must not count as a reading of those.
            all.add(
                &path.to_string(),
                &Starvation { memory, is_above: true, ..Starvation::default() },
            );
        }
        self.last_cost = Some(thread_cpu_time().saturating_sub(cpu_time));
        self.last_read = Instant::now();
        all
    }
}

/// As the API shows it. `None` where no cgroup's was read.
pub fn describe_memory(starvations: &Starvations) -> Option<api::MemoryUse> {
    let MemoryUse { readings, pressure } = starvations.memory();
    let [first, last] =
        readings?.map(|MemoryReading { time, anonymous, in_files }| api::MemoryReading {
            unix_ns: time.nanoseconds(),
            anon_bytes: anonymous,
            file_bytes: in_files,
        });
    Some(api::MemoryUse {
        first: Some(first),
        last: Some(last),
        pressure_some_ns: pressure.map(|it| it.some_ns),
        pressure_full_ns: pressure.map(|it| it.full_ns),
    })
}

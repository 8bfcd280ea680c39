//! A snapshot of what this host can do. Plans are made from it, and from [`Trials`].

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cgperf_record::{Attr, AttrFlags, CpuId, Rate, ReadFormat, SampleFields, Tid};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use rustix::time::{ClockId, clock_getres};

use crate::event::{Software, VendorEvents};
use crate::{
    BranchUnit, Capacity, CpuList, PerfEvent, Pmu, Processor, Scope, ThisKernel, Tracefs, Trials,
    read_value,
};

/// The inode number that the kernel always gives it.
const HOSTS_PID_NAMESPACE: u64 = 0xefff_fffc;

/// Found by opening events, because stable kernels backport.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    /// `PERF_FORMAT_LOST`, from Linux 6.0.
    pub exact_loss: bool,
    /// `inherit` with `PERF_SAMPLE_READ`, from Linux 6.12.
    pub inherited_reads: bool,
    /// The `cgroup-switches` event, from Linux 5.13.
    pub cgroup_switches: bool,
    /// Data and code page sizes, from Linux 5.11.
    pub page_sizes: bool,
    /// `PERF_SAMPLE_WEIGHT_STRUCT`, from Linux 5.12.
    pub weight_parts: bool,
}

impl Features {
    pub fn probe() -> Self {
        let opens = |event: Software, change: fn(&mut Attr)| {
            let mut attr = event.attr();
            attr.flags = AttrFlags::DISABLED | AttrFlags::EXCLUDE_KERNEL;
            attr.rate = Rate::Period(1);
            change(&mut attr);
            let cpu = CpuId(rustix::thread::sched_getcpu() as u32);
            PerfEvent::open(&attr, Scope::Thread(Tid(0)), cpu, None).is_ok()
        };
        Self {
            exact_loss: opens(Software::Dummy, |attr| attr.read_format = ReadFormat::LOST),
            inherited_reads: opens(Software::Dummy, |attr| {
                attr.flags |= AttrFlags::INHERIT;
                attr.fields = SampleFields::READ | SampleFields::TID;
            }),
            cgroup_switches: opens(Software::CgroupSwitches, |_| ()),
            page_sizes: opens(Software::Dummy, |attr| attr.fields = SampleFields::DATA_PAGE_SIZE),
            weight_parts: opens(Software::Dummy, |attr| attr.fields = SampleFields::WEIGHT_STRUCT),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Privileges {
    /// May open cgroup and CPU-wide events.
    pub profile: bool,
    pub load_bpf: bool,
    pub see_kernel_addresses: bool,
    pub inspect_other_users: bool,
    /// What rings may lock in all; `None` without a limit.
    pub lockable_bytes: Option<u64>,
}

impl Privileges {
    fn of_this_process(paranoid: i32, cpus: u64) -> Self {
        let held = rustix::thread::capabilities(None)
            .map_or(CapabilitySet::empty(), |sets| sets.effective);
        let admin = held.contains(CapabilitySet::SYS_ADMIN);
        let perfmon = admin || held.contains(CapabilitySet::PERFMON);
        let per_user =
            read_value::<u64>("/proc/sys/kernel/perf_event_mlock_kb").unwrap_or(0) * 1024 * cpus;
        let unlimited = paranoid < 0 || held.contains(CapabilitySet::IPC_LOCK);
        let rlimit = getrlimit(Resource::Memlock).current.filter(|_| !unlimited);
        Self {
            // Debian's level 3 wants more than CAP_PERFMON.
            profile: if paranoid > 2 { admin } else { perfmon || paranoid <= 0 },
            load_bpf: admin || perfmon && held.contains(CapabilitySet::BPF),
            see_kernel_addresses: match read_value("/proc/sys/kernel/kptr_restrict") {
                Some(0) if paranoid <= 1 => true,
                Some(0 | 1) => held.contains(CapabilitySet::SYSLOG),
                _ => false,
            },
            inspect_other_users: held.contains(CapabilitySet::SYS_PTRACE),
            lockable_bytes: rlimit.map(|bytes| bytes.saturating_add(per_user)),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub processor: Processor,
    pub branch_unit: BranchUnit,
    pub name: String,
    pub kernel: String,
    /// What its distribution says of its build, which can have the number of its stable release.
    pub kernel_build: String,
    pub architecture: String,
    pub cpus: CpuList,
    /// Those that are set aside for work that nothing is to interrupt. It includes `tickless`.
    pub isolated: CpuList,
    /// `nohz_full`.
    pub tickless: CpuList,
    /// The kernel's timer tick.
    pub tick: Duration,
    pub page_size: usize,
    pub nodes: cgperf_record::NodeMap,
    pub pmus: Vec<Pmu>,
    /// Of each core PMU, as they were before the daemon opened any event.
    pub capacities: BTreeMap<String, Capacity>,
    pub tracefs: Option<Arc<Tracefs>>,
    pub vendor_events: Arc<VendorEvents>,
    pub features: Features,
    pub privileges: Privileges,
    /// The kernel then gives every process outside it the number 0.
    pub has_own_pid_namespace: bool,
    pub paranoid: i32,
    pub max_sample_rate: u64,
    pub max_stack: u64,
    pub max_descriptors: u64,
}

impl Host {
    pub fn probe(vendor_events: VendorEvents) -> Self {
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let fixed = Self {
            processor: Processor::from_cpuinfo(&cpuinfo),
            tick: clock_getres(ClockId::MonotonicCoarse).try_into().unwrap_or_default(),
            page_size: rustix::param::page_size(),
            tracefs: Tracefs::find().map(Arc::new),
            vendor_events: Arc::new(vendor_events),
            features: Features::probe(),
            nodes: crate::topology::nodes(),
            branch_unit: BranchUnit::from_cpuinfo(&cpuinfo),
            has_own_pid_namespace: rustix::fs::stat("/proc/self/ns/pid")
                .is_ok_and(|it| it.st_ino != HOSTS_PID_NAMESPACE),
            ..Self::default()
        };
        fixed.refreshed().with_capacities(&ThisKernel)
    }

    pub fn with_capacities(self, trials: &dyn Trials) -> Self {
        let measure = |pmu: &Pmu| Some((pmu.name.clone(), Capacity::measure(pmu, &self, trials)?));
        Self { capacities: self.core_pmus().filter_map(measure).collect(), ..self }
    }

    /// Reads again what can change under a running daemon. The kernel lowers its maximum sample
    /// rate by itself, for one.
    pub fn refreshed(&self) -> Self {
        let uname = rustix::system::uname();
        let sysctl = |name| read_value::<i64>(Path::new("/proc/sys/kernel").join(name));
        let cpus = crate::online_cpus();
        let paranoid = sysctl("perf_event_paranoid").unwrap_or(2) as i32;
        let list = |path| read_value::<CpuList>(path).unwrap_or_default();
        let tickless = list("/sys/devices/system/cpu/nohz_full");
        let isolated =
            ["/sys/devices/system/cpu/isolated", "/sys/fs/cgroup/cpuset.cpus.isolated"].map(list);
        Self {
            isolated: isolated.iter().chain([&tickless]).flat_map(CpuList::iter).collect(),
            tickless,
            name: uname.nodename().to_string_lossy().into_owned(),
            kernel: uname.release().to_string_lossy().into_owned(),
            kernel_build: std::fs::read_to_string("/proc/version_signature")
                .unwrap_or_else(|_| uname.version().to_string_lossy().into_owned()),
            architecture: uname.machine().to_string_lossy().into_owned(),
            pmus: Pmu::read_all(Path::new("/sys/bus/event_source/devices")),
            privileges: Privileges::of_this_process(paranoid, cpus.len() as u64),
            max_sample_rate: sysctl("perf_event_max_sample_rate").unwrap_or(0) as u64,
            max_stack: sysctl("perf_event_max_stack").unwrap_or(127) as u64,
            max_descriptors: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            cpus,
            paranoid,
            ..self.clone()
        }
    }

    /// One PMU, one for each core type of a hybrid CPU, or none in most virtual machines.
    pub fn core_pmus(&self) -> impl Iterator<Item = &Pmu> {
        self.pmus.iter().filter(|pmu| pmu.is_core)
    }

    pub fn pmu(&self, name: &str) -> Option<&Pmu> {
        self.pmus.iter().find(|pmu| pmu.name == name)
    }

    /// One of `cpus` that is online, and if possible not isolated.
    pub fn cpu_for_trials(&self, cpus: &CpuList) -> Option<CpuId> {
        cpus.intersection(&self.cpus).iter().min_by_key(|&cpu| self.isolated.contains(cpu))
    }

    pub fn cpu_for_trials_of(&self, pmu: &Pmu) -> Option<CpuId> {
        self.cpu_for_trials(pmu.cpus.as_ref().unwrap_or(&self.cpus))
    }

    /// Whether `bpf_probe_read_user` can deadlock in an interrupt, on a lock that hardened copies take.
    pub fn may_freeze_on_user_reads(&self) -> bool {
        let version_in = |text: &str| {
            let mut numbers = text.split(['.', '-', '+', '~']).map(|part| part.parse::<u32>().ok());
            Some((numbers.next()??, numbers.next()??, numbers.next()??))
        };
        let Some((major, minor, patch)) = version_in(&self.kernel) else { return false };
        // Debian and Ubuntu keep the third number of their releases at 0.
        let built = self.kernel_build.split_whitespace().filter_map(version_in);
        let patches = built.filter(|it| (it.0, it.1) == (major, minor)).map(|it| it.2);
        match (major, minor, patches.fold(patch, u32::max)) {
            (6, 1, 36..) | (6, 3, 10..) => false,
            (5, 19, _) | (6, 0..=3, _) => true,
            _ => false,
        }
    }

    /// Whether reading `/proc/TID/syscall` can loop for ever, if the thread's cgroup is throttled.
    /// Some stable releases of these have the fix, which cannot be told from outside.
    pub fn may_hang_on_throttled_threads(&self) -> bool {
        self.kernel_is_at_least(6, 12) && !self.kernel_is_at_least(6, 18)
    }

    /// For behaviour that no trial can show. A vendor's kernel may have it sooner.
    pub fn kernel_is_at_least(&self, major: u32, minor: u32) -> bool {
        let mut numbers = self.kernel.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
        (numbers.next(), numbers.next()) >= (Some(major), Some(minor))
    }
}

#[cfg(test)]
mod tests {
    use super::Host;

    #[test]
    fn kernels_that_can_freeze_are_told_by_their_stable_release() {
        let kernels = [
            ("5.15.0-91-generic", "Ubuntu 5.15.0-91.101-generic 5.15.131", false),
            ("5.19.0-50-generic", "Ubuntu 5.19.0-50.50-generic 5.19.17", true),
            ("6.1.0-9-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1 (2023-05-08)", true),
            ("6.1.0-10-amd64", "#1 SMP PREEMPT_DYNAMIC Debian 6.1.38-2 (2023-07-27)", false),
            ("6.1.35+", "#1 SMP", true),
            ("6.1.41-63.114.amzn2023.x86_64", "#1 SMP", false),
            ("6.2.16", "#1 SMP", true),
            ("6.3.9-arch1-1", "#1 SMP", true),
            ("6.3.10", "#1 SMP", false),
            ("6.4.0", "#1 SMP", false),
        ];
        for (kernel, build, may_freeze) in kernels {
            let host =
                Host { kernel: kernel.into(), kernel_build: build.into(), ..Host::default() };
            assert_eq!(host.may_freeze_on_user_reads(), may_freeze, "{kernel}");
        }
    }
}

//! A snapshot of what this host can do. Plans are made from it alone.

use std::path::Path;
use std::sync::Arc;

use cgperf_record::{Attr, AttrFlags, CpuId, Rate, ReadFormat, SampleFields, Tid};
use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use crate::event::{Software, VendorEvents};
use crate::{CpuList, PerfEvent, Pmu, Scope, Tracefs, read_value};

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

/// The kind of hardware that would record branches, since each refuses different requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BranchUnit {
    /// Intel's, and any that is not known.
    #[default]
    Lbr,
    AmdLbr,
    AmdBrs,
    ArmBrbe,
}

impl BranchUnit {
    fn of_this_cpu() -> Self {
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let flags = cpuinfo.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
        match flags.split(' ').find(|flag| ["amd_lbr_v2", "brs"].contains(flag)) {
            Some("brs") => Self::AmdBrs,
            Some(_) => Self::AmdLbr,
            None if cfg!(target_arch = "aarch64") => Self::ArmBrbe,
            None => Self::Lbr,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub branch_unit: BranchUnit,
    pub name: String,
    pub kernel: String,
    pub architecture: String,
    pub cpus: CpuList,
    pub page_size: usize,
    pub nodes: cgperf_record::NodeMap,
    pub pmus: Vec<Pmu>,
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
        let fixed = Self {
            page_size: rustix::param::page_size(),
            tracefs: Tracefs::find().map(Arc::new),
            vendor_events: Arc::new(vendor_events),
            features: Features::probe(),
            nodes: crate::topology::nodes(),
            branch_unit: BranchUnit::of_this_cpu(),
            has_own_pid_namespace: rustix::fs::stat("/proc/self/ns/pid")
                .is_ok_and(|it| it.st_ino != HOSTS_PID_NAMESPACE),
            ..Self::default()
        };
        fixed.refreshed()
    }

    /// Reads again what can change under a running daemon. The kernel lowers its maximum sample
    /// rate by itself, for one.
    pub fn refreshed(&self) -> Self {
        let uname = rustix::system::uname();
        let sysctl = |name| read_value::<i64>(Path::new("/proc/sys/kernel").join(name));
        let cpus = crate::online_cpus();
        let paranoid = sysctl("perf_event_paranoid").unwrap_or(2) as i32;
        Self {
            name: uname.nodename().to_string_lossy().into_owned(),
            kernel: uname.release().to_string_lossy().into_owned(),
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
}

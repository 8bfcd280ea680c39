//! The part of a host's kernel that is the same for every PMU: it finds an event's driver, checks
//! its group, and hands out counters. Each rule is from `kernel/events/core.c`.

use std::cell::RefCell;
use std::io;

use cgperf_kernel::{
    BranchUnit, CpuList, Features, Host, Opener, Pmu, Privileges, Processor, Scope,
};
use cgperf_record::{Attr, AttrFlags as A, CpuId, PmuType, Rate, SampleFields as F};
use rustix::io::Errno;

use crate::models::Model;

pub type Version = (u32, u32);

/// What a driver makes of an attr.
#[derive(Clone, Debug)]
pub struct Counter {
    pub attr: Attr,
    /// `None` for a software event.
    pub pmu: Option<String>,
    /// A bit for each counter that it can have, or `None` if it needs none.
    pub choices: Option<u64>,
    /// What it really counts.
    pub meaning: &'static str,
}

pub struct Request<'a> {
    pub attr: &'a Attr,
    /// The members before it.
    pub group: &'a [Counter],
    pub is_host_wide: bool,
    pub version: Version,
}

impl Request<'_> {
    pub fn samples(&self) -> bool {
        self.attr.rate != Rate::Never
    }
}

/// The counters that an event can have, and what it counts.
pub type Accepted = (Option<u64>, &'static str);

pub trait Driver {
    /// Its files in sysfs other than `type` and `cpus`, as `PATH=TEXT` with spaces between.
    fn sysfs(&self, version: Version) -> String;

    fn init(&self, request: &Request<'_>) -> Result<Accepted, Errno>;

    /// From which version a generic event may name the PMU.
    fn extended_types_from(&self) -> Version {
        (5, 13)
    }

    /// Whether the check that a group fits passes over a leader that is disabled.
    fn skips_disabled_leader(&self) -> bool {
        false
    }

    /// A PMU to which it hands an event that it does not take itself, with the config there.
    fn forwards(&self, _attr: &Attr) -> Option<(&'static str, u64)> {
        None
    }
}

pub struct Unit {
    pub name: &'static str,
    pub kind: u32,
    /// `None` for all.
    pub cpus: Option<&'static str>,
    pub is_core: bool,
    pub driver: Box<dyn Driver>,
}

impl Unit {
    fn has(&self, cpu: CpuId) -> bool {
        self.cpus.is_none_or(|cpus| cpus.parse::<CpuList>().unwrap().contains(cpu))
    }
}

/// Whether each can have a counter of its own.
fn can_assign(choices: &[u64], used: u64) -> bool {
    let Some((first, rest)) = choices.split_first() else { return true };
    let free = choices.iter().fold(0, |all, one| all | one) & !used;
    let mut bits = (0..64).map(|bit| 1 << bit).filter(|bit| first & free & bit != 0);
    free.count_ones() as usize >= choices.len() && bits.any(|bit| can_assign(rest, used | bit))
}

fn fit_together<'a>(counters: impl Iterator<Item = &'a Counter>, pmu: &Option<String>) -> bool {
    let mut choices: Vec<_> =
        counters.filter(|it| it.pmu == *pmu).filter_map(|it| it.choices).collect();
    choices.sort_by_key(|choices| choices.count_ones());
    can_assign(&choices, 0)
}

/// A leader has its whole group.
pub struct Event {
    pub group: RefCell<Vec<Counter>>,
    cpu: CpuId,
    is_of_thread: bool,
}

pub struct Kernel<'a> {
    pub model: &'a Model,
    pub version: Version,
    /// What holds counters all the time, and on which CPU.
    pinned: Vec<(CpuId, Counter)>,
    /// Host-wide groups that are not pinned.
    flexible: Vec<(CpuId, Counter)>,
}

impl<'a> Kernel<'a> {
    pub const CPUS: &'static str = "0-3";

    pub fn boot(model: &'a Model, version: Version) -> Self {
        let mut kernel = Self { model, version, pinned: Vec::new(), flexible: Vec::new() };
        let watchdog = Attr { rate: Rate::Period(1 << 34), flags: A::PINNED, ..Attr::default() };
        for cpu in Self::CPUS.parse::<CpuList>().unwrap().iter().filter(|_| model.has_watchdog) {
            let unit = model.units.iter().find(|unit| unit.is_core && unit.has(cpu)).unwrap();
            let request = Request { attr: &watchdog, group: &[], is_host_wide: true, version };
            kernel.pinned.push((cpu, Self::init_on(unit, &request).unwrap()));
        }
        kernel
    }

    pub fn host(&self) -> Host {
        let devices = tempfile::tempdir().unwrap();
        for Unit { name, kind, cpus, is_core, driver } in &self.model.units {
            let mask =
                cpus.map(|cpus| format!("{}={cpus}", if *is_core { "cpus" } else { "cpumask" }));
            for file in
                format!("type={kind} {} {}", mask.unwrap_or_default(), driver.sysfs(self.version))
                    .split_whitespace()
            {
                let (path, text) = file.split_once('=').unwrap();
                let path = devices.path().join(name).join(path);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, format!("{text}\n")).unwrap();
            }
        }
        let (major, minor) = self.version;
        let processor = Processor::from_cpuinfo(&self.model.cpuinfo);
        let host = Host {
            pmus: Pmu::read_all(devices.path()),
            processor,
            branch_unit: BranchUnit::from_cpuinfo(&self.model.cpuinfo),
            architecture: if processor.is_arm() { "aarch64" } else { "x86_64" }.into(),
            kernel: format!("{major}.{minor}.0"),
            cpus: Self::CPUS.parse().unwrap(),
            page_size: 4096,
            features: Features {
                exact_loss: self.version >= (6, 0),
                inherited_reads: self.version >= (6, 12),
                cgroup_switches: self.version >= (5, 13),
                page_sizes: self.version >= (5, 11),
                weight_parts: self.version >= (5, 12),
            },
            privileges: Privileges { profile: true, ..Privileges::default() },
            max_sample_rate: 100_000,
            max_stack: 127,
            max_descriptors: 1 << 20,
            ..Host::default()
        };
        host.with_capacities(self)
    }

    /// The same kernel, once these host-wide groups run too.
    pub fn with_running(&self, leaders: &[Event]) -> Self {
        let (mut pinned, mut flexible) = (self.pinned.clone(), self.flexible.clone());
        for leader in leaders {
            let group = leader.group.borrow();
            let class =
                if group[0].attr.flags.contains(A::PINNED) { &mut pinned } else { &mut flexible };
            class.extend(group.iter().map(|member| (leader.cpu, member.clone())));
        }
        Self { pinned, flexible, ..*self }
    }

    fn init_on(unit: &Unit, request: &Request<'_>) -> Result<Counter, Errno> {
        let (choices, meaning) = unit.driver.init(request)?;
        Ok(Counter { attr: request.attr.clone(), pmu: Some(unit.name.into()), choices, meaning })
    }

    fn unit_for(&self, attr: &Attr, cpu: CpuId) -> Result<&Unit, Errno> {
        let mut units = self.model.units.iter().filter(|unit| unit.has(cpu));
        let found = match (attr.pmu, (attr.config[0] >> 32) as u32) {
            (PmuType::HARDWARE | PmuType::HW_CACHE, 0) => units.find(|unit| unit.is_core),
            (PmuType::HARDWARE | PmuType::HW_CACHE, kind) => units.find(|unit| {
                unit.kind == kind && self.version >= unit.driver.extended_types_from()
            }),
            (PmuType(kind), _) => units.find(|unit| unit.kind == kind),
        };
        found.ok_or(Errno::NOENT)
    }

    fn init(&self, request: &Request<'_>, cpu: CpuId) -> Result<Counter, Errno> {
        let Request { attr, group, version, .. } = *request;
        let is_led_wrongly = !group.is_empty() && attr.flags.intersects(A::PINNED | A::EXCLUSIVE);
        let is_read_too_early =
            attr.flags.contains(A::INHERIT) && attr.fields.contains(F::READ) && version < (6, 12);
        let differs = group.first().is_some_and(|it| {
            (it.attr.flags ^ attr.flags).contains(A::INHERIT) || it.attr.clock != attr.clock
        });
        if is_led_wrongly || is_read_too_early || differs {
            return Err(Errno::INVAL);
        }
        if attr.pmu == PmuType::SOFTWARE {
            return Ok(Counter {
                attr: attr.clone(),
                pmu: None,
                choices: None,
                meaning: "software",
            });
        }

        let mut unit = self.unit_for(attr, cpu)?;
        let mut attr = attr.clone();
        if matches!(attr.pmu, PmuType::HARDWARE | PmuType::HW_CACHE) {
            attr.config[0] &= u64::from(u32::MAX);
        }
        if let Some((name, config)) = unit.driver.forwards(&attr) {
            unit = self.model.units.iter().find(|unit| unit.name == name).unwrap();
            attr = Attr { pmu: PmuType(unit.kind), config: [config, 0, 0, 0, 0], ..attr };
        }
        let counter = Self::init_on(unit, &Request { attr: &attr, ..*request })?;

        // The check is against an empty PMU.
        let is_skipped = |place, it: &Counter| {
            place == 0 && unit.driver.skips_disabled_leader() && it.attr.flags.contains(A::DISABLED)
        };
        let checked = group
            .iter()
            .enumerate()
            .filter(|(place, it)| !is_skipped(*place, it))
            .map(|(_, it)| it);
        let spans_pmus = group.iter().any(|it| it.pmu.is_some() && it.pmu != counter.pmu);
        if spans_pmus || !fit_together(checked.chain([&counter]), &counter.pmu) {
            return Err(Errno::INVAL);
        }
        Ok(counter)
    }
}

impl Opener for Kernel<'_> {
    type Event = Event;

    fn open(
        &self,
        attr: &Attr,
        scope: Scope<'_>,
        cpu: CpuId,
        leader: Option<&Event>,
    ) -> io::Result<Event> {
        let group = leader.map(|leader| leader.group.borrow().clone()).unwrap_or_default();
        let request = Request {
            attr,
            group: &group,
            is_host_wide: matches!(scope, Scope::Host),
            version: self.version,
        };
        let counter = self.init(&request, cpu)?;
        if let Some(leader) = leader {
            leader.group.borrow_mut().push(counter.clone());
        }
        Ok(Event {
            group: RefCell::new(vec![counter]),
            cpu,
            is_of_thread: matches!(scope, Scope::Thread(_)),
        })
    }

    /// A CPU's groups that are not pinned take turns with each other, and all come before a thread's.
    fn gets_a_turn(&self, leader: &Event) -> bool {
        let group = leader.group.borrow();
        let earlier =
            self.pinned.iter().chain(self.flexible.iter().filter(|_| leader.is_of_thread));
        let earlier = earlier.filter(|(cpu, _)| *cpu == leader.cpu).map(|(_, counter)| counter);
        group.iter().all(|member| fit_together(earlier.clone().chain(group.iter()), &member.pmu))
    }
}

/// perf's generic hardware events, by number.
pub fn generic(config: u64) -> &'static str {
    let names = [
        "cycles",
        "instructions",
        "cache-references",
        "cache-misses",
        "branches",
        "branch-misses",
        "bus-cycles",
    ];
    let more = ["stalled-cycles-frontend", "stalled-cycles-backend", "ref-cycles"];
    names.into_iter().chain(more).nth(config as usize).unwrap()
}

pub fn lowest(counters: u32) -> u64 {
    (1 << counters) - 1
}

pub fn fixed(number: u32) -> u64 {
    1 << (32 + number)
}

//! The hosts that fleets have.

use crate::amd::{IbsOp, Zen};
use crate::arm::{PmuV3, Spe};
use crate::intel::Design::{self, Crestmont, GoldenCove, Gracemont, IceLake, RedwoodCove, Skylake};
use crate::intel::Intel;
use crate::kernel::{Driver, Kernel, Unit, Version};

const KERNELS: [Version; 4] = [(5, 10), (6, 1), (6, 12), (7, 3)];

pub struct Model {
    pub name: &'static str,
    /// The first of the kernels that knows it.
    pub from: Version,
    pub cpuinfo: String,
    pub units: Vec<Unit>,
    pub has_watchdog: bool,
    pub has_top_down: bool,
}

impl Model {
    pub fn kernels(&self) -> impl Iterator<Item = Kernel<'_>> {
        KERNELS
            .into_iter()
            .filter(|version| *version >= self.from)
            .map(|version| Kernel::boot(self, version))
    }

    pub fn has(&self, unit: &str) -> bool {
        self.units.iter().any(|it| it.name.starts_with(unit))
    }

    pub fn is_intel(&self) -> bool {
        self.cpuinfo.contains("GenuineIntel")
    }
}

fn core(
    name: &'static str,
    kind: u32,
    cpus: Option<&'static str>,
    driver: impl Driver + 'static,
) -> Unit {
    Unit { name, kind, cpus, is_core: true, driver: Box::new(driver) }
}

/// One design, or those of the P-cores and the E-cores, each with its code for taken branches.
fn intel(name: &'static str, from: Version, model: u32, cores: &[(Design, u64)]) -> Model {
    let driver = |(design, taken_branches)| Intel {
        design,
        taken_branches,
        has_branch_counters: matches!(model, 0xaf | 0xcc),
    };
    let units = match *cores {
        [big, small] => vec![
            core("cpu_core", 4, Some("0-1"), driver(big)),
            core("cpu_atom", 10, Some("2-3"), driver(small)),
        ],
        _ => vec![core("cpu", 4, None, driver(cores[0]))],
    };
    let cpuinfo = format!("vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: {model}\n");
    Model { name, from, cpuinfo, units, has_watchdog: true, has_top_down: true }
}

fn zen(name: &'static str, from: Version, generation: u32, (family, model): (u32, u32)) -> Model {
    let flag = ["", "brs", "amd_lbr_v2", "amd_lbr_v2"][generation as usize - 2];
    let ibs =
        Unit { name: "ibs_op", kind: 11, cpus: None, is_core: false, driver: Box::new(IbsOp) };
    Model {
        name,
        from,
        cpuinfo: format!(
            "vendor_id\t: AuthenticAMD\ncpu family\t: {family}\nmodel\t\t: {model}\nflags\t\t: fpu ibs {flag}\n"
        ),
        units: vec![core("cpu", 4, None, Zen(generation)), ibs],
        has_watchdog: true,
        has_top_down: generation >= 4,
    }
}

fn arm(name: &'static str, part: u32, pmu: PmuV3) -> Model {
    Model {
        name,
        from: KERNELS[0],
        cpuinfo: format!(
            "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {part:#x}\nCPU revision\t: 1\n"
        ),
        has_top_down: pmu.slots.is_some(),
        units: vec![core("armv8_pmuv3_0", 8, Some(Kernel::CPUS), pmu)],
        has_watchdog: false,
    }
}

fn arm_metal(name: &'static str, part: u32, slots: Option<u32>) -> Model {
    let mut model = arm(name, part, PmuV3 { general: 6, slots });
    model.units.push(Unit {
        name: "arm_spe_0",
        kind: 9,
        cpus: Some(Kernel::CPUS),
        is_core: false,
        driver: Box::new(Spe),
    });
    model
}

pub fn all() -> Vec<Model> {
    let [v5_10, v6_1, v6_12, v7_3] = KERNELS;
    let plain = || PmuV3 { general: 6, slots: None };
    let big_little = vec![
        core("armv8_cortex_a55", 8, Some("0-1"), plain()),
        core("armv8_cortex_a76", 9, Some("2-3"), plain()),
    ];
    vec![
        intel("Skylake-SP", v5_10, 0x55, &[(Skylake, 0x20c4)]),
        intel("Ice Lake-SP", v5_10, 0x6a, &[(IceLake, 0x20c4)]),
        intel("Sapphire Rapids", v6_1, 0x8f, &[(GoldenCove, 0x20c4)]),
        intel("Emerald Rapids", v6_12, 0xcf, &[(GoldenCove, 0x20c4)]),
        intel("Granite Rapids", v6_12, 0xad, &[(RedwoodCove, 0x20c4)]),
        intel("Sierra Forest", v6_12, 0xaf, &[(Crestmont, 0xc0c4)]),
        intel("Alder Lake", v6_1, 0x97, &[(GoldenCove, 0x20c4), (Gracemont, 0xc0c4)]),
        intel("Meteor Lake", v6_12, 0xaa, &[(RedwoodCove, 0x20c4), (Crestmont, 0xc0c4)]),
        intel("Panther Lake", v7_3, 0xcc, &[(RedwoodCove, 0xfbc4), (Crestmont, 0xfbc4)]),
        intel("A later Intel", v7_3, 0xfe, &[(RedwoodCove, 0x77c4)]),
        zen("Zen 2", v5_10, 2, (0x17, 0x31)),
        zen("Zen 3", v5_10, 3, (0x19, 0x01)),
        zen("Zen 4", v6_1, 4, (0x19, 0x11)),
        zen("Zen 5", v6_12, 5, (0x1a, 0x02)),
        arm_metal("Graviton 2", 0xd0c, None),
        arm_metal("Graviton 3", 0xd40, Some(8)),
        Model { has_watchdog: true, ..arm_metal("Graviton 4, pseudo-NMI", 0xd4f, Some(8)) },
        arm_metal("Neoverse N2", 0xd49, Some(5)),
        arm("Small Graviton 2 VM", 0xd0c, PmuV3 { general: 2, slots: None }),
        arm("Small Graviton 3 VM", 0xd40, PmuV3 { general: 2, slots: Some(8) }),
        Model { units: big_little, ..arm("big.LITTLE", 0xd05, plain()) },
    ]
}

pub fn named(name: &str) -> Model {
    all().into_iter().find(|model| model.name == name).unwrap()
}

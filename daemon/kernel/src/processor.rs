//! Which model of CPU the host has, where sysfs does not say what its events mean.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Processor {
    Intel {
        family: u32,
        model: u32,
    },
    Amd {
        family: u32,
        model: u32,
    },
    /// The parts of its MIDR. Arm calls it `r{variant}p{revision}`.
    Arm {
        implementer: u32,
        part: u32,
        variant: u32,
        revision: u32,
    },
    #[default]
    Unknown,
}

/// The value in the first line of `/proc/cpuinfo` that has this key.
fn field<'a>(cpuinfo: &'a str, key: &str) -> Option<&'a str> {
    let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
}

impl Processor {
    /// That of the first CPU.
    pub fn from_cpuinfo(cpuinfo: &str) -> Self {
        let number = |key| u32::try_from(crate::parse_number(field(cpuinfo, key)?)?).ok();
        let known = || {
            Some(match field(cpuinfo, "vendor_id") {
                Some("GenuineIntel") => {
                    Self::Intel { family: number("cpu family")?, model: number("model")? }
                }
                Some("AuthenticAMD") => {
                    Self::Amd { family: number("cpu family")?, model: number("model")? }
                }
                _ => Self::Arm {
                    implementer: number("CPU implementer")?,
                    part: number("CPU part")?,
                    variant: number("CPU variant")?,
                    revision: number("CPU revision")?,
                },
            })
        };
        known().unwrap_or_default()
    }

    pub fn is_arm(self) -> bool {
        matches!(self, Self::Arm { .. })
    }

    /// The cache that `cache-references` and `cache-misses` count.
    pub fn generic_cache(self) -> Option<&'static str> {
        match self {
            Self::Intel { .. } => Some("the last-level cache"),
            Self::Amd { .. } => Some("the L2 cache"),
            Self::Arm { .. } => Some("the L1 data cache"),
            Self::Unknown => None,
        }
    }
}

/// The same for CPUs whose events mean the same.
impl fmt::Display for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Intel { family, model } => write!(f, "Intel family {family} model {model:#x}"),
            Self::Amd { family, model } => write!(f, "AMD family {family:#x} model {model:#x}"),
            Self::Arm { implementer, part, .. } => {
                write!(f, "Arm implementer {implementer:#x} part {part:#x}")
            }
            Self::Unknown => f.write_str("an unknown CPU"),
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
    pub fn from_cpuinfo(cpuinfo: &str) -> Self {
        let mut flags = field(cpuinfo, "flags").unwrap_or_default().split(' ');
        match flags.find(|flag| ["amd_lbr_v2", "brs"].contains(flag)) {
            Some("brs") => Self::AmdBrs,
            Some(_) => Self::AmdLbr,
            None if Processor::from_cpuinfo(cpuinfo).is_arm() => Self::ArmBrbe,
            None => Self::Lbr,
        }
    }
}

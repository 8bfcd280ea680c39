//! Performance monitoring units, as sysfs describes them.

use std::collections::BTreeMap;
use std::path::Path;

use cgperf_record::{BranchCounters, PmuType, Scale};

use crate::{CpuList, list_directory, read_value};

/// Which bits of which config word a term's value goes to, lowest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TermFormat {
    word: usize,
    bits: Vec<u32>,
}

impl TermFormat {
    /// Reads `config:0-7,32-35`.
    fn parse(text: &str) -> Option<Self> {
        let (word, bits) = text.trim().split_once(':')?;
        let bits: Vec<_> = bits.parse::<CpuList>().ok()?.iter().map(|bit| bit.0).collect();
        let fits = !bits.is_empty() && bits.iter().all(|&bit| bit < u64::BITS);
        fits.then_some(Self { word: config_word(word)?, bits })
    }

    pub fn maximum(&self) -> u64 {
        u64::MAX >> (64 - self.bits.len())
    }

    pub fn store(&self, value: u64, config: &mut [u64; 5]) {
        for (index, bit) in self.bits.iter().enumerate() {
            config[self.word] = config[self.word] & !(1 << bit) | (value >> index & 1) << bit;
        }
    }
}

/// The index of `config`, `config1` and so on.
pub(crate) fn config_word(name: &str) -> Option<usize> {
    ["config", "config1", "config2", "config3", "config4"].iter().position(|word| *word == name)
}

#[derive(Clone, Debug, Default)]
pub struct Pmu {
    pub name: String,
    pub kind: PmuType,
    /// It is the CPU's own, or that of one core type, and so takes `cycles` and the like.
    pub is_core: bool,
    /// It counts for a whole socket or device, which no cgroup owns.
    pub is_uncore: bool,
    /// `None` for every CPU.
    pub cpus: Option<CpuList>,
    pub formats: BTreeMap<String, TermFormat>,
    /// Event names in lower case, and the terms they stand for.
    pub aliases: BTreeMap<String, String>,
    /// For the aliases that have a scale or a unit.
    pub scales: BTreeMap<String, Scale>,
    pub caps: BTreeMap<String, String>,
}

impl Pmu {
    pub fn is_spe(&self) -> bool {
        self.name.starts_with("arm_spe")
    }

    /// AMD's instruction-based sampling, of operations or of fetches.
    pub fn is_ibs(&self) -> bool {
        self.name.starts_with("ibs_")
    }

    /// A capability that is a number, in decimal or hex.
    pub fn cap(&self, name: &str) -> Option<u64> {
        crate::parse_number(self.caps.get(name)?)
    }

    pub fn branch_counters(&self) -> Option<BranchCounters> {
        BranchCounters::from_caps(|name| self.caps.get(name))
    }

    pub fn records_branches(&self) -> bool {
        self.caps.get("branches").is_some_and(|depth| depth != "0")
            || self.branch_counters().is_some()
    }

    /// Reads a directory such as `/sys/bus/event_source/devices`.
    pub fn read_all(devices: &Path) -> Vec<Pmu> {
        list_directory(devices).into_iter().filter_map(|name| Self::read(devices, name)).collect()
    }

    fn read(devices: &Path, name: String) -> Option<Pmu> {
        let directory = devices.join(&name);
        let files = |subdirectory: &str| {
            let subdirectory = directory.join(subdirectory);
            // A dot marks a note on an alias, such as its unit.
            let names =
                list_directory(&subdirectory).into_iter().filter(|name| !name.contains('.'));
            names.filter_map(move |name| {
                Some((name.to_lowercase(), read_value::<String>(subdirectory.join(name))?))
            })
        };
        let cpus: Option<CpuList> = read_value(directory.join("cpus"));
        let per_cpu = ["arm_spe", "ibs_"].iter().any(|prefix| name.starts_with(prefix));
        let mask: Option<CpuList> = read_value(directory.join("cpumask"));
        let aliases: BTreeMap<_, _> = files("events").collect();
        let scale = |alias: &String| {
            let note = |ending| directory.join(format!("events/{alias}.{ending}"));
            let factor = read_value::<f64>(note("scale"))
                .filter(|factor| factor.is_normal() && *factor > 0.0);
            let unit = read_value::<String>(note("unit")).unwrap_or_default();
            (factor.is_some() || !unit.is_empty())
                .then(|| (alias.clone(), Scale::new(factor.unwrap_or(1.0), unit)))
        };
        Some(Pmu {
            kind: PmuType(read_value(directory.join("type"))?),
            is_core: name == "cpu" || cpus.is_some(),
            is_uncore: mask.is_some() && cpus.is_none() && !per_cpu,
            cpus: cpus.or(mask),
            formats: files("format")
                .filter_map(|(term, text)| Some((term, TermFormat::parse(&text)?)))
                .collect(),
            scales: aliases.keys().filter_map(scale).collect(),
            aliases,
            caps: files("caps").collect(),
            name,
        })
    }
}

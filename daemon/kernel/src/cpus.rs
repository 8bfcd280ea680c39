//! Sets of CPUs, in the kernel's `0-3,8` notation.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use cgperf_record::CpuId;

const MAX_CPU: u32 = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct CpuList(BTreeSet<CpuId>);

impl CpuList {
    /// For a thread's event that follows it to every CPU, which can count but cannot have a ring.
    pub fn any() -> Self {
        Self([CpuId(-1_i32 as u32)].into())
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = CpuId> + '_ {
        self.0.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// One more than the highest number.
    pub fn end(&self) -> usize {
        self.iter().last().map_or(0, |cpu| cpu.0 as usize + 1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, cpu: CpuId) -> bool {
        self.0.contains(&cpu)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }
}

impl FromIterator<CpuId> for CpuList {
    fn from_iter<T: IntoIterator<Item = CpuId>>(cpus: T) -> Self {
        Self(cpus.into_iter().collect())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("not a list of CPUs such as 0-3,8")]
pub struct NotACpuList;

impl FromStr for CpuList {
    type Err = NotACpuList;

    fn from_str(text: &str) -> Result<Self, NotACpuList> {
        let number = |text: &str| text.parse().ok().filter(|&cpu| cpu < MAX_CPU).ok_or(NotACpuList);
        let mut cpus = BTreeSet::new();
        for range in text.trim().split(',').filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend((number(first)?..=number(last)?).map(CpuId));
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::any() {
            return f.write_str("any");
        }
        let cpus: Vec<u32> = self.iter().map(|cpu| cpu.0).collect();
        let ranges = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            lone => lone.iter().map(u32::to_string).collect(),
        });
        f.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}

pub fn online_cpus() -> CpuList {
    crate::read_value("/sys/devices/system/cpu/online").unwrap_or_default()
}

/// With those that are offline.
pub fn present_cpus() -> CpuList {
    crate::read_value("/sys/devices/system/cpu/present").unwrap_or_else(online_cpus)
}

/// With those that could be plugged in.
pub fn possible_cpus() -> CpuList {
    crate::read_value("/sys/devices/system/cpu/possible").unwrap_or_else(online_cpus)
}

/// Each online CPU, with a number that changes when it has been offline in between.
pub fn cpu_incarnations() -> BTreeSet<(CpuId, u64)> {
    // The kernel removes this directory with the CPU, and makes a new one.
    let inode = |cpu: CpuId| {
        rustix::fs::stat(format!("/sys/devices/system/cpu/cpu{}/topology", cpu.0))
            .map_or(0, |stat| stat.st_ino)
    };
    online_cpus().iter().map(|cpu| (cpu, inode(cpu))).collect()
}

//! The kernel behind safe types that release on drop: perf events and their rings, PMUs, event
//! syntax, BPF and cgroups. All of the project's `unsafe` is here.

#![allow(unsafe_code)]

mod aux_ring;
pub mod bpf;
mod capacity;
pub mod cgroup;
mod cpus;
pub mod event;
mod extent;
mod host;
mod opener;
mod perf_event;
mod pmu;
mod process;
mod processor;
mod ring;
mod system_call;
mod topology;
mod tracefs;

pub use aux_ring::AuxRing;
pub use capacity::{Capacity, Need, fit_together};
pub use cpus::{CpuList, cpu_incarnations, online_cpus, possible_cpus, present_cpus};
pub use extent::place_on_disk;
pub use host::{Features, Host, Privileges};
pub use opener::{Opener, Refused, ThisKernel, Trials, open_group};
pub use perf_event::{CLOCK, PerfEvent, Scope, now};
pub use pmu::Pmu;
pub use process::{
    heap_in_use, may_enter_io_uring, raise_descriptor_limit, raise_locked_memory_limit,
    read_memory, release_free_memory, run_only_on, set_real_time, thread_cpu_time, thread_exists,
    tune_allocator,
};
pub use processor::{BranchUnit, Processor};
pub use ring::{Head, Ring};
pub use system_call::{Awaited, SystemCall};
pub use topology::cpu_model;
pub use tracefs::Tracefs;

use std::path::Path;
use std::str::FromStr;

/// The one value in a small sysfs, procfs or cgroupfs file.
fn read_value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The names in a directory, sorted; none if it cannot be read.
fn list_directory(path: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// In decimal, or in hex after `0x`.
fn parse_number(text: &str) -> Option<u64> {
    text.strip_prefix("0x").map_or(text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

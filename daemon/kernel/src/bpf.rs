//! `bpf(2)`: loading a sample filter, and the counter that it keeps.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::{CpuList, read_value};

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP: i32 = 1;
const PROGRAM_LOAD: i32 = 5;
const PER_CPU_ARRAY: u32 = 6;
const PERF_EVENT_PROGRAM: u32 = 7;
const NAME: [u8; 16] = *b"cgperf_filter\0\0\0";

// Each of these is the start of one arm of `union bpf_attr`, without padding.
#[repr(C)]
struct MapCreate {
    kind: u32,
    key_size: u32,
    value_size: u32,
    entries: u32,
}

#[repr(C)]
struct MapLookup {
    map: u64,
    key: *const u32,
    value: *mut u64,
}

#[repr(C)]
struct ProgramLoad {
    kind: u32,
    instruction_count: u32,
    instructions: *const [u8; 8],
    licence: *const libc::c_char,
    log_and_flags: [u64; 3],
    name: [u8; 16],
}

/// # Safety
///
/// `attr` must be the arm for `command`, with pointers that are valid for what the kernel does.
unsafe fn bpf<T>(command: i32, attr: &T) -> io::Result<i32> {
    // SAFETY: the kernel reads just `size_of::<T>()` bytes, and the caller vouches for the rest.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attr as *const T, size_of::<T>()) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// One 64-bit count that programs add to on each CPU.
#[derive(Debug)]
pub struct Counter {
    map: OwnedFd,
    possible_cpus: usize,
}

impl Counter {
    pub fn new() -> io::Result<Self> {
        let possible: CpuList = read_value("/sys/devices/system/cpu/possible")
            .ok_or_else(|| io::Error::other("sysfs does not list the possible CPUs"))?;
        let attr = MapCreate { kind: PER_CPU_ARRAY, key_size: 4, value_size: 8, entries: 1 };
        // SAFETY: the attr has no pointers, and the result is a descriptor that nothing else owns.
        let map = unsafe { OwnedFd::from_raw_fd(bpf(MAP_CREATE, &attr)?) };
        Ok(Self { map, possible_cpus: possible.len() })
    }

    /// For a program to refer to while it is loaded.
    pub fn descriptor(&self) -> i32 {
        self.map.as_raw_fd()
    }

    pub fn total(&self) -> io::Result<u64> {
        // A container can be shown fewer CPUs than the kernel writes values for.
        const MOST_CPUS: usize = 8192;
        let (key, mut values) = (0, vec![0; self.possible_cpus.max(MOST_CPUS)]);
        let attr =
            MapLookup { map: self.descriptor() as u64, key: &key, value: values.as_mut_ptr() };
        // SAFETY: the kernel reads one key, and writes one value for each possible CPU, of which
        // no kernel has more than `values` holds.
        unsafe { bpf(MAP_LOOKUP, &attr) }?;
        Ok(values.iter().sum())
    }
}

/// Has the verifier check a program for `PerfEvent::set_filter`.
pub fn load_filter(instructions: &[[u8; 8]]) -> io::Result<OwnedFd> {
    let attr = ProgramLoad {
        kind: PERF_EVENT_PROGRAM,
        instruction_count: u32::try_from(instructions.len()).map_err(io::Error::other)?,
        instructions: instructions.as_ptr(),
        // Only a program with a GPL-compatible licence may call a kernel function.
        licence: c"Dual MIT/GPL".as_ptr(),
        log_and_flags: [0; 3],
        name: NAME,
    };
    // SAFETY: the kernel only reads the instructions and the licence, which outlive the call, and
    // the result is a descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(PROGRAM_LOAD, &attr)?) })
}

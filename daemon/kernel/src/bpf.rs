//! `bpf(2)`: loading a sample filter, the counter that it keeps, and where programs are.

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
unsafe fn bpf<T>(command: i32, attr: *const T) -> io::Result<i32> {
    // SAFETY: the kernel reads just `size_of::<T>()` bytes, and the caller vouches for the rest.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attr, size_of::<T>()) } {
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

/// One function of a loaded program, under the name that kallsyms would give it.
#[derive(Clone, Debug)]
pub struct LoadedCode {
    pub addresses: std::ops::Range<u64>,
    pub name: String,
}

fn code_of(id: u32) -> io::Result<Vec<LoadedCode>> {
    const OPEN_BY_ID: i32 = 13;
    const DESCRIBE: i32 = 15;
    const MAX_FUNCTIONS: usize = 256;
    // SAFETY: the attr is an id, and the result is a descriptor that nothing else owns.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(OPEN_BY_ID, &[id, 0, 0])?) };
    let (mut starts, mut sizes, mut info) =
        ([0_u64; MAX_FUNCTIONS], [0_u32; MAX_FUNCTIONS], [0_u64; 16]);
    // The words of `bpf_prog_info` that count and point to the two arrays.
    info[13..].copy_from_slice(&[
        MAX_FUNCTIONS as u64 * (1 | 1 << 32),
        starts.as_mut_ptr() as u64,
        sizes.as_mut_ptr() as u64,
    ]);
    let mut attr =
        [program.as_raw_fd() as u64 | (size_of_val(&info) as u64) << 32, info.as_mut_ptr() as u64];
    // SAFETY: the kernel writes to the attr, to `info` up to its stated size, and to the arrays up
    // to their stated counts. All outlive the call.
    unsafe { bpf(DESCRIBE, &raw mut attr) }?;
    let name = [info[8].to_le_bytes(), info[9].to_le_bytes()].concat();
    let name = String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default());
    let name =
        format!("bpf_prog_{:016x}_{name}", info[1].swap_bytes()).trim_end_matches('_').to_owned();
    let functions = starts.into_iter().zip(sizes).filter(|&(start, _)| start != 0);
    Ok(functions
        .map(|(start, size)| LoadedCode {
            addresses: start..start + u64::from(size),
            name: name.clone(),
        })
        .collect())
}

/// Empty without CAP_SYS_ADMIN. kallsyms has no sizes, and so cannot say where a program ends.
pub fn loaded_code() -> Vec<LoadedCode> {
    const NEXT_ID: i32 = 11;
    let next = |&id: &u32| {
        let mut attr = [id, 0];
        // SAFETY: the kernel writes the next id into the attr, which outlives the call.
        unsafe { bpf(NEXT_ID, &raw mut attr) }.ok().map(|_| attr[1])
    };
    std::iter::successors(next(&0), next).filter_map(|id| code_of(id).ok()).flatten().collect()
}

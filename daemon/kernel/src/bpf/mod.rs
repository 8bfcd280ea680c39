//! `bpf(2)`: loading programs, their maps, and where programs are.

mod iterator;
mod listing;
mod maps;

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cgperf_bpf::{FUNCTION_TYPE, MAIN_TYPE, Program, function_types};

pub use iterator::TaskIterator;
pub use listing::{LoadedCode, loaded_code};
pub use maps::{Map, SharedArray};

const PROGRAM_LOAD: i32 = 5;
const BTF_LOAD: i32 = 18;
const NAME: [u8; 16] = *b"cgperf\0\0\0\0\0\0\0\0\0\0";

const SLEEPABLE: u32 = 1 << 4;
const ATTACH_TO_ITERATOR: u32 = 28;

#[derive(Clone, Copy, Debug)]
pub enum ProgramKind {
    /// For kprobes and uprobes.
    Probe,
    Tracepoint,
    PerfEvent,
    /// One that may sleep. It has the type id of the kernel's function for what it goes through.
    Iterator(u32),
}

impl ProgramKind {
    fn number(self) -> u32 {
        match self {
            Self::Probe => 2,
            Self::Tracepoint => 5,
            Self::PerfEvent => 7,
            Self::Iterator(_) => 26,
        }
    }
}

// Each of these is the start of one arm of `union bpf_attr`, without padding.
#[repr(C)]
struct ProgramLoad {
    kind: u32,
    instruction_count: u32,
    instructions: *const [u8; 8],
    licence: *const libc::c_char,
    log_level: u32,
    log_size: u32,
    log: *mut u8,
    version: u32,
    flags: u32,
    name: [u8; 16],
    device: u32,
    attach_type: u32,
    btf: u32,
    function_size: u32,
    functions: *const [u32; 2],
    function_count: u32,
    line_size: u32,
    lines: u64,
    line_count: u32,
    attach_id: u32,
}

#[repr(C)]
struct BtfLoad {
    bytes: *const u8,
    log: u64,
    size: u64,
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

fn load_function_types() -> io::Result<OwnedFd> {
    let types = function_types();
    let attr = BtfLoad { bytes: types.as_ptr(), log: 0, size: types.len() as u64 };
    // SAFETY: the kernel only reads the types, which outlive the call, and the result is a
    // descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(BTF_LOAD, &attr)?) })
}

/// The verifier explains itself in `log`, unless that is empty.
fn load_with_log(kind: ProgramKind, program: &Program, log: &mut [u8]) -> io::Result<OwnedFd> {
    let types = load_function_types()?;
    let others = program.functions.iter().map(|&start| [start, FUNCTION_TYPE]);
    let functions: Vec<_> = [[0, MAIN_TYPE]].into_iter().chain(others).collect();
    let (flags, attach_type, attach_id) = match kind {
        ProgramKind::Iterator(id) => (SLEEPABLE, ATTACH_TO_ITERATOR, id),
        _ => (0, 0, 0),
    };
    let attr = ProgramLoad {
        kind: kind.number(),
        instruction_count: u32::try_from(program.instructions.len()).map_err(io::Error::other)?,
        instructions: program.instructions.as_ptr(),
        // Only a program with a GPL-compatible licence may read memory or call a kernel function.
        licence: c"Dual MIT/GPL".as_ptr(),
        log_level: (!log.is_empty()).into(),
        log_size: log.len() as u32,
        log: if log.is_empty() { std::ptr::null_mut() } else { log.as_mut_ptr() },
        version: 0,
        flags,
        name: NAME,
        device: 0,
        attach_type,
        btf: types.as_raw_fd() as u32,
        function_size: size_of::<[u32; 2]>() as u32,
        functions: functions.as_ptr(),
        function_count: functions.len() as u32,
        line_size: 0,
        lines: 0,
        line_count: 0,
        attach_id,
    };
    // SAFETY: the kernel writes only to the log, within its size. All that is pointed to outlives
    // the call, and the result is a descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(PROGRAM_LOAD, &attr)?) })
}

/// Has the verifier check a program. An error has its last words.
pub fn load_program(kind: ProgramKind, program: &Program) -> io::Result<OwnedFd> {
    load_with_log(kind, program, &mut []).or_else(|error| {
        let mut log = vec![0; 1 << 20];
        load_with_log(kind, program, &mut log).map_err(|_| {
            let log = String::from_utf8_lossy(&log);
            let lines = log.trim_end_matches('\0').lines();
            match lines.rev().find(|line| !line.starts_with("processed ") && !line.is_empty()) {
                Some(last) => io::Error::new(error.kind(), format!("{error}: {last}")),
                None => error,
            }
        })
    })
}

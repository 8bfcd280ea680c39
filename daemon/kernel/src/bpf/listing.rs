//! Where the host's loaded programs are.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::bpf;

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

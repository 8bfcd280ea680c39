//! perf.data in pipe mode, assembled by hand, for hardware that this machine may lack.

use crate::{binary, output_of, tool};

/// Where the workload is pretended to have been loaded.
const LOAD_ADDRESS: u64 = 0x5555_0000_0000;

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn record(kind: u64, misc: u64, body: &[u8]) -> Vec<u8> {
    [&(kind | misc << 32 | (body.len() as u64 + 8) << 48).to_le_bytes(), body].concat()
}

/// 100 equal samples of the workload at `ip`, with these branches. Addresses are the linker's.
pub fn branch_recording(branch_filter: u64, ip: u64, branches: &[(u64, u64)]) -> Option<Vec<u8>> {
    let program = binary("workload");
    let notes = output_of(tool("readelf")?.arg("-n").arg(&program));
    let build_id =
        hex::decode(notes.split_once("Build ID: ").unwrap().1.lines().next().unwrap()).unwrap();
    // cycles, with IP, TID and BRANCH_STACK, and build ids in mappings.
    let attr =
        bytes(&[128 << 32, 0, 1000, 0x803, 0, 1 << 34, 0, 0, 0, branch_filter, 0, 0, 0, 0, 0, 0]);
    let mut path = program.into_os_string().into_encoded_bytes();
    path.resize((path.len() + 1).next_multiple_of(8), 0);
    let mapping = [
        bytes(&[1 | 1 << 32, LOAD_ADDRESS, 1 << 20, 0]),
        vec![20, 0, 0, 0],
        build_id,
        bytes(&[5 | 2 << 32]),
        path,
    ]
    .concat();
    let entries =
        branches.iter().flat_map(|(from, to)| [LOAD_ADDRESS + from, LOAD_ADDRESS + to, 2]);
    let sample: Vec<_> = [LOAD_ADDRESS + ip, 1 | 1 << 32, branches.len() as u64]
        .into_iter()
        .chain(entries)
        .collect();
    Some(
        [
            b"PERFILE2".to_vec(),
            bytes(&[16]),
            record(64, 0, &attr),
            record(10, 2 | 1 << 14, &mapping),
            record(9, 2, &bytes(&sample)).repeat(100),
        ]
        .concat(),
    )
}

/// The workload's jumps and calls in one function, each as its address and its target's.
pub fn branches_in(function: &str) -> Option<Vec<(u64, u64)>> {
    let listing = output_of(
        tool("objdump")?
            .arg(format!("--disassemble={function}"))
            .arg("--no-show-raw-insn")
            .arg(binary("workload")),
    );
    let branch = |line: &str| {
        let [from, .., to, _] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        Some((
            u64::from_str_radix(from.strip_suffix(':')?, 16).ok()?,
            u64::from_str_radix(to, 16).ok()?,
        ))
    };
    Some(
        listing
            .lines()
            .filter(|line| line.ends_with('>') && !line.contains('#'))
            .filter_map(branch)
            .collect(),
    )
}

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

/// A file's start, up to a mapping of the workload by process 1.
fn preamble(attr: &[u64; 16]) -> Option<Vec<u8>> {
    let program = binary("workload");
    let notes = output_of(tool("readelf")?.arg("-n").arg(&program));
    let build_id =
        hex::decode(notes.split_once("Build ID: ").unwrap().1.lines().next().unwrap()).unwrap();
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
    Some(
        [
            b"PERFILE2".to_vec(),
            bytes(&[16]),
            record(64, 0, &bytes(attr)),
            record(10, 2 | 1 << 14, &mapping),
        ]
        .concat(),
    )
}

/// 100 equal samples of the workload at `ip`, with these branches. Addresses are the linker's.
pub fn branch_recording(branch_filter: u64, ip: u64, branches: &[(u64, u64)]) -> Option<Vec<u8>> {
    // cycles, with IP, TID and BRANCH_STACK, and build ids in mappings.
    let attr = [128 << 32, 0, 1000, 0x803, 0, 1 << 34, 0, 0, 0, branch_filter, 0, 0, 0, 0, 0, 0];
    let entries =
        branches.iter().flat_map(|(from, to)| [LOAD_ADDRESS + from, LOAD_ADDRESS + to, 2]);
    let sample: Vec<_> = [LOAD_ADDRESS + ip, 1 | 1 << 32, branches.len() as u64]
        .into_iter()
        .chain(entries)
        .collect();
    // The feature that names the architecture: its number, and a padded string with its length.
    let name = format!("{:\0<12}", std::env::consts::ARCH);
    let feature = [&bytes(&[6]), &12_u32.to_le_bytes()[..], name.as_bytes()].concat();
    let samples = record(9, 2, &bytes(&sample)).repeat(100);
    Some([preamble(&attr)?, record(80, 0, &feature), samples].concat())
}

/// Samples of `{cpu-clock,page-faults}:S` by one tid, each with these two running totals.
pub fn group_recording(is_inherited: bool, totals: &[[u64; 2]]) -> Vec<u8> {
    // IP, TID, READ and ID. The read has GROUP and ID.
    let attr = |config: u64, period: u64, id: u64| {
        let words =
            [1 | 64 << 32, config, period, 0x53, 0xc, u64::from(is_inherited) << 1, 0, 0, id];
        record(64, 0, &bytes(&words))
    };
    let sample = |&[clock, faults]: &[u64; 2]| {
        record(9, 2, &bytes(&[LOAD_ADDRESS, 1 | 1 << 32, 1, 2, clock, 1, faults, 2]))
    };
    let samples = totals.iter().flat_map(sample).collect();
    [b"PERFILE2".to_vec(), bytes(&[16]), attr(0, 1000, 1), attr(2, 0, 2), samples].concat()
}

/// A memory access by thread 1 or 2 of the workload. Addresses are the linker's.
pub struct SpeAccess {
    pub tid: u64,
    pub ip: u64,
    pub address: u64,
    /// Neoverse's code for where a load found its data; `None` for a store.
    pub source: Option<u64>,
    pub latency: u64,
}

pub fn spe_recording(accesses: &[SpeAccess]) -> Option<Vec<u8>> {
    const PMU: u64 = 8;
    const NEOVERSE_N1: u64 = 0x414f_d0c1;
    let packet = |header: u8, payload: u64| {
        [&[header], &payload.to_le_bytes()[..1 << (header >> 4 & 3)]].concat()
    };
    let packets = |it: &SpeAccess| {
        let source = it.source.map(|code| packet(0x43, code)).unwrap_or_default();
        [
            packet(0xb0, LOAD_ADDRESS + it.ip),
            packet(0x64, it.tid),
            packet(0x49, it.source.is_none().into()),
            packet(0x98, it.latency),
            packet(0xb2, LOAD_ADDRESS + it.address),
            source,
            vec![1],
        ]
        .concat()
    };
    let trace: Vec<_> = accesses.iter().flat_map(packets).collect();
    Some(
        [
            preamble(&[PMU | 128 << 32, 0, 1024, 0, 0, 1 << 34, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0])?,
            record(70, 0, &bytes(&[4, 2, 4, PMU, 1, 0, 0, 2, NEOVERSE_N1, PMU])),
            record(3, 0, &[&bytes(&[1 | 2 << 32])[..], b"second\0\0"].concat()),
            record(71, 0, &bytes(&[trace.len() as u64, 0, 0, 0, 0])),
            trace,
        ]
        .concat(),
    )
}

/// The linker's address for one of the workload's symbols.
pub fn address_of(symbol: &str) -> Option<u64> {
    let listing = output_of(tool("nm")?.arg(binary("workload")));
    u64::from_str_radix(
        &listing.lines().find(|line| line.ends_with(&format!(" {symbol}")))?[..16],
        16,
    )
    .ok()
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

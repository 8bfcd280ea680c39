//! What sysfs says of memory and of CPU models.

use std::path::Path;

use cgperf_record::spe::Midr;
use cgperf_record::{CpuId, NodeMap};

use crate::{list_directory, read_value};

/// The default where there is no such register.
pub fn cpu_model(cpu: CpuId) -> Midr {
    let text = read_value::<String>(format!(
        "/sys/devices/system/cpu/cpu{cpu}/regs/identification/midr_el1"
    ));
    text.and_then(|text| Midr::parse(&text)).unwrap_or_default()
}

pub fn nodes() -> NodeMap {
    let numbered = |directory: &Path, prefix: &str| -> Vec<u64> {
        list_directory(directory)
            .iter()
            .filter_map(|name| name.strip_prefix(prefix)?.parse().ok())
            .collect()
    };
    let directory = Path::new("/sys/devices/system/node");
    let block_bytes = read_value::<String>("/sys/devices/system/memory/block_size_bytes");
    match (
        &numbered(directory, "node")[..],
        block_bytes.and_then(|hex| u64::from_str_radix(&hex, 16).ok()),
    ) {
        (nodes @ ([] | [_]), _) => {
            NodeMap::new(u64::MAX, [(0, nodes.first().map_or(0, |&node| node as u32))])
        }
        (nodes, Some(block_bytes)) => {
            let blocks = |&node: &u64| {
                numbered(&directory.join(format!("node{node}")), "memory")
                    .into_iter()
                    .map(move |block| (block, node as u32))
            };
            NodeMap::new(block_bytes, nodes.iter().flat_map(blocks))
        }
        (_, None) => NodeMap::default(),
    }
}

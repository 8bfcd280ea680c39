//! The text of `/proc/PID/maps`.

use cgperf_record::{Address, FileOffset, Inode, Mapping, Pid, Tid};

use crate::{Layer, Region};

#[derive(Clone, Debug)]
pub struct Maps {
    pub pid: Pid,
    /// The thread through which it was read.
    pub tid: Tid,
    pub text: std::sync::Arc<Vec<u8>>,
}

impl Maps {
    pub fn regions(&self, layer: Layer) -> Vec<Region> {
        let lines = self.text.split(|&byte| byte == b'\n');
        lines
            .filter_map(|line| parse_maps_line(line, self.pid, self.tid))
            .filter(|mapping| mapping.executable == (layer == Layer::Code))
            .map(|mapping| Region::new(&mapping, None))
            .collect()
    }
}

/// Reads `start-end perms offset major:minor inode   path`.
pub fn parse_maps_line(line: &[u8], pid: Pid, tid: Tid) -> Option<Mapping<'_>> {
    let mut parts = line.splitn(6, |&byte| byte == b' ');
    let mut next = || std::str::from_utf8(parts.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = next()?.split_once('-')?;
    let permissions = next()?;
    let offset = hex(next()?)?;
    let (major, minor) = next()?.split_once(':')?;
    let number = next()?.parse().ok()?;
    let inode = Inode { major: hex(major)? as u32, minor: hex(minor)? as u32, number };
    Some(Mapping {
        pid,
        tid,
        start: Address(hex(start)?),
        length: hex(end)?.checked_sub(hex(start)?)?,
        offset: FileOffset(offset),
        executable: permissions.contains('x'),
        inode: (number != 0).then_some(inode),
        build_id: None,
        path: parts.next().unwrap_or_default().trim_ascii_start(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

        #[test]
        fn a_maps_line_round_trips(start: u32, length: u32, offset: u64, path in "/[ -~]{0,20}", junk in vec(any::<u8>(), 0..40)) {
            let line = format!("{start:x}-{:x} r-xp {offset:08x} fd:01 77      {path}", u64::from(start) + u64::from(length));
            let mapping = parse_maps_line(line.as_bytes(), Pid(1), Tid(1)).unwrap();
            prop_assert_eq!((mapping.start.0, mapping.length, mapping.offset.0, mapping.path), (start.into(), length.into(), offset, path.as_bytes()));
            prop_assert_eq!(parse_maps_line(&junk, Pid(1), Tid(1)), None);
        }
    }
}

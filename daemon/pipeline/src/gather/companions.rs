//! Pairs each sample with the companion that its program wrote just before it.
//!
//! Another event's pair can come in between, so there is one for each layout.

use cgperf_record::companion::{HEADER_BYTES, Part};

/// A buffer that a deep stack has made larger than this is not kept.
const USUAL_BYTES: usize = 64 << 10;
/// More than any program writes for one sample.
const MAX_BYTES: usize = 512 << 10;

#[derive(Clone, Debug, Default)]
struct Latest {
    /// They outlast their sample, since the next companion may repeat their end.
    bytes: Vec<u8>,
    is_waiting: bool,
}

/// Those of one ring.
#[derive(Clone, Debug, Default)]
pub struct Companions {
    by_layout: Vec<Latest>,
    position: u64,
}

impl Companions {
    pub fn of_one(layout: usize, bytes: Vec<u8>) -> Self {
        let mut by_layout = vec![Latest::default(); layout];
        by_layout.push(Latest { bytes, is_waiting: true });
        Self { by_layout, position: 0 }
    }

    pub fn add(&mut self, part: &Part<'_>) {
        if part.position != self.position.wrapping_add(part.bytes.len() as u64) {
            self.by_layout.clear();
        }
        self.position = part.position;
        let layout = part.layout as usize;
        self.by_layout.resize(self.by_layout.len().max(layout + 1), Latest::default());
        let Latest { bytes, is_waiting } = &mut self.by_layout[layout];
        if part.is_first {
            let replaced = bytes.len().checked_sub(part.repeated);
            *is_waiting = replaced.is_some();
            let Some(replaced) = replaced else { return bytes.clear() };
            let size = part.bytes.len() + part.repeated;
            bytes.resize(bytes.len().max(size), 0);
            bytes.copy_within(replaced..replaced + part.repeated, part.bytes.len());
            bytes[..part.bytes.len()].copy_from_slice(part.bytes);
            bytes.truncate(size);
            bytes.shrink_to(USUAL_BYTES);
        } else if *is_waiting && bytes.len() < MAX_BYTES {
            bytes.extend_from_slice(&part.bytes[HEADER_BYTES..]);
        }
    }

    #[inline]
    pub fn of(&self, layout: u32) -> Option<&[u8]> {
        self.by_layout.get(layout as usize).filter(|it| it.is_waiting).map(|it| &it.bytes[..])
    }

    /// Each serves one sample.
    #[inline]
    pub fn discard(&mut self, layout: u32) {
        if let Some(latest) = self.by_layout.get_mut(layout as usize) {
            latest.is_waiting = false;
        }
    }

    /// Their samples may be among those that were lost.
    pub fn after_loss(mut self) -> Self {
        self.by_layout.iter_mut().for_each(|latest| latest.is_waiting = false);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Ring {
        companions: Companions,
        position: u64,
    }

    impl Ring {
        /// Each record's header is of zeros.
        fn write(&mut self, layout: u32, is_first: bool, text: &str, repeated: usize) {
            let bytes = &[&[0; HEADER_BYTES], text.as_bytes()].concat();
            self.position += bytes.len() as u64;
            self.companions.add(&Part {
                is_first,
                layout,
                repeated,
                position: self.position,
                bytes,
            });
        }

        fn take(&mut self, layout: u32) -> Option<String> {
            let text = self
                .companions
                .of(layout)
                .map(|it| String::from_utf8_lossy(&it[HEADER_BYTES..]).into());
            self.companions.discard(layout);
            text
        }
    }

    fn ring() -> Ring {
        Ring { companions: Companions::default(), position: 0 }
    }

    #[test]
    fn pairs_can_nest_and_each_companion_serves_once() {
        let mut ring = ring();
        ring.write(0, true, "outer ", 0);
        ring.write(1, true, "inner", 0);
        assert_eq!([ring.take(1), ring.take(1)], [Some("inner".into()), None]);
        ring.write(0, false, "and more", 0);
        assert_eq!(ring.take(0).unwrap(), "outer and more");
    }

    #[test]
    fn a_repeated_end_outlasts_lost_samples_but_not_unread_companions() {
        let mut ring = ring();
        ring.write(0, true, "leaf main", 0);
        ring.companions = ring.companions.after_loss();
        assert_eq!(ring.take(0), None);
        ring.write(0, true, "a longer leaf", 5);
        assert_eq!(ring.take(0).unwrap(), "a longer leaf main");
        ring.write(0, true, "f", 5);
        assert_eq!(ring.take(0).unwrap(), "f main");
        ring.position += 100;
        ring.write(0, true, "g", 5);
        assert_eq!(ring.take(0), None);
    }
}

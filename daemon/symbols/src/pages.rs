//! Pages of machine code that were read lately, so that neighbouring addresses need no file.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use crate::FileKey;

/// Having another thread open the file costs far more than reading this much of it.
pub const PAGE_BYTES: u64 = 32 << 10;
const MAX_PAGES: usize = 128;
const UNUSED_TIME: Duration = Duration::from_secs(30);

struct Page {
    bytes: Arc<Vec<u8>>,
    used: Instant,
}

/// By file and page number. Files never share these, since nothing has compared their code.
#[derive(Default)]
pub struct Pages(HashMap<(FileKey, u64), Page>);

impl Pages {
    pub fn get(&mut self, file: &FileKey, number: u64, now: Instant) -> Option<Arc<Vec<u8>>> {
        let page = self.0.get_mut(&(file.clone(), number))?;
        page.used = now;
        Some(page.bytes.clone())
    }

    pub fn insert(&mut self, file: &FileKey, number: u64, bytes: Arc<Vec<u8>>, now: Instant) {
        if self.0.len() >= MAX_PAGES {
            let mut times: Vec<_> = self.0.values().map(|page| page.used).collect();
            let median = *times.select_nth_unstable(MAX_PAGES / 2).1;
            self.0.retain(|_, page| page.used > median);
        }
        self.0.insert((file.clone(), number), Page { bytes, used: now });
    }

    pub fn forget_unused(&mut self, now: Instant) {
        self.0.retain(|_, page| now.duration_since(page.used) < UNUSED_TIME);
    }

    pub fn bytes(&self) -> usize {
        self.0.values().map(|page| page.bytes.len()).sum()
    }
}

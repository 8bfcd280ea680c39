//! Keys that are worked out from others when asked for, so that rows need not store them.

use cgperf_record::DataSource;

use crate::{Key, Labels, Value};

const SMALLEST_PAGE: u64 = 4096;

type Describe = fn(DataSource) -> String;

const OF_DATA_SOURCE: [(&str, Describe); 7] = [
    ("mem_op", DataSource::operation),
    ("mem_lvl", DataSource::level),
    ("mem_snoop", DataSource::snoop),
    ("mem_dtlb", DataSource::tlb),
    ("mem_lock", DataSource::lock),
    ("mem_blk", DataSource::blocked),
    ("mem_hops", |source| source.hops().to_owned()),
];

const PAGES: [(&str, Key); 2] = [("page", Key::ADDRESS), ("phys_page", Key::PHYSICAL_ADDRESS)];

impl Key {
    /// The keys that a profile offers wherever it has this one.
    pub fn derived(&self) -> Vec<Key> {
        let pages = PAGES.into_iter().filter(|(_, source)| source == self).map(|(name, _)| name);
        let memory =
            OF_DATA_SOURCE.iter().filter(|_| *self == Key::DATA_SOURCE).map(|(name, _)| *name);
        pages.chain(memory).map(Key::fixed).collect()
    }
}

/// `None` for a key that is not derived, or whose source these labels lack.
pub(crate) fn value(key: &Key, labels: &Labels) -> Option<Value> {
    if let Some((_, source)) = PAGES.iter().find(|(name, _)| *name == key.as_ref()) {
        let size = match labels.get(&Key::DATA_PAGE_SIZE) {
            Some(&Value::Number(size)) if size.is_power_of_two() => size,
            _ => SMALLEST_PAGE,
        };
        return labels.get(source).map(|source| match source {
            Value::Address(address) => Value::Address(address & !(size - 1)),
            other => other.clone(),
        });
    }
    let (_, describe) = OF_DATA_SOURCE.iter().find(|(name, _)| *name == key.as_ref())?;
    labels.get(&Key::DATA_SOURCE).map(|source| match source {
        &Value::Number(word) => Value::Text(describe(DataSource(word)).into()),
        other => other.clone(),
    })
}

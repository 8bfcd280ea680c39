//! What one source of names has told, which outlives the containers for a while.

use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::names::{Container, Names};

/// How long a name outlives its container, for samples that are still in memory.
const AFTERLIFE: Duration = Duration::from_hours(1);
/// With more names than this, they last a minute.
const MANY: usize = 4096;

#[derive(Default)]
pub struct Remembered {
    pub names: Names,
    /// When each id was last known to exist.
    seen: HashMap<String, Instant>,
    pub last_answer: Names,
    pub is_down: bool,
}

impl Remembered {
    fn forget_old(&mut self) {
        let afterlife = if self.seen.len() > MANY { AFTERLIFE / 60 } else { AFTERLIFE };
        self.seen.retain(|_, last| last.elapsed() < afterlife);
        let Self { names, seen, last_answer, .. } = self;
        names.containers.retain(|id, _| seen.contains_key(id) || last_answer.has(id));
        names.pods.retain(|id, _| seen.contains_key(id) || last_answer.has(id));
    }

    /// With all that exists now. Returns whether anything changed.
    pub fn update(&mut self, found: Names) -> bool {
        if found == self.last_answer {
            return false;
        }
        let before = std::mem::replace(&mut self.last_answer, found.clone());
        let ids = before.containers.into_keys().chain(before.pods.into_keys());
        self.seen.extend(ids.map(|id| (id, Instant::now())));
        self.forget_old();
        self.names.containers.extend(found.containers);
        self.names.pods.extend(found.pods);
        true
    }

    /// For one that may be gone before the next answer. Returns whether that was news.
    pub fn add(&mut self, id: String, container: Container) -> bool {
        self.seen.insert(id.clone(), Instant::now());
        self.forget_old();
        self.names.containers.insert(id, container.clone()) != Some(container)
    }
}

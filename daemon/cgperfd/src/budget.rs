//! One budget for all of the daemon's memory. Whatever grows with the load holds a [`Share`] of it.
//!
//! A holder asks for its [`Share::room`] before it grows, and folds, drops or refuses when there is
//! none. Nothing is taken away from a holder, so everything recovers as soon as others let go.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;

use crate::config::Config;

const DEFAULT_LIMIT: usize = 768 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// The daemon's own code, and what it takes to start.
    Program,
    Processes,
    Rings,
    Symbols,
    /// Samples between the collectors and the workers.
    Batches,
    /// What sessions remember of the addresses that they have named.
    Names,
    Sums,
    /// Windows on their way to the disk.
    History,
    Streams,
    Queries,
}

impl Use {
    pub const ALL: [Self; 10] = [
        Self::Program,
        Self::Processes,
        Self::Rings,
        Self::Symbols,
        Self::Batches,
        Self::Names,
        Self::Sums,
        Self::History,
        Self::Streams,
        Self::Queries,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// For the sessions that the config declares, and what they depend on.
    Declared,
    Ordinary,
}

/// The config's limits, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimits {
    pub whole: usize,
    pub sums: usize,
    pub symbols: usize,
    /// What the declared sessions' sums may come to.
    pub declared_sums: usize,
}

impl MemoryLimits {
    /// `cgroup_limit` is that on the daemon itself, which also pays for page cache and kernel memory.
    pub fn of(config: &Config, cgroup_limit: Option<u64>) -> Self {
        let limits = &config.limits;
        let automatic =
            cgroup_limit.map_or(DEFAULT_LIMIT, |limit| DEFAULT_LIMIT.min(limit as usize / 4 * 3));
        Self {
            whole: limits.memory.map_or(automatic, |limit| limit.0 as usize),
            sums: limits.aggregate_memory.0 as usize,
            symbols: limits.symbol_memory.0 as usize,
            declared_sums: config.sessions.len().saturating_mul(limits.session_memory.0 as usize),
        }
    }

    /// No one use can starve the others.
    pub fn cap(&self, purpose: Use) -> usize {
        match purpose {
            Use::Program | Use::Processes | Use::Rings => self.whole,
            Use::Sums => self.sums.min(self.whole),
            Use::Symbols => self.symbols.min(self.whole / 3),
            Use::Batches | Use::Streams | Use::Queries => self.whole / 4,
            Use::Names | Use::History => self.whole / 8,
        }
    }

    /// A query needs room for a copy of them, and for its table.
    pub fn largest_sums(&self) -> usize {
        self.whole / 6
    }
}

struct State {
    limits: MemoryLimits,
    used: [usize; Use::ALL.len()],
    declared_sums: usize,
    /// What the process has beyond all shares.
    unexplained: usize,
}

impl State {
    fn used(&self, purpose: Use) -> usize {
        self.used[purpose as usize]
    }

    fn room(&self, purpose: Use, priority: Priority) -> usize {
        let MemoryLimits { whole, sums, declared_sums, .. } = self.limits;
        let for_declared =
            declared_sums.min(sums / 2).min(whole / 8).saturating_sub(self.declared_sums);
        let mut taken = self.used.iter().sum::<usize>() + self.unexplained;
        // For what is allocated before anyone has counted it.
        taken += whole / 8;
        if purpose != Use::Queries {
            taken += (whole / 8).saturating_sub(self.used(Use::Queries));
        }
        let mut capped = self.used(purpose);
        if priority == Priority::Ordinary {
            taken += for_declared;
            capped += match purpose {
                Use::Sums => for_declared,
                Use::Batches | Use::Names | Use::History if declared_sums > 0 => {
                    self.limits.cap(purpose) / 4
                }
                _ => 0,
            };
        }
        let room = whole.saturating_sub(taken).min(self.limits.cap(purpose).saturating_sub(capped));
        // Others may have taken it before the config declared anything.
        if (purpose, priority) == (Use::Sums, Priority::Declared) {
            room.max(for_declared)
        } else {
            room
        }
    }
}

pub struct Budget(Mutex<State>);

impl Budget {
    pub fn new(limits: MemoryLimits) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            limits,
            used: [0; Use::ALL.len()],
            declared_sums: 0,
            unexplained: 0,
        })))
    }

    pub fn limits(&self) -> MemoryLimits {
        self.0.lock().limits
    }

    pub fn set_limits(&self, limits: MemoryLimits) {
        self.0.lock().limits = limits;
    }

    pub fn share(self: &Arc<Self>, purpose: Use, priority: Priority) -> Share {
        Share { budget: self.clone(), purpose, priority, bytes: 0 }
    }

    pub fn used(&self, purpose: Use) -> usize {
        self.0.lock().used(purpose)
    }

    pub fn room(&self, purpose: Use, priority: Priority) -> usize {
        self.0.lock().room(purpose, priority)
    }

    /// Takes in what the process really has, rings included, so that estimates which fall short
    /// cannot carry it past the limit. Returns what no share explains.
    pub fn reconcile(&self, actual: usize) -> usize {
        let mut state = self.0.lock();
        state.unexplained = actual.saturating_sub(state.used.iter().sum());
        state.unexplained
    }

    /// The key that keeps sums from growing, with its value.
    pub fn limit_on_sums(&self, priority: Priority) -> String {
        let state = self.0.lock();
        let MemoryLimits { whole, sums, .. } = state.limits;
        let with_more_for_sums = State {
            limits: MemoryLimits { sums: whole, declared_sums: 0, ..state.limits },
            ..*state
        };
        if sums < whole
            && with_more_for_sums.room(Use::Sums, priority)
                > sums.saturating_sub(state.used(Use::Sums))
        {
            format!("limits.aggregate_memory, which is {}", ByteSize(sums as u64))
        } else {
            format!("limits.memory, which is {}", ByteSize(whole as u64))
        }
    }
}

/// It is given back when dropped.
pub struct Share {
    budget: Arc<Budget>,
    purpose: Use,
    priority: Priority,
    bytes: usize,
}

impl Share {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How much more it could have now.
    pub fn room(&self) -> usize {
        self.budget.room(self.purpose, self.priority)
    }

    fn record(&self, state: &mut State, bytes: usize) {
        state.used[self.purpose as usize] = state.used(self.purpose) - self.bytes + bytes;
        if (self.purpose, self.priority) == (Use::Sums, Priority::Declared) {
            state.declared_sums = state.declared_sums - self.bytes + bytes;
        }
    }

    /// For memory that is in use already, whether or not there was room.
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.record(&mut self.budget.0.lock(), bytes);
            self.bytes = bytes;
        }
    }

    pub fn try_grow(&mut self, more: usize) -> bool {
        let mut state = self.budget.0.lock();
        let has_room = more <= state.room(self.purpose, self.priority);
        if has_room {
            self.record(&mut state, self.bytes + more);
            self.bytes += more;
        }
        has_room
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}

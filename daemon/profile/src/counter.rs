//! What became of a session's samples. Each counter is declared here, and everything else follows
//! this table: sums, the history, `/metrics` and the client's footer. It also needs its field in the
//! API's `Accounting`, which a test checks.

use std::ops::{AddAssign, Index, IndexMut};

pub struct CounterFacts {
    /// Of its field in the API, and in stored histories.
    pub name: &'static str,
    /// Between `cgperf_` and `_total`.
    pub metric: &'static str,
    pub help: &'static str,
    /// Follows the number in a footer. Empty for one that is part of another, or only a bound.
    pub label: &'static str,
    /// Windows of history keep it.
    pub is_stored: bool,
    /// It has a series before anything has happened.
    pub is_shown_at_zero: bool,
}

macro_rules! counters {
    ($($counter:ident { $($field:ident: $value:expr),* $(,)? })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter { $($counter),* }

        impl Counter {
            /// In the order in which a footer has them.
            pub const ALL: &[Self] = &[$(Self::$counter),*];

            pub const fn facts(self) -> CounterFacts {
                match self { $(Self::$counter => CounterFacts { $($field: $value),* }),* }
            }
        }
    };
}

counters! {
    Lost {
        name: "lost",
        metric: "samples_lost",
        help: "Samples that did not fit in the session's own ring, or that the PMU's driver discarded.",
        label: "lost",
        is_stored: true,
        is_shown_at_zero: true,
    }
    SourceLost {
        name: "source_lost",
        metric: "source_lost",
        help: "Records that did not fit in a ring that the session shares, whichever cgroup's they were.",
        label: "lost on the shared ring",
        is_stored: true,
        is_shown_at_zero: true,
    }
    Filtered {
        name: "filtered",
        metric: "samples_filtered",
        help: "Samples that the filter rejected.",
        label: "filtered",
        is_stored: true,
        is_shown_at_zero: true,
    }
    Idle {
        name: "idle",
        metric: "samples_idle",
        help: "Samples of the idle loop, which the modifier I leaves out.",
        label: "idle",
        is_stored: true,
        is_shown_at_zero: false,
    }
    PmuThrottled {
        name: "pmu_throttled",
        metric: "pmu_throttled",
        help: "Times that the kernel paused an event for interrupting too often.",
        label: "throttled by the PMU",
        is_stored: true,
        is_shown_at_zero: true,
    }
    PmuDropped {
        name: "pmu_dropped",
        metric: "pmu_dropped",
        help: "Lost samples that the PMU's driver discarded.",
        label: "",
        is_stored: true,
        is_shown_at_zero: false,
    }
    StreamDropped {
        name: "stream_dropped",
        metric: "stream_dropped",
        help: "Samples that streams read too slowly to get.",
        label: "dropped by streams",
        is_stored: false,
        is_shown_at_zero: true,
    }
    Folded {
        name: "folded",
        metric: "samples_folded",
        help: "Samples kept with [other] for some key.",
        label: "folded into [other]",
        is_stored: true,
        is_shown_at_zero: true,
    }
    TruncatedStacks {
        name: "truncated_stacks",
        metric: "stacks_truncated",
        help: "Samples whose stack could not be unwound to its start.",
        label: "with truncated stacks",
        is_stored: true,
        is_shown_at_zero: false,
    }
    Uncopied {
        name: "uncopied",
        metric: "stacks_uncopied",
        help: "Kept samples whose stack was not copied, and so was walked by frame pointer.",
        label: "walked by frame pointer",
        is_stored: true,
        is_shown_at_zero: false,
    }
    Skipped {
        name: "skipped",
        metric: "samples_skipped",
        help: "Samples that the kernel dropped, since they interrupted other BPF work.",
        label: "skipped during other BPF work",
        is_stored: true,
        is_shown_at_zero: false,
    }
    SkippedAtMost {
        name: "skipped_at_most",
        metric: "samples_skipped_at_most",
        help: "A bound on such samples, for events of which the exact number cannot be known.",
        label: "",
        is_stored: true,
        is_shown_at_zero: false,
    }
    Foreign {
        name: "foreign",
        metric: "samples_foreign",
        help: "Samples from threads that had left the cgroup.",
        label: "from threads that left",
        is_stored: true,
        is_shown_at_zero: false,
    }
    Undecided {
        name: "undecided",
        metric: "samples_undecided",
        help: "Samples whose cgroup or user could not be learnt.",
        label: "of unknown cgroup or user",
        is_stored: true,
        is_shown_at_zero: false,
    }
    Malformed {
        name: "malformed",
        metric: "records_malformed",
        help: "Records that could not be decoded.",
        label: "malformed",
        is_stored: true,
        is_shown_at_zero: false,
    }
    AuxTruncated {
        name: "aux_truncated",
        metric: "aux_truncated",
        help: "Times that SPE found its ring full and stopped for a moment.",
        label: "overflows of SPE's ring",
        is_stored: true,
        is_shown_at_zero: false,
    }
    AuxCollisions {
        name: "aux_collisions",
        metric: "aux_collisions",
        help: "Stretches of SPE's output in which it skipped a sample.",
        label: "SPE collisions",
        is_stored: true,
        is_shown_at_zero: false,
    }
    AuxPartial {
        name: "aux_partial",
        metric: "aux_partial",
        help: "SPE records that were cut short.",
        label: "SPE records cut short",
        is_stored: true,
        is_shown_at_zero: false,
    }
    AuxUnknownPackets {
        name: "aux_unknown_packets",
        metric: "aux_unknown_packets",
        help: "SPE packets that the decoder skipped.",
        label: "unknown SPE packets",
        is_stored: false,
        is_shown_at_zero: false,
    }
    SidebandLost {
        name: "sideband_lost",
        metric: "sideband_lost",
        help: "Lost records of mappings, forks and the like.",
        label: "side-band records lost",
        is_stored: true,
        is_shown_at_zero: false,
    }
    ReadingsLost {
        name: "readings_lost",
        metric: "readings_lost",
        help: "Lost readings of counters at a context switch or timer.",
        label: "counter readings lost",
        is_stored: true,
        is_shown_at_zero: false,
    }
    LateThreads {
        name: "late_threads",
        metric: "late_threads",
        help: "Threads that ran in the cgroup for a moment before they were covered.",
        label: "threads covered late",
        is_stored: false,
        is_shown_at_zero: false,
    }
    SpoolDropped {
        name: "spool_dropped",
        metric: "spool_dropped",
        help: "Kept samples that are no longer on disk.",
        label: "no longer on disk",
        is_stored: false,
        is_shown_at_zero: false,
    }
    HistoryDropped {
        name: "history_dropped",
        metric: "history_dropped",
        help: "Kept samples whose window could not be written to the history.",
        label: "not written to the history",
        is_stored: true,
        is_shown_at_zero: true,
    }
}

impl Counter {
    pub const fn name(self) -> &'static str {
        self.facts().name
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters([u64; Counter::ALL.len()]);

impl Counters {
    pub fn of(counter: Counter, count: u64) -> Self {
        let mut counters = Self::default();
        counters[counter] = count;
        counters
    }

    /// A recording can claim any numbers, so this saturates.
    pub fn add(&mut self, counter: Counter, count: u64) {
        self[counter] = self[counter].saturating_add(count);
    }
}

impl Index<Counter> for Counters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Counters {
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        for &counter in Counter::ALL {
            self.add(counter, other[counter]);
        }
    }
}

//! Choosing among a profile's rows, and summing them.

mod grouping;
mod stacks;

use std::collections::BTreeSet;
use std::sync::Arc;

use cgperf_record::Detail;
use indexmap::{IndexMap, IndexSet};

use grouping::Grouping;
use stacks::Asker;
pub use stacks::{Pattern, Relatives, StackQuestion};

use crate::profile::StoredRow;
use crate::{Frame, Hasher, Key, Labels, Profile, Remarked, Remarks, Snapshot, Stack, Table, Text};

/// Whether a task's rows are wanted. `None` if that depends on a label that has been folded away.
pub type TaskTest = Arc<dyn Fn(&Labels) -> Option<bool> + Send + Sync>;

/// Asked now and then during a query. Once it says no, the query ends early, and its table is void.
pub type Proceeds = Arc<dyn Fn() -> bool + Send + Sync>;
const ROWS_BETWEEN_CHECKS: usize = 256;

/// The files whose inlined calls are to count as their callers, and whose source lines are left out.
#[derive(Clone, Debug, Default)]
pub enum SymbolsOnly {
    #[default]
    None,
    /// By name, without the directory.
    Files(BTreeSet<String>),
    All,
}

impl SymbolsOnly {
    pub fn covers_path(&self, path: &str) -> bool {
        match self {
            Self::None => false,
            Self::Files(names) => names.contains(crate::frame::file_name(path)),
            Self::All => !crate::FrameKind::of(path, false).is_application(),
        }
    }

    fn covers(&self, frame: &Frame) -> bool {
        (frame.dso.detail == Detail::Inlined || frame.source.is_some())
            && self.covers_path(&frame.dso.path)
    }
}

#[derive(Clone, Default)]
pub struct Query {
    pub keys: Vec<Key>,
    /// Where a key is of the code, each row also gets the total of the samples that have it
    /// anywhere on their stack, and those that are only ever callers get rows too.
    pub callers: bool,
    pub selects: Option<TaskTest>,
    pub symbols_only: SymbolsOnly,
    /// Waits of the kind `idle` are left out unless this says otherwise.
    pub shows_idle: bool,
    pub stacks: StackQuestion,
    /// A key whose numbers are summed, as a further column.
    pub summed: Option<Key>,
    pub proceeds: Option<Proceeds>,
}

impl Query {
    pub fn by(keys: &[Key]) -> Self {
        Self { keys: keys.to_vec(), ..Self::default() }
    }

    /// Passes the rows on for as long as the query is wanted.
    pub fn while_wanted<T>(&self, rows: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
        let is_wanted = |index: usize| {
            !index.is_multiple_of(ROWS_BETWEEN_CHECKS)
                || self.proceeds.as_ref().is_none_or(|it| it())
        };
        rows.enumerate().take_while(move |(index, _)| is_wanted(*index)).map(|(_, row)| row)
    }

    pub fn has_code(&self) -> bool {
        self.keys.iter().any(Key::is_of_code)
    }
}

/// The tasks that a query selects, and their stacks as it shows them. Each is worked out once.
struct Shown {
    /// By their places in the profile.
    tasks: Vec<Option<Option<bool>>>,
    stacks: Vec<Option<Stack>>,
    /// What is left of each, if the query asks about stacks.
    asked: Vec<Option<Option<Stack>>>,
    plain_frames: IndexMap<*const Frame, Arc<Frame>, Hasher>,
}

impl Shown {
    fn selects(&mut self, profile: &Profile, query: &Query, row: &StoredRow) -> Option<bool> {
        let task = &profile.labels[row.task as usize];
        let test = || match &query.selects {
            _ if !query.shows_idle && task.is_idle() => Some(false),
            Some(selects) => selects(task),
            None => Some(true),
        };
        *self.tasks[row.task as usize].get_or_insert_with(test)
    }

    fn show(&mut self, profile: &Profile, query: &Query, row: &StoredRow) -> &Stack {
        let stored = &profile.stacks[row.stack as usize];
        self.stacks[row.stack as usize].get_or_insert_with(|| {
            if !profile.has_late_names() && matches!(query.symbols_only, SymbolsOnly::None) {
                return stored.clone();
            }
            let mut frames = Vec::new();
            for frame in stored.frames().iter().flat_map(|frame| profile.named(frame)) {
                if !query.symbols_only.covers(frame) {
                    frames.push(frame.clone());
                } else if !frame.inlined {
                    let plain = self.plain_frames.entry(Arc::as_ptr(frame));
                    frames.push(plain.or_insert_with(|| frame.with_symbol_only().into()).clone());
                }
            }
            Stack::new(&frames)
        })
    }

    /// `None` for a row that is left out.
    fn stack_of(&self, row: &StoredRow) -> Option<&Stack> {
        let place = row.stack as usize;
        let stack = self.asked.get(place).map_or(Some(&self.stacks[place]), Option::as_ref)?;
        stack.as_ref().filter(|_| self.tasks[row.task as usize] == Some(Some(true)))
    }

    fn details(&self) -> BTreeSet<(Text, Detail)> {
        // Neighbouring frames are mostly of one file, which spares looking each up.
        let stacks = self.stacks.iter().flatten();
        let runs = stacks.flat_map(|stack| {
            stack.frames().chunk_by(|a, b| a.dso.detail == b.dso.detail && a.dso.path == b.dso.path)
        });
        let files = runs.map(|run| &run[0].dso).filter(|dso| dso.path.starts_with('/'));
        let distinct: IndexSet<_, Hasher> =
            files.map(|dso| (dso.file_name(), dso.detail)).collect();
        distinct.into_iter().map(|(name, detail)| (name.into(), detail)).collect()
    }
}

pub(crate) fn rises(now: &[u64], before: &[u64]) -> Vec<u64> {
    now.iter()
        .zip(before.iter().chain(std::iter::repeat(&0)))
        .map(|(now, before)| now.wrapping_sub(*before))
        .collect()
}

impl Profile {
    /// `sums` has each row's, since the snapshot.
    fn choose(&self, query: &Query, sums: &[u64], since: &Snapshot) -> (Shown, Remarks) {
        let mut shown = Shown {
            tasks: vec![None; self.labels.len()],
            stacks: vec![None; self.stacks.len()],
            asked: vec![None; if query.stacks.is_empty() { 0 } else { self.stacks.len() }],
            plain_frames: IndexMap::default(),
        };
        let mut asker = Asker::new(query);
        let (mut remarks, has_code) = (Remarks::default(), query.has_code());
        let rows = self
            .rows
            .iter()
            .zip(sums.chunks(self.stride()))
            .zip(rises(&self.folded, &since.folded));
        for ((row, sums), folded) in query.while_wanted(rows) {
            if sums.iter().all(|&sum| sum == 0) {
                continue;
            }
            match shown.selects(self, query, row) {
                None => remarks.unselectable += sums[0],
                Some(false) => {}
                Some(true) => {
                    let (task, stack) =
                        (&self.labels[row.task as usize], &shown.show(self, query, row).clone());
                    if let Some(asked) = shown.asked.get_mut(row.stack as usize) {
                        let is_kept = asked.get_or_insert_with(|| asker.ask(stack)).is_some();
                        asker.remark(stack, is_kept, sums[0], &mut remarks);
                        if !is_kept {
                            continue;
                        }
                    }
                    remarks.add(
                        &Remarked { task, stack, samples: sums[0], values: &sums[1..] },
                        self.events.iter(),
                        has_code,
                    );
                    remarks.folded += folded;
                }
            }
        }
        if has_code {
            remarks.details = shown.details();
        }
        (shown, remarks)
    }

    /// Sums what was added after `since`.
    pub fn query(&self, query: &Query, since: &Snapshot) -> Table {
        // What no access accounts for is left in its row.
        let (mut left, stride) = (rises(&self.sums, &since.rows), self.stride());
        let (shown, remarks) = self.choose(query, &left, since);
        let mut grouping = Grouping::new(self, &shown, query);
        if grouping.is_by_access() {
            let of_accesses = rises(&self.accesses.sums, &since.accesses);
            let accesses = self.accesses.stored.iter().zip(of_accesses.chunks(stride));
            for (access, sums) in query.while_wanted(accesses) {
                let row = access.row as usize;
                for (left, sum) in left[row * stride..].iter_mut().zip(sums) {
                    *left = left.wrapping_sub(*sum);
                }
                grouping.add(&self.rows[row], Some(access), sums);
            }
        }
        for (row, sums) in query.while_wanted(self.rows.iter().zip(left.chunks(stride))) {
            grouping.add(row, None, sums);
        }
        Table { remarks, ..grouping.into_table(&query.keys) }
    }
}

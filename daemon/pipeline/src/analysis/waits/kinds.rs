//! The kind of each stack's waits, worked out once.

use std::sync::Arc;

use cgperf_profile::Stack;
use cgperf_profile::waits::{Verdict, classify};
use cgperf_record::census::Evidence;
use cgperf_record::{Pid, Tid, WaitKind};
use hashbrown::HashMap;

use crate::resolver::without_machinery;

const MAX_STACKS: usize = 4096;
const MAX_POOLS: usize = 4096;

/// The first few threads of one process that have had one stack.
type Members = Arc<parking_lot::Mutex<Vec<Tid>>>;

#[derive(Clone)]
pub struct Kind {
    usual: WaitKind,
    /// With how many members it takes. They may be found after this thread is.
    pool: Option<(Members, usize)>,
}

impl Kind {
    pub fn get(&self) -> WaitKind {
        let is_pool = self.pool.as_ref().is_some_and(|(all, least)| all.lock().len() >= *least);
        if is_pool { WaitKind::Idle } else { self.usual }
    }
}

#[derive(Clone, Default)]
pub struct Kinds {
    keeps_runtime_frames: bool,
    /// By the stack with a runtime's machinery, and what the system call says. Each has the stack to show.
    verdicts: HashMap<(Stack, Option<WaitKind>), (Verdict, Stack)>,
    pools: HashMap<(Pid, Stack), Members>,
}

impl Kinds {
    pub fn new(keeps_runtime_frames: bool) -> Self {
        Self { keeps_runtime_frames, ..Self::default() }
    }

    fn join_pool(&mut self, (pid, tid): (Pid, Tid), stack: &Stack, least: usize) -> Members {
        if self.pools.len() >= MAX_POOLS {
            self.pools.retain(|_, members| Arc::strong_count(members) > 1);
        }
        // The kernel's frames depend on how the wait went.
        let user: Vec<_> = stack.frames().iter().filter(|it| !it.is_kernel()).cloned().collect();
        let members = self.pools.entry((pid, Stack::new(&user))).or_default().clone();
        let mut all = members.lock();
        if all.len() < least && !all.contains(&tid) {
            all.push(tid);
        }
        drop(all);
        members
    }

    /// With the stack as it is to be shown.
    pub fn of(
        &mut self,
        thread: (Pid, Tid),
        stack: &Stack,
        evidence: Option<&Evidence>,
    ) -> (Kind, Stack) {
        if self.verdicts.len() >= MAX_STACKS {
            self.verdicts.clear();
        }
        let call = evidence.map(|it| it.kind);
        let (verdict, shown) = self.verdicts.entry((stack.clone(), call)).or_insert_with(|| {
            let shown =
                if self.keeps_runtime_frames { stack.clone() } else { without_machinery(stack) };
            (classify(stack.frames(), call), shown)
        });
        let (verdict, shown) = (*verdict, shown.clone());
        let kind = match evidence.filter(|it| it.is_certain) {
            Some(certain) => Kind { usual: certain.kind, pool: None },
            None => Kind {
                usual: verdict.kind,
                pool: verdict.pool_from.map(|least| (self.join_pool(thread, &shown, least), least)),
            },
        };
        (kind, shown)
    }

    pub fn bytes(&self) -> usize {
        512 * (self.verdicts.len() + self.pools.len())
    }
}

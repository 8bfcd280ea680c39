//! Labels and selectors for a session's own rows, which know only their cgroups and threads.

use std::sync::Arc;

use cgperf_history::Selector;
use cgperf_profile::{Key, Labels, Query, Table, TaskTest, Value};
use cgperf_proto as api;
use cgperf_record::{Pid, Tid};

use crate::auth::Caller;
use crate::discovery::Catalog;
use crate::error::{Cause, Error};
use crate::session::Session;
use crate::sessions::Sessions;

/// The samples that a query is about.
#[derive(Clone, Default)]
pub struct Selection {
    /// Already narrowed to the caller's cgroups.
    pub cgroups: Selector,
    pub process: Option<Pid>,
    pub thread: Option<Tid>,
}

impl Selection {
    pub fn of_cgroups(cgroups: Selector) -> Self {
        Self { cgroups, ..Self::default() }
    }

    /// Refuses a process or a thread, for data that has no pids.
    pub fn check_has_no_task(&self, why: &str) -> Result<(), Error> {
        let field = if self.process.is_some() { "process" } else { "thread" };
        let error = || {
            Cause::Precondition.at(
                field,
                format!(
                    "{why}; use --cgroup-of for its whole cgroup, or `perfctl record -p` or \
                     `perfctl stat -p` for it alone"
                ),
            )
        };
        (self.process.is_none() && self.thread.is_none()).then_some(()).ok_or_else(error)
    }

    /// `None` where it is everything.
    fn into_test(self, catalog: Arc<Catalog>) -> Option<TaskTest> {
        let ids =
            [self.process.map(|pid| (Key::PID, pid.0)), self.thread.map(|tid| (Key::TID, tid.0))];
        if self.cgroups.is_everything() && ids.iter().all(Option::is_none) {
            return None;
        }
        Some(Arc::new(move |task: &Labels| {
            let is_folded = |key: &Key| task.text(key.as_ref()) == Value::OTHER;
            if !self.cgroups.is_everything() {
                if is_folded(&Key::CGROUP) {
                    return None;
                }
                if !self.cgroups.matches(&labels_of(&catalog, task.get(&Key::CGROUP))) {
                    return Some(false);
                }
            }
            let has = |(key, id): &(Key, u32)| {
                (!is_folded(key)).then(|| task.get(key) == Some(&Value::Number((*id).into())))
            };
            ids.iter().flatten().try_fold(true, |all, id| Some(all && has(id)?))
        }))
    }
}

fn labels_of(catalog: &Catalog, cgroup: Option<&Value>) -> Labels {
    match cgroup {
        Some(Value::Text(path)) if path.starts_with('/') => catalog.labels_of(path),
        _ => Labels::default(),
    }
}

pub struct Narrowing {
    /// What to ask the session for.
    pub asked: Query,
    wanted: Vec<Key>,
    catalog: Arc<Catalog>,
    caller: Caller,
}

impl Narrowing {
    pub fn new(
        sessions: &Sessions,
        caller: &Caller,
        session: &Session,
        wanted: Query,
        mut selection: Selection,
    ) -> Result<Self, Error> {
        let (own, status) = (&session.own_keys, &session.published().session);
        let mut keys: Vec<_> =
            wanted.keys.iter().filter(|key| own.contains(key)).cloned().collect();
        caller.check_keys(&keys, &session.schema)?;
        caller.check_keys(wanted.summed.as_slice(), &session.schema)?;
        let is_of_branches = keys.contains(&Key::BRANCH) || keys.contains(&Key::BLOCK);
        if !wanted.stacks.is_empty()
            && (session.schema.counting || is_of_branches && wanted.stacks.relatives.is_some())
        {
            return Err(Cause::Invalid
                .at("stacks", "those rows have no stacks; ask a sampling session, by function"));
        }
        if session.schema.counting {
            selection.check_has_no_task("a counting session has no pids")?;
        }
        // A confined caller's selector passes all of a session that is within its reach.
        if caller.check_session(status).is_ok()
            && selection.cgroups.labels().count() == usize::from(caller.is_confined())
        {
            selection.cgroups = Selector::default();
        }
        if keys != wanted.keys && !keys.contains(&Key::CGROUP) {
            keys.push(Key::CGROUP);
        }
        if wanted.keys.contains(&Key::TIME) {
            return Err(
                Cause::Invalid.at("by", "each interval is one time already; leave out `time`")
            );
        }
        let selects = selection.into_test(sessions.env.catalog.clone());
        if wanted.keys.contains(&Key::SPE_EVENT) && selects.is_some() {
            return Err(Cause::Invalid.at(
                "target",
                "a record counts under several SPE events, so a part has no total; use --by \
                 cgroup,spe_event without a target",
            ));
        }
        Ok(Self {
            asked: Query { keys, selects, ..wanted.clone() },
            wanted: wanted.keys,
            catalog: sessions.env.catalog.clone(),
            caller: caller.clone(),
        })
    }

    pub fn merges(&self) -> bool {
        self.asked.keys != self.wanted
    }

    pub fn is_part(&self) -> bool {
        self.asked.selects.is_some() || !self.asked.stacks.is_empty()
    }

    pub fn apply(&self, (mut table, mut session): (Table, api::Session)) -> (Table, api::Session) {
        if self.merges() {
            let found = table.keys.clone();
            let added = found.iter().filter(|key| !self.asked.keys.contains(key));
            let keys: Vec<_> = self.wanted.iter().chain(added).cloned().collect();
            table.regroup(keys.clone(), |cells| {
                let cell = |key: &Key| cells.get(found.iter().position(|known| known == key)?);
                let labels = labels_of(&self.catalog, cell(&Key::CGROUP));
                let value = |key| cell(key).or(labels.get(key)).cloned().unwrap_or(Value::Absent);
                Some(keys.iter().map(value).collect())
            });
            table.sort(None);
        }
        super::fit_status_to_table(&table, &mut session, self.is_part());
        self.caller.mask_table(&mut table);
        (table, session)
    }
}

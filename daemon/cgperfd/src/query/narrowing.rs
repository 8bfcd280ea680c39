//! Labels and selectors for a session's own rows, which know only their cgroups.

use std::sync::Arc;

use cgperf_history::Selector;
use cgperf_profile::{Key, Labels, Table, Value};
use cgperf_proto as api;

use crate::access::Caller;
use crate::discovery::Catalog;
use crate::refusal::{Cause, Refusal};
use crate::session::{Registry, Session};

pub struct Narrowing {
    /// The keys to ask the session for.
    pub asked: Vec<Key>,
    wanted: Vec<Key>,
    selector: Selector,
    catalog: Arc<Catalog>,
    caller: Caller,
}

impl Narrowing {
    pub fn new(
        registry: &Registry,
        caller: &Caller,
        session: &Session,
        wanted: Vec<Key>,
        selector: Selector,
    ) -> Result<Self, Refusal> {
        let (own, status) = (session.own_keys(), &session.published().session);
        let mut asked: Vec<_> = wanted.iter().filter(|key| own.contains(key)).cloned().collect();
        caller.check_keys(&asked, &session.shape)?;
        // A confined caller's selector passes all of a session that is within its reach.
        let is_own = caller.check_session(status).is_ok()
            && selector.labels().count() == usize::from(caller.is_confined());
        let selector = if is_own { Selector::default() } else { selector };
        if (asked != wanted || !selector.is_everything()) && !asked.contains(&Key::CGROUP) {
            asked.push(Key::CGROUP);
        }
        if wanted.contains(&Key::TIME) {
            return Err(
                Cause::Invalid.at("by", "each interval is one time already; leave out `time`")
            );
        }
        if wanted.contains(&Key::SPE_EVENT) && !selector.is_everything() {
            return Err(Cause::Invalid.at("target", "a record counts under several SPE events, so a part has no total; use --by cgroup,spe_event without a target"));
        }
        Ok(Self {
            asked,
            wanted,
            selector,
            catalog: registry.catalog.clone(),
            caller: caller.clone(),
        })
    }

    pub fn merges(&self) -> bool {
        self.asked != self.wanted
    }

    pub fn apply(&self, (mut table, mut session): (Table, api::Session)) -> (Table, api::Session) {
        if self.merges() || !self.selector.is_everything() {
            let found = table.keys.clone();
            let keys: Vec<_> = self
                .wanted
                .iter()
                .chain(found.iter().filter(|key| !self.asked.contains(key)))
                .cloned()
                .collect();
            table.regroup(keys.clone(), |cells| {
                let cell = |key: &Key| cells.get(found.iter().position(|known| known == key)?);
                let labels = match cell(&Key::CGROUP) {
                    Some(Value::Text(path)) if path.starts_with('/') => {
                        self.catalog.labels_of(path)
                    }
                    _ => Labels::default(),
                };
                let value = |key| cell(key).or(labels.get(key)).cloned().unwrap_or(Value::Absent);
                self.selector.matches(&labels).then(|| keys.iter().map(value).collect())
            });
            table.sort(None);
        }
        if !self.selector.is_everything() {
            session.accounting.get_or_insert_default().samples = table.sum().samples;
            super::describe_part(&mut session);
        }
        self.caller.mask_table(&mut table);
        (table, session)
    }
}

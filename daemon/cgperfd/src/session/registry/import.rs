//! From a recording to a stopped session.

use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use cgperf_history::UnixMs;
use cgperf_proto::{self as api, FilterPlace, State};

use super::Registry;
use super::target::bind_filter;
use crate::access::Caller;
use crate::plan;
use crate::recording::Import;
use crate::refusal::Refusal;
use crate::session::outlets::Outlets;
use crate::session::{Session, Work};

impl Registry {
    pub fn import(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        filter: &str,
        (file, written): (&File, Option<SystemTime>),
        is_abandoned: impl Fn() -> bool,
    ) -> Result<api::Session, Refusal> {
        let config = self.config();
        self.check_aggregate_memory()?;
        let (filter, import) = (
            bind_filter(filter, "filter", false)?,
            Import::open(file, written, &self.host.refreshed(), &config.limits)?,
        );
        let shape = import.shape.clone();
        filter
            .iter()
            .try_for_each(|bound| plan::check_recorded_fields(&bound.filter, &shape, false))?;
        let filter_in =
            if filter.is_some() { FilterPlace::Daemon } else { FilterPlace::Unspecified };
        let imported =
            import.run(filter, &config, &self.disk, || is_abandoned() || self.is_closing())?;
        let read = shape.events.iter().enumerate().filter(|(index, _)| shape.is_read(*index));
        let unattributed = read
            .map(|(index, event)| {
                (event.name.to_string(), imported.digest.unattributed(index, None))
            })
            .collect();
        let _turn = self.machinery.lock();
        let status = api::Session {
            name: self.free_name(name)?,
            state: State::Stopped.into(),
            reason: imported.damage.unwrap_or("it was imported".into()),
            filter_in: filter_in.into(),
            elapsed_ns: imported.elapsed_ns,
            notes: imported.notes,
            accounting: Some(api::Accounting {
                lost: imported.lost,
                unattributed,
                ..api::Accounting::default()
            }),
            ..api::Session::default()
        };
        let work = Work::new(imported.digest, Outlets::with_spool(Some(imported.spool)), status);
        let session =
            Session::new(shape, &config, work, Arc::default(), (caller.clone(), UnixMs::now()));
        self.add(&session);
        cgperf_kernel::release_free_memory();
        Ok(session.published().session.clone())
    }
}

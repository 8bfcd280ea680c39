//! From a recording to a stopped session.

use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use cgperf_history::UnixMs;
use cgperf_proto::{self as api, FilterPlace, State};

use super::Registry;
use super::target::bind_filter;
use crate::auth::Caller;
use crate::error::Error;
use crate::plan;
use crate::session::{Session, Work};
use crate::sinks::Sinks;
use crate::sinks::recording::Import;

impl Registry {
    pub fn import(
        self: &Arc<Self>,
        caller: &Caller,
        name: &str,
        filter: &str,
        (file, written): (&File, Option<SystemTime>),
        is_abandoned: impl Fn() -> bool,
    ) -> Result<api::Session, Error> {
        let config = self.config();
        self.check_aggregate_memory()?;
        let (filter, import) = (
            bind_filter(filter, "filter", false)?,
            Import::open(file, written, &self.host.refreshed(), &config.limits)?,
        );
        let schema = import.schema.clone();
        filter
            .iter()
            .try_for_each(|bound| plan::check_recorded_fields(&bound.filter, &schema, false))?;
        let filter_in =
            if filter.is_some() { FilterPlace::Daemon } else { FilterPlace::Unspecified };
        let imported =
            import.run(filter, &config, &self.disk, || is_abandoned() || self.is_closing())?;
        let read = schema.events.iter().enumerate().filter(|(index, _)| schema.is_read(*index));
        let unattributed = read
            .map(|(index, event)| {
                (event.name.to_string(), imported.aggregator.unattributed(index, None))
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
        let work = Work::new(imported.aggregator, Sinks::with_spool(Some(imported.spool)), status);
        let session =
            Session::new(schema, &config, work, Arc::default(), (caller.clone(), UnixMs::now()));
        self.add(&session);
        cgperf_kernel::release_free_memory();
        Ok(session.published().session.clone())
    }
}

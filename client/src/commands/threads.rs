//! What each thread of a target is doing now.

use cgperf_profile::Table;
use cgperf_proto::{DumpThreadsRequest, SessionSpec};
use serde_json::json;

use super::listings;
use crate::failure::Failure;
use crate::fleet::{Absence, Daemon, Fleet};
use crate::render::print_json;
use crate::render::threads::Dump;
use crate::wire;

async fn dump(daemon: Daemon, target: &SessionSpec) -> Result<Dump, Failure> {
    let request = DumpThreadsRequest { target: Some(target.clone()) };
    let mut parts = daemon.rpc().dump_threads(request).await?.into_inner();
    let (mut table, mut notes) = (Table::default(), Vec::new());
    while let Some(part) = parts.message().await? {
        wire::append(&mut table, part.table.unwrap_or_default());
        notes.extend(part.notes);
    }
    Ok(Dump::new(&table, notes))
}

pub async fn threads(fleet: &Fleet, target: &SessionSpec, json: bool) -> Result<(), Failure> {
    let dumps = fleet.each(Absence::of(target), |daemon| dump(daemon, target)).await?;
    if !json {
        return listings::print_each(fleet, &dumps, false, Dump::print);
    }
    let notes: Vec<_> = dumps.iter().flat_map(|(_, dump)| &dump.notes).collect();
    let threads = listings::joined(fleet, &dumps, |dump| &dump.threads);
    Ok(print_json(&json!({"threads": threads, "notes": notes}))?)
}

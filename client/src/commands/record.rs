//! Start, wait, report, remove.

use cgperf_proto::SessionSpec;

use super::owned::{self, Interrupts, Progress};
use super::report::Report;
use crate::arguments::{Format, ReportOptions};
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render::tell;

/// Starts the session, and makes sure that the report can be had before anyone waits for it.
pub async fn begin(
    fleet: &Fleet,
    name: &str,
    mut spec: SessionSpec,
    report: &Report<'_>,
) -> Result<cgperf_proto::Session, Failure> {
    spec.keep_samples |= report.format == Format::PerfData;
    let session = owned::start(fleet, name, spec).await?;
    match report.check(fleet, &super::whole(&session.name)).await {
        Ok(()) => Ok(session),
        refused => {
            owned::remove_after(fleet, &session.name, refused.map(|()| session.clone())).await
        }
    }
}

/// A session whose report fails is kept, if its daemon will outlive this command.
pub async fn conclude(
    fleet: &Fleet,
    name: &str,
    report: Report<'_>,
    daemon_stays: bool,
) -> Result<(), Failure> {
    match report.write(fleet, &super::whole(name)).await {
        Err(failure @ Failure::Failed { .. }) if daemon_stays => {
            if fleet.get(name).await.is_ok() {
                tell(format_args!("The session is kept, for `perfctl report {name}`."));
            }
            Err(failure)
        }
        written => super::check_not_failed(&owned::remove_after(fleet, name, written).await?),
    }
}

pub async fn record(
    fleet: &Fleet,
    name: &str,
    spec: SessionSpec,
    options: &ReportOptions,
    json: bool,
) -> Result<(), Failure> {
    let (report, interrupts) = (Report::prepare(options, json)?, Interrupts::catch()?);
    let session = begin(fleet, name, spec, &report).await?;
    interrupts.stop(fleet, &session.name);
    let progress = Progress::of(&session, "Ctrl-C ends");
    fleet.wait(&session.name, true).await?;
    drop(progress);
    conclude(fleet, &session.name, report, true).await
}

//! Samples, or each interval's sums, as they come.

use std::io::{self, BufWriter, Write};

use cgperf_proto::{self as api, SessionSpec};
use serde_json::json;

use super::owned::{self, Interrupts};
use crate::arguments::{Stream, habits, subject};
use crate::failure::Failure;
use crate::fleet::{Arrival, Feed, Fleet, Interval};
use crate::render::sample_json::SampleJson;
use crate::render::sample_text::SampleText;
use crate::render::session::{accounting, footnotes};
use crate::render::{self, rows, tell};
use crate::wire::Code;

fn write_batch(
    mut batch: api::SampleBatch,
    host: Option<&str>,
    json: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let code = Code::new(batch.code.take().unwrap_or_default());
    if json {
        let lines = SampleJson::new(&batch, &code, host)?;
        batch.samples.iter().try_for_each(|sample| lines.write(sample, out))
    } else {
        let (lines, prefix) =
            (SampleText::new(&batch, &code), host.map_or(String::new(), |host| format!("{host} ")));
        batch.samples.iter().try_for_each(|sample| {
            out.write_all(prefix.as_bytes()).and_then(|()| lines.write(sample, out))
        })
    }
}

fn write_gap(
    Arrival { message, follows_break }: &Arrival,
    host: Option<&str>,
    json: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut gap = json!({"dropped": message.dropped});
    host.iter().for_each(|&host| gap["host"] = host.into());
    follows_break.then(|| gap["reconnected"] = true.into());
    let from = host.map_or(String::new(), |host| format!(" from {host}"));
    match (message.dropped, follows_break) {
        (0, false) => Ok(()),
        _ if json => writeln!(out, "{gap}"),
        (0, true) => {
            writeln!(out, "-- the connection was lost, and samples{from} may be missing --")
        }
        (dropped, _) => writeln!(out, "-- {dropped} samples{from} dropped --"),
    }
}

/// Standard output has only samples and gaps. The accounting goes to standard error.
fn tell_accounting(session: &api::Session, host: Option<&str>, json: bool) {
    let mut line = json!({"name": session.name, "accounting": session.accounting});
    host.iter().for_each(|&host| line["host"] = host.into());
    match json {
        true => tell(line),
        false => tell(format_args!(
            "{}{}: {}",
            session.name,
            host.map_or(String::new(), |host| format!(" on {host}")),
            accounting(session)
        )),
    }
}

async fn print_samples(
    fleet: &Fleet,
    mut feed: Feed<Arrival>,
    mut left: u64,
    json: bool,
) -> Result<(), Failure> {
    // Standard output's own buffer is flushed at every line.
    let stdout = std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
    let (mut out, mut outcome) = (BufWriter::with_capacity(64 << 10, stdout), Ok(()));
    while left > 0
        && let Some((host, arrival)) = feed.next().await?
    {
        let host = fleet.is_many.then_some(&*host);
        write_gap(&arrival, host, json, &mut out)?;
        if let Some(mut batch) = arrival.message.batch {
            batch.samples.truncate(left.try_into().unwrap_or(usize::MAX));
            left -= batch.samples.len() as u64;
            write_batch(batch, host, json, &mut out)?;
        }
        out.flush()?;
        if let Some(session) = arrival.message.session {
            tell_accounting(&session, host, json);
            outcome = outcome.and(super::check_not_failed(&session));
        }
    }
    outcome
}

fn start_request(fleet: &Fleet, name: &str, spec: SessionSpec) -> api::StreamSamplesRequest {
    api::StreamSamplesRequest {
        name: fleet.name_for(name),
        filter: String::new(),
        start: Some(spec),
    }
}

pub async fn start_and_stream(
    fleet: &Fleet,
    name: &str,
    spec: SessionSpec,
    json: bool,
) -> Result<(), Failure> {
    let interrupts = Interrupts::catch()?;
    let (feed, name) = fleet.samples(&start_request(fleet, name, spec)).await?;
    interrupts.stop(fleet, &name);
    let printed = print_samples(fleet, feed, u64::MAX, json).await;
    // The daemon would stop it too, but only once it noticed that we had gone.
    let _ = fleet.stop(&name).await;
    printed
}

/// Those of a session, or of a target, which then has a session for that long.
pub async fn samples(
    fleet: &Fleet,
    subject: api::QueryRequest,
    limit: u64,
    json: bool,
) -> Result<(), Failure> {
    let api::QueryRequest { name, target, pid, process, thread, filter, .. } = subject;
    if name.is_empty() {
        let spec =
            SessionSpec { cgroup: target, pid, process, thread, filter, ..SessionSpec::default() };
        let (interrupts, request) = (Interrupts::catch()?, start_request(fleet, "", spec));
        let (feed, name) = fleet.samples(&request).await?;
        interrupts.stop(fleet, &name);
        return owned::remove_after(fleet, &name, print_samples(fleet, feed, limit, json).await)
            .await;
    }
    if !target.is_empty() || pid.is_some() {
        return Err(Failure::usage(format!(
            "to narrow a stream to some cgroups, write `{name} --filter 'cgroup == PATH'`"
        )));
    }
    let ids = [process.map(|id| format!("pid == {id}")), thread.map(|id| format!("tid == {id}"))];
    let filter = habits::both(&Some(filter), &Some(habits::both(&ids[0], &ids[1])));
    let request = api::StreamSamplesRequest { name, filter, start: None };
    print_samples(fleet, fleet.samples(&request).await?.0, limit, json).await
}

pub async fn stream(fleet: &Fleet, options: &Stream, json: bool) -> Result<(), Failure> {
    let (subject, limit) = (subject(&options.name), options.limit.unwrap_or(u64::MAX));
    if !options.aggregates {
        let filter = options.filter.clone().unwrap_or_default();
        return samples(fleet, api::QueryRequest { filter, ..subject }, limit, json).await;
    }
    let interval_ns = options.interval.map_or(0, |time| time.as_nanos() as u64);
    let mut intervals = fleet
        .intervals(api::StreamAggregatesRequest {
            name: subject.name,
            target: subject.target,
            by: options.by.clone(),
            interval_ns,
            ..Default::default()
        })
        .await?;
    for _ in 0..limit {
        let Some(Interval { table, session, .. }) = intervals.next().await? else { break };
        if json {
            render::print_json(&rows::report_json(&table, &session))?;
        } else {
            rows::grid(&table, rows::default_weight(&table), usize::MAX).print()?;
            render::print(footnotes(&session).join("\n") + "\n")?;
        }
    }
    Ok(())
}

//! Samples, or each interval's sums, as they come.

use std::io::{self, BufWriter, Write};

use cgperf_proto::{self as api, SessionSpec};
use tonic::Streaming;

use super::owned::Interrupts;
use crate::arguments::Stream;
use crate::daemon::Daemon;
use crate::failure::Failure;
use crate::render::sample_json::SampleJson;
use crate::render::sample_text::SampleText;
use crate::render::session::{accounting, footnotes};
use crate::render::{self, rows, tell};
use crate::wire::Code;

fn write_batch(mut batch: api::SampleBatch, json: bool, out: &mut impl Write) -> io::Result<()> {
    let code = Code::new(batch.code.take().unwrap_or_default());
    if json {
        let lines = SampleJson::new(&batch, &code)?;
        batch.samples.iter().try_for_each(|sample| lines.write(sample, out))
    } else {
        let lines = SampleText::new(&batch, &code);
        batch.samples.iter().try_for_each(|sample| lines.write(sample, out))
    }
}

/// Standard output has only samples and gaps. The accounting goes to standard error.
fn tell_accounting(session: &api::Session, json: bool) {
    match json {
        true => tell(serde_json::json!({"name": session.name, "accounting": session.accounting})),
        false => tell(format_args!("{}: {}", session.name, accounting(session))),
    }
}

async fn print_samples(
    mut messages: Streaming<api::StreamSamplesResponse>,
    mut left: u64,
    json: bool,
) -> Result<(), Failure> {
    // Standard output's own buffer is flushed at every line.
    let stdout = std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
    let (mut out, mut last) = (BufWriter::with_capacity(64 << 10, stdout), api::Session::default());
    while left > 0
        && let Some(message) = messages.message().await?
    {
        match (message.dropped, json) {
            (0, _) => {}
            (dropped, true) => writeln!(out, "{{\"dropped\":{dropped}}}")?,
            (dropped, false) => writeln!(out, "-- {dropped} samples dropped --")?,
        }
        if let Some(mut batch) = message.batch {
            batch.samples.truncate(left.try_into().unwrap_or(usize::MAX));
            left -= batch.samples.len() as u64;
            write_batch(batch, json, &mut out)?;
        }
        out.flush()?;
        if let Some(session) = message.session {
            tell_accounting(&session, json);
            last = session;
        }
    }
    super::check_not_failed(&last)
}

pub async fn start_and_stream(
    daemon: &Daemon,
    name: &str,
    spec: SessionSpec,
    json: bool,
) -> Result<(), Failure> {
    let interrupts = Interrupts::catch()?;
    let request =
        api::StreamSamplesRequest { name: name.into(), filter: String::new(), start: Some(spec) };
    let mut messages = daemon.rpc().stream_samples(request).await?.into_inner();
    let first = messages.message().await?.unwrap_or_default();
    let session = first.session.unwrap_or_default();
    tell_accounting(&session, json);
    interrupts.stop(daemon, &session.name);
    let printed = print_samples(messages, u64::MAX, json).await;
    // The daemon would stop it too, but only once it noticed that we had gone.
    let _ = daemon.stop(&session.name).await;
    printed
}

pub async fn stream(daemon: &Daemon, options: &Stream, json: bool) -> Result<(), Failure> {
    let (name, limit) = (options.name.clone(), options.limit.unwrap_or(u64::MAX));
    if !options.aggregates {
        let request = api::StreamSamplesRequest {
            name,
            filter: options.filter.clone().unwrap_or_default(),
            start: None,
        };
        return print_samples(
            daemon.rpc().stream_samples(request).await?.into_inner(),
            limit,
            json,
        )
        .await;
    }
    let interval_ns = options.interval.map_or(0, |time| time.as_nanos() as u64);
    let mut intervals = daemon
        .intervals(api::StreamAggregatesRequest {
            name,
            by: options.by.clone(),
            interval_ns,
            callers: false,
        })
        .await?;
    for _ in 0..limit {
        let Some((table, session)) = intervals.next().await? else { break };
        if json {
            render::print_json(&rows::report_json(&table, &session))?;
        } else {
            rows::grid(&table, rows::default_weight(&table), usize::MAX).print()?;
            render::print(footnotes(&session).join("\n") + "\n")?;
        }
    }
    Ok(())
}

//! Exports for profile-guided optimisers, each about one build of one file.

use std::io::Write;

use cgperf_profile::export::{Execution, files};
use cgperf_profile::{Dso, Key, Table};
use cgperf_proto as api;
use tonic::Code;

use super::output::Output;
use crate::arguments::{Format, ReportOptions};
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render::tell;

fn choose(sampled: &[Dso], options: &ReportOptions) -> Result<Dso, Failure> {
    let has_name = |dso: &&Dso| {
        options.dso.as_deref().map(str::trim).is_none_or(|name| {
            *dso.path == *name || dso.file_name() == name.trim_start_matches("./")
        })
    };
    let has_id = |dso: &&Dso| {
        options.build_id.as_ref().is_none_or(|start| {
            dso.build_id.as_ref().is_some_and(|id| id.starts_with(&start.trim().to_lowercase()))
        })
    };
    let matching: Vec<_> = sampled.iter().filter(has_name).filter(has_id).collect();
    let (cause, listed) = match matching[..] {
        [first, ref rest @ ..]
            if rest
                .iter()
                .all(|other| first.build_id.is_some() && other.build_id == first.build_id) =>
        {
            return Ok(matching
                .iter()
                .copied()
                .find(|dso| dso.layout.is_some())
                .unwrap_or(first)
                .clone());
        }
        [] if sampled.is_empty() => {
            return Err(Failure::new(
                Code::FailedPrecondition,
                "the session has no samples in any file; profile it for longer, or under load",
            ));
        }
        [] => ("no sampled file matches", sampled.iter().collect()),
        _ => ("an export covers one build, and several were sampled", matching),
    };
    let line = |dso: &&Dso| {
        format!("\n  {} {}", dso.build_id.as_deref().unwrap_or("(no build id)"), dso.path)
    };
    let lines: String = listed.iter().take(10).map(line).collect();
    Err(Failure::new(
        Code::InvalidArgument,
        format!("{cause}; choose one with --dso or --build-id. The busiest are:{lines}"),
    ))
}

pub async fn export(
    fleet: &Fleet,
    subject: &cgperf_proto::QueryRequest,
    options: &ReportOptions,
    output: &mut Output,
) -> Result<api::Session, Failure> {
    let keys = fleet.query(subject, &[Key::EVENT.to_string()], false).await?.1.keys;
    let has = |key: Key| keys.contains(&key.to_string());
    let by = async |key: Key| fleet.query(subject, &[key.to_string()], false).await;
    let (table, session) = by(if has(Key::BRANCH) { Key::BRANCH } else { Key::STACK }).await?;
    let dso = choose(&files(&table), options)?;
    let execution = match (has(Key::BRANCH), has(Key::BLOCK)) {
        (true, true) => Execution::from_branches(&dso, &table, &by(Key::BLOCK).await?.0),
        (true, false) => {
            tell(
                "The session recorded only some kinds of branch, so the export has no executed \
                 ranges; use -b for those.",
            );
            Execution::from_branches(&dso, &table, &Table::default())
        }
        (false, _) => {
            let flag = if options.format() == Format::Bolt {
                " Use perf2bolt 22, with --ba as well as --pa."
            } else {
                ""
            };
            tell(format_args!(
                "The session has no branch records, so the export has only sampled \
                 instructions.{flag}"
            ));
            Execution::from_samples(&dso, &table)
        }
    };
    let refuse = |message| Failure::new(Code::FailedPrecondition, message);
    let path = &dso.path;
    let execution = execution.ok_or_else(|| {
        refuse(format!(
            "the daemon could not read {path}, so its link-time addresses are not known; put that \
             build under symbol_roots and import again"
        ))
    })?;
    if execution.is_empty() {
        return Err(refuse(format!(
            "no recorded branch lies within {path}; profile it for longer, or choose another file"
        )));
    }
    let mut out = output.writer()?;
    match options.format() {
        Format::Bolt => {
            execution.write_bolt(session.events.first().map_or("", String::as_str), &mut out)?
        }
        _ => execution.write_autofdo(&mut out)?,
    }
    Ok(out.flush().map(|()| session)?)
}

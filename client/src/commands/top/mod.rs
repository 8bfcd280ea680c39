//! The heaviest rows of the last few intervals: in a browser on a terminal, and else one after another.

mod browser;
mod recent;
mod screen;
mod view;

use std::io::{self, IsTerminal};

use cgperf_profile::Key;
use cgperf_proto::{self as api, StreamAggregatesRequest};

use super::owned::{self, Interrupts};
use crate::arguments::{Format, Top};
use crate::failure::Failure;
use crate::fleet::{Fleet, Interval, Intervals};
use crate::render::{self, rows, tree};
use recent::{Recent, Summary};

const PIPED_ROWS: usize = 20;

fn print_interval(
    mut interval: Interval,
    target: &str,
    options: &Top,
    json: bool,
) -> Result<(), Failure> {
    let grouping = &options.grouping;
    if json {
        if grouping.ranks_by_total() || grouping.weight_by.is_some() {
            let weight = grouping.weight(&interval.table, Some(0))?;
            grouping.sort(&mut interval.table, weight);
        }
        let report = rows::report_json(&interval.table, &interval.session);
        return Ok(render::print_json(&rows::limited(report, grouping.limit))?);
    }
    let mut recent = Recent::default();
    recent.add(interval, options.interval);
    let Some(Summary { mut table, weight, heading }) = recent.summary(target, grouping)? else {
        return Ok(());
    };
    let lines = if options.is_tree() {
        tree::draw(&[&table], weight, grouping).lines
    } else {
        if grouping.keys().is_empty() {
            rows::mark_frames(&mut table);
        }
        grouping.sort(&mut table, weight);
        rows::grid(&table, weight, grouping.limit.unwrap_or(PIPED_ROWS))
            .lines(render::stdout_takes_colour())
    };
    Ok(render::print(format_args!("{}\n\n{}\n", heading.join("\n"), lines.join("\n")))?)
}

async fn watch(
    fleet: &Fleet,
    request: StreamAggregatesRequest,
    mut intervals: Intervals,
    options: &Top,
    mut interrupts: Interrupts,
    json: bool,
) -> Result<(), Failure> {
    let has_ended =
        async || fleet.get(&request.name).await.is_ok_and(|it| it.state() != api::State::Running);
    if !json && io::stdout().is_terminal() && (request.name.is_empty() || !has_ended().await) {
        let last = browser::browse(fleet, request, intervals, options, interrupts).await?;
        return Ok(last.into_iter().try_for_each(render::print)?);
    }
    for _ in 0..options.iterations.unwrap_or(u64::MAX) {
        let interval = tokio::select! {
            interval = intervals.next() => interval?,
            _ = interrupts.next() => None,
        };
        let Some(interval) = interval else { break };
        print_interval(interval, &request.target, options, json)?;
    }
    Ok(())
}

pub async fn top(fleet: &Fleet, options: &Top, json: bool) -> Result<(), Failure> {
    let (interrupts, grouping) = (Interrupts::catch()?, &options.grouping);
    let api::QueryRequest {
        name,
        target,
        pid,
        process,
        thread,
        filter,
        idle,
        stacks,
        weight_by,
        ..
    } = grouping.refine(&options.subject.request());
    let (mut by, is_of_host) = (grouping.keys(), !options.subject.is_given());
    match options.format {
        None | Some(Format::Table) => {}
        Some(Format::Tree) if !json => by.push(Key::STACK.to_string()),
        Some(_) => {
            return Err(Failure::usage(
                "top shows a table, a tree or JSON; use one of those, or `perfctl record -o FILE`",
            ));
        }
    }
    let has_totals = !json && grouping.about_relatives().is_none() || grouping.ranks_by_total();
    by.extend((is_of_host && by.is_empty() && stacks.is_none()).then(|| Key::SERVICE.to_string()));
    let request = StreamAggregatesRequest {
        name,
        by,
        interval_ns: options.interval.as_nanos() as u64,
        callers: has_totals && !options.is_tree(),
        with_files: !json,
        symbols_only: false,
        target,
        pid,
        process,
        thread,
        idle,
        stacks,
        weight_by,
    };
    if filter.is_empty() {
        match fleet.intervals(request.clone()).await {
            Err(failure)
                if request.name.is_empty() && failure.has_code(tonic::Code::FailedPrecondition) => {
            }
            intervals => return watch(fleet, request, intervals?, options, interrupts, json).await,
        }
    } else if !request.name.is_empty() {
        return Err(Failure::usage(
            "a running session's sums cannot be filtered; give a target, or use `perfctl report --filter`",
        ));
    }

    // With a filter, or without an always-on session, it has one of its own.
    let cgroup = if is_of_host { "/".into() } else { request.target.clone() };
    let spec = api::SessionSpec { cgroup, pid, process, thread, filter, ..Default::default() };
    let name = owned::start(fleet, "", spec).await?.name;
    let request = StreamAggregatesRequest {
        name: name.clone(),
        target: String::new(),
        pid: None,
        process: None,
        thread: None,
        ..request
    };
    let watched = async {
        let intervals = fleet.intervals(request.clone()).await?;
        watch(fleet, request, intervals, options, interrupts, json).await
    };
    owned::remove_after(fleet, &name, watched.await).await
}

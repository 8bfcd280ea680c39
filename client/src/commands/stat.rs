//! Counts for each cgroup, in total and for each interval.

use std::time::Duration;

use cgperf_profile::{Counts, Row, Table};
use cgperf_proto as api;

use super::owned::{self, Interrupts, Progress};
use crate::arguments::Stat;
use crate::failure::Failure;
use crate::fleet::{Fleet, Interval};
use crate::render::session::footnotes;
use crate::render::{self, Grid, count, rows, seconds};

/// The session's end cuts an interval short, so without -I there is just one.
const LONGEST_INTERVAL: Duration = Duration::from_secs(86_400);

/// A cgroup that counted nothing still has a row.
fn with_target_row(mut table: Table, session: &api::Session) -> Table {
    if table.rows.is_empty() {
        table.rows.push(Row {
            cells: vec![session.cgroup.as_str().into()],
            own: table.sum(),
            total: None,
        });
    }
    table.rows.sort_by_cached_key(|row| row.cells.first().map(ToString::to_string));
    table
}

fn print_counts(table: &Table, session: &api::Session, heading: &str) -> std::io::Result<()> {
    let task =
        render::session::task_of(session).map_or(String::new(), |task| format!("{task} in "));
    let shown: Vec<_> =
        table.events.iter().enumerate().filter(|(_, event)| !event.is_secondary).collect();
    // In a fleet, other hosts may have counted it.
    let not_supported = session.accounting.iter().flat_map(|it| &it.not_supported);
    let missing: Vec<_> =
        not_supported.filter(|name| table.events.iter().all(|it| *it.name != **name)).collect();
    let line = |counts: &Counts, cgroup: String| {
        let values = shown.iter().map(|&(column, event)| if event.is_time { seconds } else { count }(counts.weight(Some(column))));
        let blanks = missing.iter().map(|_| "not supported".into());
        let ratios = table.ratios.iter().map(|ratio| render::ratio(ratio, counts));
        values.chain(blanks).chain(ratios).chain([cgroup]).collect::<Vec<_>>()
    };
    let each = table.rows.iter().map(|row| {
        line(
            &row.own,
            task.clone() + &row.cells.iter().map(ToString::to_string).collect::<String>(),
        )
    });
    let all =
        (table.rows.len() > 1).then(|| line(&table.sum(), format!("all of {}", session.cgroup)));
    let names: Vec<_> = (shown.iter().map(|(_, event)| &*event.name))
        .chain(missing.iter().map(|name| name.as_str()))
        .chain(table.ratios.iter().map(|ratio| &*ratio.name))
        .chain([heading])
        .collect();
    Grid { right_aligned: names.len() - 1, ..Grid::new(&names, each.chain(all)) }.print()
}

/// Those over all rows.
fn add_sums(report: &mut serde_json::Value, table: &Table) {
    let sums = rows::sums_json(table, &table.sum());
    for (key, sums) in sums.into_iter().filter(|(key, _)| key != "samples") {
        report[key] = sums;
    }
}

pub async fn follow(
    fleet: &Fleet,
    started: &api::Session,
    interval: Option<Duration>,
    json: bool,
) -> Result<(), Failure> {
    let interval_ns = interval.unwrap_or(LONGEST_INTERVAL).as_nanos() as u64;
    let mut intervals = fleet
        .intervals(api::StreamAggregatesRequest {
            name: started.name.clone(),
            interval_ns,
            ..Default::default()
        })
        .await?;
    let mut progress = interval.is_none().then(|| Progress::of(started, "Ctrl-C ends"));

    while let Some(Interval { table, session, end_ns }) = intervals.next().await? {
        drop(progress.take());

        let table = with_target_row(table, &session);
        if interval.is_some() && json {
            let mut line = rows::report_json(&table, &session);
            (line["interval_ns"], line["elapsed_ns"]) = (session.elapsed_ns.into(), end_ns.into());
            add_sums(&mut line, &table);
            render::print_json(&line)?;
        } else if interval.is_some() {
            print_counts(
                &table,
                &session,
                &format!(
                    "cgroup, {} to {}",
                    seconds(end_ns.saturating_sub(session.elapsed_ns)),
                    seconds(end_ns)
                ),
            )?;
            render::print("")?;
        }
    }
    let (totals, mut last) = fleet.query(&super::whole(&started.name), &[], false).await?;
    last.notes.extend(render::topdown::verdict(&totals));
    let totals = with_target_row(totals, &last);
    if !json {
        print_counts(&totals, &last, "cgroup")?;
        render::print(format_args!("\n{}", footnotes(&last).join("\n")))?;
    } else if interval.is_none() {
        let mut report = rows::report_json(&totals, &last);
        add_sums(&mut report, &totals);
        render::print_json(&report)?;
    }
    super::check_not_failed(&last)
}

pub async fn stat(fleet: &Fleet, options: &Stat, json: bool) -> Result<(), Failure> {
    let spec = options.spec();
    if options.dry_run {
        return super::print_plans(fleet, &spec, json).await;
    }
    let interrupts = Interrupts::catch()?;
    let session = owned::start(fleet, "", spec).await?;
    interrupts.stop(fleet, &session.name);
    owned::remove_after(fleet, &session.name, follow(fleet, &session, options.interval, json).await)
        .await
}

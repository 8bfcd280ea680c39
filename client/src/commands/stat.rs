//! Counts for each cgroup, in total and for each interval.

use std::time::Duration;

use cgperf_profile::{Counts, Row, Table};
use cgperf_proto::{self as api, SessionSpec};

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
    let line = |counts: &Counts, cgroup: String| {
        let values = table
            .events
            .iter()
            .zip(&counts.values)
            .map(|(event, &value)| if event.is_time { seconds(value) } else { count(value) });
        let ratios = table
            .ratios
            .iter()
            .map(|ratio| ratio.of(counts).map_or("-".into(), |value| format!("{value:.3}")));
        values.chain(ratios).chain([cgroup]).collect::<Vec<_>>()
    };
    let each = table.rows.iter().map(|row| {
        line(
            &row.own,
            task.clone() + &row.cells.iter().map(ToString::to_string).collect::<String>(),
        )
    });
    let all =
        (table.rows.len() > 1).then(|| line(&table.sum(), format!("all of {}", session.cgroup)));
    let names: Vec<_> = table
        .events
        .iter()
        .map(|event| &*event.name)
        .chain(table.ratios.iter().map(|ratio| &*ratio.name))
        .chain([heading])
        .collect();
    Grid { right_aligned: names.len() - 1, ..Grid::new(&names, each.chain(all)) }.print()
}

async fn follow(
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
            line["values"] = rows::sums_json(&table, &table.sum())["values"].take();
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
    let (totals, last) = fleet.query(&super::whole(&started.name), &[], false).await?;
    let totals = with_target_row(totals, &last);
    if !json {
        print_counts(&totals, &last, "cgroup")?;
        render::print(format_args!("\n{}", footnotes(&last).join("\n")))?;
    } else if interval.is_none() {
        let mut report = rows::report_json(&totals, &last);
        report["values"] = rows::sums_json(&totals, &totals.sum())["values"].take();
        render::print_json(&report)?;
    }
    super::check_not_failed(&last)
}

pub async fn stat(fleet: &Fleet, options: &Stat, json: bool) -> Result<(), Failure> {
    let spec = SessionSpec {
        counting: true,
        events: options.events.clone(),
        preset: options.preset.clone().unwrap_or_default(),
        attach: options.attach.unwrap_or_default().into(),
        duration_ns: options.duration.map(|time| time.as_nanos() as u64),
        ..options.target.spec()
    };
    if options.dry_run {
        return super::print_plans(fleet, &spec, json).await;
    }
    let interrupts = Interrupts::catch()?;
    let session = owned::start(fleet, "", spec).await?;
    interrupts.stop(fleet, &session.name);
    owned::remove_after(fleet, &session.name, follow(fleet, &session, options.interval, json).await)
        .await
}

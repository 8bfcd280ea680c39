//! Two reports, compared.

use std::io::Write;
use std::time::Duration;

use cgperf_profile::export::{self, FlameOptions};
use cgperf_profile::{Comparison, Detail, Key, Table, files_that_differ};
use cgperf_proto::QueryRequest;

use super::builds::last_two_builds;
use super::output::Output;
use super::report::DRAWN_FRAMES;
use crate::arguments::{Diff, Format};
use crate::failure::Failure;
use crate::fleet::{Fleet, note_on_unlike_cpus, notes_on_detail};
use crate::render::session::{accounting, footnotes};
use crate::render::{self, changes, rows, tell};

const TERMINAL_ROWS: usize = 30;

/// A range alone is another range of the first side.
fn completed(after: &QueryRequest, before: &QueryRequest) -> QueryRequest {
    let named = if after.name.is_empty() && after.target.is_empty() { before } else { after };
    QueryRequest { name: named.name.clone(), target: named.target.clone(), ..after.clone() }
}

pub async fn diff(fleet: &Fleet, options: &Diff, json: bool) -> Result<(), Failure> {
    let (format, grouping) =
        (Format::choose(options.format, options.output.as_deref()), &options.grouping);
    if !matches!(format, Format::Table | Format::Svg | Format::Tree)
        || json && format == Format::Tree
        || json && format == Format::Svg && options.output.is_none()
    {
        return Err(Failure::usage(
            "a comparison is a table, a tree, JSON or an SVG file; use --format table or tree, --json, or -o \
             FILE.svg",
        ));
    }
    let (mut output, mut by) = (Output::open(options.output.as_deref())?, grouping.keys());
    by.extend((format != Format::Table).then(|| Key::STACK.to_string()));
    let (builds, [before, after]) = match &options.after {
        Some(after) => (Vec::new(), [options.before.clone(), completed(after, &options.before)]),
        None => {
            let builds = last_two_builds(fleet, &options.before).await?;
            let requests = builds.each_ref().map(|side| side.request.clone());
            (builds.into(), requests)
        }
    };
    let ask = async |files: &[String]| {
        let [before, after] = [&before, &after].map(|side| QueryRequest {
            symbols_only_files: files.to_vec(),
            drawn_frames: (format != Format::Table).then_some(DRAWN_FRAMES),
            filter: options.filter.clone().unwrap_or_default(),
            ..grouping.refine(side)
        });
        let totals = grouping.ranks_by_total();
        tokio::try_join!(fleet.query(&before, &by, totals), fleet.query(&after, &by, totals))
    };
    let mut sides = ask(&[]).await?;
    let differing = files_that_differ([&sides.0.0, &sides.1.0], Detail::Inlined);
    if !differing.is_empty() {
        sides = ask(&differing).await?;
    }
    let ((mut first, mut a), (mut second, mut b)) = sides;
    for (side, session) in builds.iter().zip([&mut a, &mut b]) {
        session.elapsed_ns = side.elapsed_ns(session.elapsed_ns);
        session.notes.insert(0, side.note());
        session.builds = vec![side.build.clone()];
    }
    b.notes.extend(notes_on_detail([&first, &second], &differing));
    b.notes.extend(note_on_unlike_cpus([("A", &a), ("B", &b)]));
    let shared = (a.start_unix_ns + a.elapsed_ns)
        .min(b.start_unix_ns + b.elapsed_ns)
        .saturating_sub(a.start_unix_ns.max(b.start_unix_ns));
    if shared > 0
        && builds.is_empty()
        && (&before.name, &before.target) == (&after.name, &after.target)
    {
        b.notes.push(format!(
            "It shares about {} with A, whose samples then count on both sides.",
            render::seconds(shared)
        ));
    }
    let common = first
        .events
        .iter()
        .position(|event| second.events.iter().any(|other| other.name == event.name));
    if first.keys != second.keys {
        return Err(Failure::usage("the two have different keys; choose some with --by"));
    }
    if let Some(side) = [("A", &first), ("B", &second)]
        .iter()
        .find_map(|(side, table)| table.rows.is_empty().then_some(side))
    {
        return Err(Failure::new(
            tonic::Code::FailedPrecondition,
            format!(
                "{side} has no samples, so it has no shares to compare; choose another range or \
                 target; `perfctl list` says when each history starts"
            ),
        ));
    }
    first.align_with(&mut second);
    let weight = grouping.weight(&first, rows::default_weight(&first).and(common))?;
    a.notes.extend(first.too_few_samples(weight));
    b.notes.extend(second.too_few_samples(weight));
    if grouping.ranks_by_total() {
        [&mut first, &mut second].into_iter().for_each(Table::take_totals_as_own);
    }
    b.notes.extend(grouping.about_relatives());
    let elapsed = [&a, &b].map(|session| Duration::from_nanos(session.elapsed_ns));
    let (is_terminal, mut out) = (output.is_terminal(), output.writer()?);
    let notes = [("A", &a), ("B", &b)].into_iter().flat_map(|(side, session)| {
        footnotes(session).into_iter().map(move |line| format!("{side}: {line}"))
    });
    if format == Format::Svg {
        let side = |it: &cgperf_proto::Session| {
            format!(
                "{} {} from {} for {}, {}",
                it.name,
                it.cgroup,
                render::time(it.start_unix_ns),
                render::seconds(it.elapsed_ns),
                accounting(it)
            )
        };
        let subtitle =
            format!("A: {}. B: {}. {}", side(&a), side(&b), fleet.shortfall().unwrap_or_default());
        let wanted = FlameOptions {
            weight,
            title: "B, in red where a frame's own share is larger than in A, and blue where \
                    smaller",
            subtitle: &subtitle,
            before: Some(&first),
        };
        export::flame_graph(&second, &wanted, &mut out)?;
        match json {
            true => render::print_json(
                &serde_json::json!({"output": options.output, "before": {"accounting": a.accounting}, "after": {"accounting": b.accounting}}),
            )?,
            false => notes.for_each(tell),
        }
    } else if format == Format::Tree {
        let lines = render::tree::draw(&[&first, &second], weight, grouping).lines;
        lines
            .into_iter()
            .chain([String::new()])
            .chain(notes)
            .try_for_each(|line| writeln!(out, "{line}"))?;
    } else if json {
        let all = changes::json(&Comparison::of([first, second], weight, elapsed), [&a, &b]);
        writeln!(out, "{}", rows::limited(all, grouping.limit))?;
    } else {
        let limit = grouping.limit.unwrap_or(if is_terminal { TERMINAL_ROWS } else { usize::MAX });
        let comparison = Comparison::of([first, second], weight, elapsed);
        let lines = changes::grid(&comparison, weight, limit)
            .lines(is_terminal && render::stdout_takes_colour());
        let summary = [String::new(), changes::summary(&comparison, weight)];
        lines
            .into_iter()
            .chain(summary)
            .chain(notes)
            .try_for_each(|line| writeln!(out, "{line}"))?;
    }
    Ok(out.flush()?)
}

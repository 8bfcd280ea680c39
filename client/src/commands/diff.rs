//! Two reports, compared.

use std::io::Write;

use cgperf_profile::export::{self, FlameOptions};
use cgperf_profile::{Comparison, Detail, Key, files_that_differ};
use cgperf_proto::QueryRequest;

use super::output::Output;
use crate::arguments::{Diff, Format};
use crate::failure::Failure;
use crate::fleet::{Fleet, note_on_unlike_cpus, notes_on_detail};
use crate::render::session::{accounting, footnotes};
use crate::render::{self, changes, rows, tell};

const TERMINAL_ROWS: usize = 30;

pub async fn diff(fleet: &Fleet, options: &Diff, json: bool) -> Result<(), Failure> {
    let (format, grouping) =
        (Format::choose(options.format, options.output.as_deref()), &options.grouping);
    if !matches!(format, Format::Table | Format::Svg)
        || json && format == Format::Svg && options.output.is_none()
    {
        return Err(Failure::usage(
            "a comparison is a table, JSON or an SVG file; use --format table, --json, or -o \
             FILE.svg",
        ));
    }
    let (mut output, mut by, before) =
        (Output::open(options.output.as_deref())?, grouping.by.clone(), &options.before);
    by.extend((format == Format::Svg).then(|| Key::STACK.to_string()));
    let is_range_alone = options.after.name.is_empty() && options.after.target.is_empty();
    let after = QueryRequest {
        name: before.name.clone(),
        target: before.target.clone(),
        ..options.after.clone()
    };
    let after = if is_range_alone { &after } else { &options.after };
    let ask = async |files: &[String]| {
        let [before, after] = [before, after]
            .map(|side| QueryRequest { symbols_only_files: files.to_vec(), ..side.clone() });
        tokio::try_join!(fleet.query(&before, &by, false), fleet.query(&after, &by, false))
    };
    let mut sides = ask(&[]).await?;
    let differing = files_that_differ([&sides.0.0, &sides.1.0], Detail::Inlined);
    if !differing.is_empty() {
        sides = ask(&differing).await?;
    }
    let ((mut first, mut a), (mut second, mut b)) = sides;
    b.notes.extend(notes_on_detail([&first, &second], &differing));
    b.notes.extend(note_on_unlike_cpus([("A", &a), ("B", &b)]));
    let shared = (a.start_unix_ns + a.elapsed_ns)
        .min(b.start_unix_ns + b.elapsed_ns)
        .saturating_sub(a.start_unix_ns.max(b.start_unix_ns));
    if shared > 0 && (&before.name, &before.target) == (&after.name, &after.target) {
        b.notes.push(format!(
            "It shares about {} with A, whose samples then count on both sides. Windows of ten \
             seconds are read whole.",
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
    } else if json {
        writeln!(out, "{}", changes::json(&Comparison::of([first, second], weight), [&a, &b]))?;
    } else {
        let limit = grouping.limit.unwrap_or(if is_terminal { TERMINAL_ROWS } else { usize::MAX });
        let comparison = Comparison::of([first, second], weight);
        let lines =
            changes::grid(&comparison, limit).lines(is_terminal && render::stdout_takes_colour());
        let summary = [String::new(), changes::summary(&comparison, weight, [&a, &b])];
        lines
            .into_iter()
            .chain(summary)
            .chain(notes)
            .try_for_each(|line| writeln!(out, "{line}"))?;
    }
    Ok(out.flush()?)
}

//! The comparison on one screen, and as JSON.

use std::io;

use cgperf_profile::{WaitKind, printable};
use serde_json::{Value as Json, json};

use super::facts::{Facts, Riser};
use super::verdict::{self, Verdict};
use crate::render::{self, Grid, bytes};

const FUNCTIONS_SHOWN: usize = 6;
/// A kind of wait with fewer threads on both sides has no line.
const LEAST_THREADS: f64 = 0.005;

#[derive(Clone, Copy)]
enum Unit {
    Cpus,
    Threads,
    Bytes,
    Share,
    Ratio,
}

struct Line {
    name: &'static str,
    unit: Unit,
    values: [f64; 2],
    has_changed: bool,
}

impl Line {
    fn cells(&self) -> [String; 4] {
        let [before, during] = self.values.map(|value| match self.unit {
            Unit::Bytes => bytes(value as u64),
            Unit::Share => format!("{:.1}%", 100.0 * value),
            Unit::Cpus | Unit::Threads | Unit::Ratio => format!("{value:.2}"),
        });
        let what = match (self.unit, self.name) {
            (Unit::Cpus, _) => "CPUs in use".into(),
            (Unit::Threads, kind) => format!("threads waiting: {kind}"),
            (Unit::Ratio, _) => "instructions per cycle".into(),
            (_, name) => name.replace('_', " "),
        };
        [before, during, if self.has_changed { "*" } else { "" }.into(), what]
    }
}

fn lines(facts: &Facts) -> Vec<Line> {
    let line = |name, unit, values, has_changed| Line { name, unit, values, has_changed };
    let mut lines =
        vec![line("cpu", Unit::Cpus, [facts.cpu.before, facts.cpu.during], facts.cpu.has_changed)];
    for (&kind, it) in &facts.waits {
        let is_for_cpu = [WaitKind::Throttled, WaitKind::RunQueue].contains(&kind);
        if is_for_cpu || it.before.max(it.during) >= LEAST_THREADS {
            lines.push(line(kind.name(), Unit::Threads, [it.before, it.during], it.has_changed));
        }
    }
    if let Some(memory) = facts.memory {
        let anonymous = [memory.before, memory.during].map(|it| it as f64);
        lines.push(line("anonymous_memory", Unit::Bytes, anonymous, memory.has_grown()));
        lines.push(line("file_memory", Unit::Bytes, memory.in_files.map(|it| it as f64), false));
        lines.extend(
            memory.pressure.map(|shares| line("memory_pressure", Unit::Share, shares, false)),
        );
    }
    lines.extend(facts.ipc.map(|ipc| line("ipc", Unit::Ratio, ipc, verdict::has_changed(ipc))));
    lines
}

fn functions(facts: &Facts) -> impl Iterator<Item = &Riser> {
    facts.functions.iter().take(FUNCTIONS_SHOWN)
}

pub fn print(facts: &Facts, verdict: &Verdict) -> io::Result<()> {
    let print = |line: &str| render::print(printable(line));
    print(&verdict.sentence)?;
    verdict.command.iter().try_for_each(|command| print(&format!("Look closer: {command}")))?;
    for build in &facts.new_builds {
        let image =
            if build.image.is_empty() { String::new() } else { format!(" in {}", build.image) };
        let start = render::time(build.start_unix_ns);
        print(&format!(
            "A new build of {} ran from {start}: {}{image}",
            build.exe, build.exe_build_id
        ))?;
    }
    print("")?;
    let measures = Grid::new(&["before", "during", "", ""], lines(facts).iter().map(Line::cells));
    Grid { right_aligned: 2, ..measures }.print()?;
    if !facts.functions.is_empty() {
        let cells = |it: &Riser| {
            let what = it.kind.map_or("cpu", WaitKind::name);
            [format!("{:.2}", it.before), format!("{:.2}", it.during), what.into(), it.name.clone()]
        };
        print("")?;
        let risers = Grid::new(
            &["before", "during", "in", "function that grew"],
            functions(facts).map(cells),
        );
        Grid { right_aligned: 2, ..risers }.print()?;
    }
    let [before, during] = facts.ranges;
    let [earlier, since, until] = [before.since, during.since, during.until].map(render::time);
    print("")?;
    print(&format!(
        "{since} to {until}, beside the time from {earlier}. * is a change beyond noise."
    ))?;
    facts.notes.iter().try_for_each(|note| print(note))
}

pub fn to_json(facts: &Facts, verdict: &Verdict) -> Json {
    let measure = |Line { name, values: [before, during], has_changed, .. }: Line| json!({"name": name, "before": before, "during": during, "changed": has_changed});
    let function = |it: &Riser| {
        let mut json = json!({"function": it.name, "before": it.before, "during": it.during});
        it.kind.iter().for_each(|kind| json["wait_kind"] = kind.name().into());
        json
    };
    let [before, during] =
        facts.ranges.map(|it| json!({"since_unix_ns": it.since, "until_unix_ns": it.until}));
    let mut json = json!({
        "summary": verdict.sentence,
        "before": before,
        "during": during,
        "measures": lines(facts).into_iter().map(measure).collect::<Json>(),
        "functions": functions(facts).map(function).collect::<Json>(),
        "new_builds": facts.new_builds,
        "notes": facts.notes,
    });
    let found = [
        ("cause", verdict.cause.map(|cause| cause.name().to_owned())),
        ("function", verdict.function.clone()),
        ("neighbour", facts.neighbour.as_ref().map(|it| it.name.clone())),
        ("command", verdict.command.clone()),
    ];
    for (key, value) in found {
        value.into_iter().for_each(|value| json[key] = value.into());
    }
    json
}

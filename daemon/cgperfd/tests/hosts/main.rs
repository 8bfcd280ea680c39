//! Plans against models of real hosts, which are written from their drivers' rules.

mod amd;
mod arm;
mod bench;
mod intel;
mod kernel;
mod models;
mod rules;
mod top_down;

use std::collections::BTreeSet;

use cgperf_proto::SessionSpec;
use cgperf_tests::repository;
use cgperfd::plan::with_preset;

use bench::{Bench, Running, spec_of};

/// The manual's matrix has these.
const COLUMNS: [(&str, &str); 10] = [
    ("`stat`", "stat /system.slice"),
    ("`stat --topdown`", "stat /system.slice --topdown"),
    ("`topdown`", "record /db --preset topdown"),
    ("`ipc`", "record /db --preset ipc"),
    ("`cache`", "record /db --preset cache"),
    ("`branch-misses`", "record /db --preset branch-misses"),
    ("`memory`", "record /db --preset memory"),
    ("`spe`", "record /db --preset spe"),
    ("`pgo`", "record /db --preset pgo"),
    ("`-j counter`", "record /db -e '{branches,branch-misses}:S' -j any,counter"),
];

fn manuals_commands() -> Vec<String> {
    let pages =
        std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages
        .filter(|page| page.extension().is_some_and(|ending| ending == "md"))
        .chain([repository().join("README.md")]);
    let text: String = pages.map(|page| std::fs::read_to_string(page).unwrap()).collect();
    let parts = text.lines().flat_map(|line| line.split(" && "));
    let commands = parts
        .filter_map(|part| part.strip_prefix("perfctl "))
        .filter(|line| spec_of(line).is_some());
    commands.map(String::from).collect()
}

/// What the refusal must say, going by what the model has. `None` where the command must work.
fn true_cause(spec: &SessionSpec, bench: &Bench<'_>) -> Option<&'static str> {
    let (model, version) = (bench.kernel.model, bench.kernel.version);
    let asks =
        |part: &str| spec.events.iter().chain(&spec.branch_filter).any(|text| text.contains(part));
    let any_core = |cap: &str| bench.host.core_pmus().any(|pmu| pmu.caps.contains_key(cap));
    let takes_ibs = model.has("ibs_op") && (asks("ibs_op") || asks("memory-accesses"));
    let causes = [
        (asks("arm_spe") && !model.has("arm_spe"), "no arm_spe PMU"),
        (asks("ibs_op") && !model.has("ibs_op"), "no PMU `ibs_op`"),
        (asks("mem-loads") && !model.is_intel(), "an event of some Intel CPUs"),
        (takes_ibs && version < (6, 1), "use Linux 6.1"),
        (
            asks("memory-accesses")
                && !model.is_intel()
                && !model.has("ibs_op")
                && !model.has("arm_spe"),
            "none of Arm SPE",
        ),
        (asks("topdown") && !model.has_top_down, "lacks the events for a top-down analysis"),
        (asks("counter") && !any_core("branches"), "no PMU that records branches"),
        (asks("counter") && model.name == "Zen 3", "BRS has no branch filter"),
        (asks("counter") && !any_core("branch_counter_nr"), "has no branch counters"),
        (spec.filter.contains("pgsz") && version < (5, 11), "use Linux 5.12"),
    ];
    causes.into_iter().find(|(applies, _)| *applies).map(|(_, cause)| cause)
}

fn check_covers_every_cpu(Running { plan, .. }: &Running, bench: &Bench<'_>, line: &str) {
    assert!(plan.not_supported.is_empty(), "{}: {line}", bench.label());
    let has_aux = plan.schema.events.iter().any(|event| event.name.contains("mem-loads-aux"));
    assert!(!has_aux, "{}: {line}", bench.label());
    for (column, event) in
        plan.schema.events.iter().enumerate().filter(|_| !plan.schema.is_of_waits())
    {
        let has_event = |group: &&cgperfd::plan::Group| {
            group.members.iter().any(|it| it.role.event() == Some(column))
        };
        let cpus: usize =
            plan.event_set.groups.iter().filter(has_event).map(|group| group.cpus.len()).sum();
        assert!(
            cpus == bench.host.cpus.len() || &*event.name == "slots",
            "{}: {line}: {}",
            bench.label(),
            event.name
        );
    }
}

/// Its cell in the matrix.
fn check(line: &str, bench: &Bench<'_>) -> &'static str {
    let cause =
        true_cause(&with_preset(&spec_of(line).unwrap(), &bench.config.presets).unwrap(), bench);
    let running = match (bench.run(line), cause) {
        (Ok(running), None) => running,
        (Err(refusal), Some(cause)) if refusal.contains(cause) && refusal.contains("; ") => {
            return "no";
        }
        (outcome, _) => {
            panic!("{}: perfctl {line}\nexpected {cause:?}\ngot {:?}", bench.label(), outcome.err())
        }
    };
    check_covers_every_cpu(&running, bench, line);

    let says = |part: &str| running.plan.notes.iter().any(|note| note.contains(part));
    match running.displaces_counters {
        _ if says("without saying which") => "whole",
        _ if says("split into") => "split",
        _ if says("records no branches") => "plain",
        true => "pauses",
        false => "yes",
    }
}

/// Such as `yes; no on 5.10`.
fn cell(outcomes: &[(String, &str)]) -> String {
    let newest = outcomes[outcomes.len() - 1].1;
    let others = outcomes.iter().filter(|(_, outcome)| *outcome != newest);
    others
        .fold(newest.to_owned(), |text, (kernel, outcome)| format!("{text}; {outcome} on {kernel}"))
}

#[test]
fn every_preset_and_command_is_right_or_truly_refused_on_every_host() {
    let manual = manuals_commands();
    assert!(manual.len() > 20);
    let titles = COLUMNS.map(|(title, _)| title).join(" | ");
    let mut matrix =
        format!("| Host | From Linux | {titles} |\n{}|\n", "|---".repeat(2 + COLUMNS.len()));

    for model in models::all() {
        let mut outcomes = COLUMNS.map(|_| Vec::new());
        for bench in model.kernels().map(Bench::new) {
            let presets =
                bench.config.presets.keys().map(|preset| format!("record /db --preset {preset}"));
            let counted =
                ["", "--preset ipc", "--preset cache", "--preset branch-misses", "--topdown"]
                    .map(|options| format!("stat /db {options}"));
            for line in presets.chain(counted).chain(manual.clone()).collect::<BTreeSet<_>>() {
                check(&line, &bench);
            }
            let (major, minor) = bench.kernel.version;
            for ((_, line), outcomes) in COLUMNS.iter().zip(&mut outcomes) {
                outcomes.push((format!("{major}.{minor}"), check(line, &bench)));
            }
        }
        let (major, minor) = model.from;
        matrix += &format!(
            "| {} | {major}.{minor} | {} |\n",
            model.name,
            outcomes.map(|it| cell(&it)).join(" | ")
        );
    }
    assert!(
        include_str!("../../../../docs/testing.md").contains(&matrix),
        "docs/testing.md should have:\n{matrix}"
    );
}

//! What an answer from the history says of itself.

use std::time::Duration;

use cgperf_history::{Build, Coverage, Request, Span};
use cgperf_profile::Key;
use cgperf_proto as api;

fn length(time: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(time)
}

/// What became of the samples that have `[other]` for some key.
fn folding_note(request: &Request, samples: u64) -> String {
    let has = |key| request.query.keys.contains(&key);
    let fate = if has(Key::STACK) && request.drawn_frames.is_some() {
        "are in stacks too light to keep, which end in [other]"
    } else if has(Key::STACK) {
        "are in stacks too light to keep, and have only their leaf under [other], or not even that"
    } else {
        "are in rows too light to keep, and have [other] for some key"
    };
    format!(
        "{samples} samples {fate}. A shorter, later range or a narrower target has more detail."
    )
}

pub fn notes(coverage: &Coverage, request: &Request) -> Vec<String> {
    let Some(Span { start, end }) = coverage.span else {
        return vec!["The history has no window in that range.".into()];
    };
    let mut notes = vec![format!("From the history, {start} to {end}.")];
    notes.extend(coverage.coarse.map(|coarse| {
        format!(
            "Up to {} only sums are left: exact by service, build and function, with the heaviest \
             stacks and lines.",
            coarse.end
        )
    }));
    notes.extend(coverage.uncut.map(|time| {
        format!("Some of it is kept in steps of {}, which are read whole.", length(time))
    }));
    notes.extend((coverage.folded > 0).then(|| folding_note(request, coverage.folded)));
    notes.extend((coverage.unselectable > 0).then(|| {
        format!(
            "Up to {} of its samples are missing, since the history no longer has their pid, \
             thread or cgroup. Their service has them.",
            coverage.unselectable
        )
    }));
    notes
}

pub fn builds(coverage: &Coverage) -> Vec<api::Build> {
    let describe = |(build, span): (&Build, &Span)| api::Build {
        exe: build.exe.to_string(),
        exe_build_id: build.build_id.to_string(),
        image: build.image.to_string(),
        start_unix_ns: span.start.nanoseconds(),
        end_unix_ns: span.end.nanoseconds(),
    };
    coverage.builds.iter().map(describe).collect()
}

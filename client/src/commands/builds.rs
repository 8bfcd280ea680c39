//! Finds the last two builds of a service's program, and when each ran.

use std::collections::BTreeMap;

use cgperf_profile::{Key, Value};
use cgperf_proto::{Build, QueryRequest};

use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render;

/// A program with less than this part of the busiest one's samples is a script or a health check.
const LEAST_SHARE: f64 = 0.05;
/// Two builds whose ends are closer than this, and than a tenth of the shorter's time, both still run.
const SAME_END_NS: u64 = 60_000_000_000;

#[derive(Clone)]
struct Candidate {
    build: Build,
    samples: u64,
}

fn length(build: &Build) -> u64 {
    build.end_unix_ns.saturating_sub(build.start_unix_ns)
}

fn is_later(a: &Build, b: &Build) -> bool {
    if a.end_unix_ns.abs_diff(b.end_unix_ns) < (length(a).min(length(b)) / 10).min(SAME_END_NS) {
        a.start_unix_ns > b.start_unix_ns
    } else {
        a.end_unix_ns > b.end_unix_ns
    }
}

fn take_latest(builds: &mut Vec<Build>) -> Option<Build> {
    let latest =
        (0..builds.len()).reduce(|a, b| if is_later(&builds[b], &builds[a]) { b } else { a });
    latest.map(|index| builds.remove(index))
}

/// The earlier first.
fn last_two(candidates: &[Candidate]) -> Option<[Build; 2]> {
    let mut programs = BTreeMap::<&str, (u64, Vec<Build>)>::new();
    for Candidate { build, samples } in candidates.iter().filter(|it| !it.build.exe.is_empty()) {
        let (sum, builds) = programs.entry(&build.exe).or_default();
        *sum += samples;
        builds.push(build.clone());
    }
    let mut programs: Vec<_> = programs.into_values().collect();
    programs.sort_by_key(|(samples, _)| std::cmp::Reverse(*samples));
    let least = programs.first()?.0 as f64 * LEAST_SHARE;
    programs.retain(|(samples, _)| *samples as f64 >= least);

    if let Some((_, builds)) = programs.iter_mut().find(|(_, builds)| builds.len() > 1) {
        let after = take_latest(builds)?;
        return Some([take_latest(builds)?, after]);
    }
    // A program can have its version in its name. It is then one that took over from another.
    let mut builds: Vec<_> = programs.into_iter().flat_map(|(_, builds)| builds).collect();
    let after = take_latest(&mut builds)?;
    builds.retain(|it| it.end_unix_ns <= after.start_unix_ns + length(&after).min(length(it)) / 2);
    Some([take_latest(&mut builds)?, after])
}

async fn candidates(fleet: &Fleet, subject: &QueryRequest) -> Result<Vec<Candidate>, Failure> {
    let keys = [Key::EXE, Key::EXE_BUILD_ID, Key::IMAGE].map(|key| key.to_string());
    let whole =
        QueryRequest { since_unix_ns: subject.since_unix_ns.or(Some(0)), ..subject.clone() };
    let (table, session) = fleet.query(&whole, &keys, false).await?;
    let candidate = |row: &cgperf_profile::Row| {
        let text =
            |cell: &Value| if *cell == Value::Absent { String::new() } else { cell.to_string() };
        let cells: Vec<_> = row.cells.iter().map(text).collect();
        // Each host tells of it.
        let same = session
            .builds
            .iter()
            .filter(|it| [&it.exe, &it.exe_build_id, &it.image].into_iter().eq(&cells));
        let build = same.cloned().reduce(|a, b| Build {
            start_unix_ns: a.start_unix_ns.min(b.start_unix_ns),
            end_unix_ns: a.end_unix_ns.max(b.end_unix_ns),
            ..a
        })?;
        Some(Candidate { build, samples: row.own.samples })
    };
    Ok(table.rows.iter().filter_map(candidate).filter(|it| it.build.exe != Value::OTHER).collect())
}

/// One side of a comparison.
pub struct BuildSide {
    pub request: QueryRequest,
    pub build: Build,
    /// Within its times, that in which another build had taken its place.
    pub replaced_ns: u64,
}

impl BuildSide {
    async fn of(
        fleet: &Fleet,
        subject: &QueryRequest,
        build: Build,
        all: &[Candidate],
    ) -> Result<Self, Failure> {
        let during = |start, end| QueryRequest {
            since_unix_ns: Some(start),
            until_unix_ns: Some(end),
            build: Some(build.clone()),
            ..subject.clone()
        };
        let mut replaced_ns = 0;
        for other in all.iter().map(|it| &it.build).filter(|other| {
            other.exe == build.exe
                && build.start_unix_ns < other.start_unix_ns
                && other.end_unix_ns < build.end_unix_ns
        }) {
            // It was either rolled back to, or ran beside the other.
            let middle = during(
                other.start_unix_ns + length(other) / 4,
                other.end_unix_ns - length(other) / 4,
            );
            if fleet.query(&middle, &[Key::EXE.to_string()], false).await?.0.rows.is_empty() {
                replaced_ns += length(other);
            }
        }
        Ok(Self { request: during(build.start_unix_ns, build.end_unix_ns), build, replaced_ns })
    }

    /// `profiled_ns` is what the answer to its request covers, which can be more.
    pub fn elapsed_ns(&self, profiled_ns: u64) -> u64 {
        profiled_ns.min(length(&self.build)).saturating_sub(self.replaced_ns)
    }

    pub fn note(&self) -> String {
        let Build { exe, exe_build_id, image, start_unix_ns, end_unix_ns } = &self.build;
        let id = if exe_build_id.is_empty() { "without a build id" } else { exe_build_id };
        let image = if image.is_empty() { String::new() } else { format!(" in {image}") };
        let [start, end] = [*start_unix_ns, *end_unix_ns].map(render::time);
        format!("It is {exe} {id}{image}, which ran from {start} to {end}.")
    }
}

pub async fn last_two_builds(
    fleet: &Fleet,
    subject: &QueryRequest,
) -> Result<[BuildSide; 2], Failure> {
    let all = candidates(fleet, subject).await?;
    let [before, after] = last_two(&all).ok_or_else(|| {
        Failure::new(
            tonic::Code::FailedPrecondition,
            "the history does not have two builds of its program; `perfctl report TARGET --by \
             exe,exe_build_id --since 14d` lists what ran, or give two ranges of time",
        )
    })?;
    Ok([
        BuildSide::of(fleet, subject, before, &all).await?,
        BuildSide::of(fleet, subject, after, &all).await?,
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a name, a build, the hours when it started and ended, and its samples.
    fn chosen(all: &[(&str, &str, u64, u64, u64)]) -> Option<[String; 2]> {
        const HOUR: u64 = 3_600_000_000_000;
        let candidate = |&(exe, id, start, end, samples): &(&str, &str, u64, u64, u64)| Candidate {
            build: Build {
                exe: exe.into(),
                exe_build_id: id.into(),
                image: String::new(),
                start_unix_ns: start * HOUR,
                end_unix_ns: end * HOUR,
            },
            samples,
        };
        last_two(&all.iter().map(candidate).collect::<Vec<_>>())
            .map(|two| two.map(|it| it.exe_build_id))
    }

    #[test]
    fn the_last_two_builds_are_of_the_services_own_program() {
        let two = |a: &str, b: &str| Some([a.to_owned(), b.to_owned()]);
        let (old, script) =
            (("app", "1", 0, 100, 9000), [("sh", "a", 0, 99, 9), ("sh", "b", 99, 300, 9)]);
        let deploys =
            [old, ("app", "2", 100, 299, 9000), ("app", "3", 299, 300, 20), script[0], script[1]];
        assert_eq!(chosen(&deploys), two("2", "3"));
        let rolled_back = [("app", "1", 0, 300, 9000), ("app", "2", 100, 101, 90)];
        assert_eq!(chosen(&rolled_back), two("2", "1"));
        assert_eq!(chosen(&[("app", "2", 90, 100, 90), old]), two("1", "2"));
        assert_eq!(chosen(&[old, ("app-v2", "2", 100, 200, 8000)]), two("1", "2"));
        assert_eq!(chosen(&[old, ("sidecar", "2", 0, 101, 8000), script[0], script[1]]), None);
    }
}

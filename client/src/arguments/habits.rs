//! What people who know perf will type.

use std::io::Read;
use std::path::Path;

use super::{Arguments, Command, ending_of};
use crate::failure::Failure;

/// As many as a filter may compare.
const MAX_CPUS: usize = 64;

/// For perf's commands that have no namesake.
const OUR_WAYS: [(&str, &str); 10] = [
    (
        "probe",
        "add the probe with `perf probe`, and then sample it with `perfctl record TARGET -e probe:NAME`",
    ),
    ("trace", "use `perfctl start TARGET -e syscalls:sys_enter_NAME --stream`"),
    ("sched", "use `perfctl record TARGET --preset off-cpu`, or `perfctl report waits:TARGET`"),
    ("lock", "use `perfctl report waits:TARGET`, or `perfctl threads TARGET` for who holds a lock"),
    ("mem", "use `perfctl record TARGET --preset memory`"),
    ("c2c", "use `perfctl record TARGET --preset memory --by cacheline`"),
    ("kmem", "use `perfctl record TARGET --preset growth`"),
    ("evlist", "use `perfctl show NAME`"),
    ("buildid-list", "use `perfctl report NAME --by dso,build_id`"),
    ("timechart", "use `perfctl report TARGET --by time --step 100ms`, or the page"),
];

/// What to say of a command that only perf has.
pub fn our_way(command: &str) -> Option<Failure> {
    let (_, way) = OUR_WAYS.iter().find(|(perfs, _)| command.eq_ignore_ascii_case(perfs))?;
    Some(Failure::usage(format!("there is no `{command}`; {way}")))
}

/// The filter that passes a list of CPUs.
pub fn cpu_filter(typed: &str) -> Result<String, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.trim().parse::<u32>().ok()?..=last.trim().parse().ok()?)
            .filter(|it| !it.is_empty())
    };
    let ranges = typed.split(',').map(range).collect::<Option<Vec<_>>>();
    match ranges.ok_or("write CPUs like 0,4-7")?.as_slice() {
        [only] => Ok(format!("cpu >= {}, cpu <= {}", only.start(), only.end())),
        all => {
            let cpus = all.iter().cloned().flatten().take(MAX_CPUS + 1);
            let each: Vec<_> = cpus.map(|cpu| format!("cpu == {cpu}")).collect();
            (each.len() <= MAX_CPUS)
                .then(|| each.join(" || "))
                .ok_or(format!("give one range, or at most {MAX_CPUS} CPUs"))
        }
    }
}

/// The filter that passes what both pass.
pub fn both(first: &Option<String>, second: &Option<String>) -> String {
    let given: Vec<_> =
        first.iter().chain(second).map(|it| it.trim()).filter(|it| !it.is_empty()).collect();
    given.join(", ")
}

pub fn is_recording(path: &Path) -> bool {
    let mut magic = [0; 8];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"PERFILE2"
}

impl Arguments {
    /// Fills in what perf would take for granted, or says how to write it here.
    pub fn with_habits(mut self) -> Result<Self, Failure> {
        let output = match &self.command {
            Command::Record { report, .. }
            | Command::Run { report, .. }
            | Command::Report { report, .. } => report.output.as_deref(),
            Command::Diff(diff) => diff.output.as_deref(),
            _ => None,
        };
        self.json |= ending_of(output) == "json";
        let (target, has_command, has_cpus) = match &mut self.command {
            Command::Record { target, session, command, .. } => {
                (target, !command.is_empty(), session.cpu.is_some())
            }
            Command::Start { target, session, .. } => (target, false, session.cpu.is_some()),
            Command::Threads { target, .. } => (target, false, false),
            Command::Stat(stat) if stat.cpu.is_some() => {
                return Err(Failure::usage(
                    "counts are kept by cgroup and not by CPU; use `perfctl record -a -e EVENT --by cpu`",
                ));
            }
            Command::Stat(stat) => (&mut stat.target, !stat.command.is_empty(), false),
            _ => return Ok(self),
        };
        target.all |= has_cpus && !target.is_given();
        match &target.cgroup {
            Some(typed) if typed.starts_with("./") => Err(Failure::usage(format!(
                "a program goes after `--`, as in `perfctl record -- {typed}`"
            ))),
            _ if target.is_given() || has_command => Ok(self),
            _ => Err(Failure::usage(
                "there is no target; give a cgroup's path, labels such as unit=nginx.service, -p PID, or -a for the whole host",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cpus_becomes_a_filter_or_is_refused() {
        assert_eq!(cpu_filter("0-255").unwrap(), "cpu >= 0, cpu <= 255");
        assert_eq!(cpu_filter(" 1, 4 - 5").unwrap(), "cpu == 1 || cpu == 4 || cpu == 5");
        assert!(["", "3-1", "a", "0,1-4000000000"].iter().all(|typed| cpu_filter(typed).is_err()));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let typed: String = (0..random.usize(..8))
                .map(|_| random.choice(['0', '9', '-', ',', ' ']).unwrap())
                .collect();
            assert!(cpu_filter(&typed).map_or(true, |filter| filter.starts_with("cpu ")));
        }
    }
}

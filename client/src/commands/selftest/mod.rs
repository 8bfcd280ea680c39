//! Runs workloads with known answers through each feature that this host has.

mod checks;
mod trial;
pub mod workload;

use std::path::Path;
use std::process::ExitCode;

use cgperf_proto::{self as api, SessionSpec};
use serde::Serialize;
use serde_json::json;
use tonic::Code;

use super::local::{ScratchCgroup, find_daemon};
use super::owned::{Interrupts, Progress};
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render::{self, Grid};
use checks::{CHECKS, Check, Verdict};
use trial::Workload;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
enum Outcome {
    Passed,
    Failed,
    Absent,
}

impl From<Outcome> for &str {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Passed => "passed",
            Outcome::Failed => "failed",
            Outcome::Absent => "absent",
        }
    }
}

#[derive(Serialize)]
struct Line {
    name: &'static str,
    result: Outcome,
    expected: &'static str,
    got: String,
}

struct Bench<'a> {
    fleet: Fleet,
    host: &'a api::GetHostInfoResponse,
    cgroup: ScratchCgroup,
}

impl Bench<'_> {
    async fn run(&self, check: &Check) -> Result<(Outcome, String), Failure> {
        let capability = self
            .host
            .capabilities
            .iter()
            .find(|it| it.name == check.needs)
            .ok_or_else(Failure::old_daemon)?;
        if !capability.available {
            return Ok((Outcome::Absent, capability.detail.clone()));
        }
        let workload = Workload::prepare(check.work, &self.cgroup).await?;
        let spec = SessionSpec {
            cgroup: self.cgroup.path.clone(),
            ..(check.spec)(&workload.layout, &self.host.pmus)
        };
        Ok(match workload.observe(&self.fleet, spec).await {
            Ok(seen) => {
                let Verdict { passed, got } = (check.judge)(&seen);
                (if passed { Outcome::Passed } else { Outcome::Failed }, got)
            }
            // No capability lists single events.
            Err(Failure::Failed { code: Code::FailedPrecondition, message, .. })
                if message.starts_with(api::text::PMU_LACKS) =>
            {
                (Outcome::Absent, message)
            }
            Err(Failure::Failed { message, .. }) => (Outcome::Failed, message),
            Err(other) => return Err(other),
        })
    }

    async fn run_all(&self) -> Result<Vec<Line>, Failure> {
        let progress = Progress::new("{spinner} {pos}/{len} {msg}", Some(CHECKS.len() as u64));
        let mut lines = Vec::new();
        for check in &CHECKS {
            progress.0.set_message(check.name);
            let (result, got) = self.run(check).await?;
            lines.push(Line { name: check.name, result, expected: check.expected, got });
            progress.0.inc(1);
        }
        Ok(lines)
    }
}

fn print(lines: &[Line], host: &api::GetHostInfoResponse) -> std::io::Result<()> {
    let mut rows = Vec::new();
    for Line { name, result, expected, got } in lines {
        let heading = |text: String| [(*name).into(), <&str>::from(*result).into(), text];
        if *result == Outcome::Absent {
            rows.push(heading(got.clone()));
        } else {
            rows.push(heading(format!("expected {expected}")));
            rows.push([String::new(), String::new(), format!("got {got}")]);
        }
    }
    Grid::new(&["CHECK", "RESULT", "DETAIL"], rows).print()?;
    let count = |outcome| lines.iter().filter(|line| line.result == outcome).count();
    let [passed, failed, absent] = [Outcome::Passed, Outcome::Failed, Outcome::Absent].map(count);
    render::print(format_args!(
        "\n{passed} passed, {failed} failed and {absent} absent, on {} with Linux {}.",
        host.cpu_model, host.kernel
    ))
}

pub async fn selftest(socket: &Path, json: bool) -> Result<ExitCode, Failure> {
    let mut interrupts = Interrupts::catch()?;
    let (_private, daemon) = find_daemon(socket).await?;
    let host = daemon.info().await?;
    let of_own_cgroup = SessionSpec {
        pid: Some(std::process::id()),
        events: vec!["page-faults".into()],
        counting: true,
        ..SessionSpec::default()
    };
    let cgroup =
        ScratchCgroup::create(&daemon, &daemon.plan(&of_own_cgroup).await?.cgroup, "selftest")
            .await?;
    let bench = Bench { fleet: Fleet::of(daemon), host: &host, cgroup };

    let lines = tokio::select! {
        lines = bench.run_all() => lines?,
        signal = interrupts.next() => return Ok(ExitCode::from(128 + signal.as_raw() as u8)),
    };
    if json {
        let api::GetHostInfoResponse { version, kernel, architecture, cpu_model, pmus, .. } = &host;
        render::print_json(&json!({
            "checks": lines, "version": version, "kernel": kernel, "architecture": architecture, "cpu_model": cpu_model, "pmus": pmus,
        }))?;
    } else {
        print(&lines, &host)?;
    }
    Ok(ExitCode::from(u8::from(lines.iter().any(|line| line.result == Outcome::Failed))))
}

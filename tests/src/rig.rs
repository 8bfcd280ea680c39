//! A daemon of the test's own, and `perfctl` pointed at it.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use rustix::thread::CapabilitySet;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Owned, binary, eventually, has_root, number, output_of, words};

/// In bytes, as one scrape of `/metrics` has it.
pub struct Memory {
    pub in_uses: f64,
    pub slack: f64,
    /// The resident size and the rings.
    pub actual: f64,
}

pub struct Rig {
    pub daemon: Owned,
    pub http: String,
    command: Command,
    directory: TempDir,
}

impl Rig {
    pub fn start() -> Option<Self> {
        Self::with_config("")
    }

    pub fn with_config(yaml: &str) -> Option<Self> {
        has_root().then(|| Self::launch(Command::new(binary("cgperfd")), yaml))
    }

    /// A daemon that lacks these capabilities.
    pub fn lacking(capabilities: CapabilitySet, yaml: &str) -> Option<Self> {
        let launch = || {
            for capability in capabilities.iter() {
                rustix::thread::remove_capability_from_bounding_set(capability).unwrap();
            }
            Self::launch(Command::new(binary("cgperfd")), yaml)
        };
        // The set is that of the thread which starts it.
        has_root().then(|| std::thread::scope(|scope| scope.spawn(launch).join().unwrap()))
    }

    pub fn without_bpf(yaml: &str) -> Option<Self> {
        Self::lacking(CapabilitySet::BPF | CapabilitySet::SYS_ADMIN, yaml)
    }

    /// `daemon` may wrap the real one, to take privileges from it.
    pub fn launch(mut daemon: Command, yaml: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let file = |name| directory.path().join(name);
        std::fs::write(file("config.yaml"), yaml).unwrap();
        daemon
            .arg("--config")
            .arg(file("config.yaml"))
            .arg("--socket")
            .arg(file("socket"))
            .arg("--state-dir")
            .arg(file("state"));
        daemon.args(["--http", "127.0.0.1:0"]).current_dir(directory.path());
        let (process, http) = Self::spawn_daemon(&mut daemon, &file("log"));
        Self { daemon: process, http, command: daemon, directory }
    }

    fn spawn_daemon(command: &mut Command, log: &std::path::Path) -> (Owned, String) {
        let file = std::fs::File::options().create(true).append(true).open(log).unwrap();
        let earlier = file.metadata().unwrap().len() as usize;
        let mut daemon = Owned::spawn(command.stderr(file));
        let http = eventually("the daemon to listen", || {
            let log = std::fs::read_to_string(log).unwrap().split_off(earlier);
            assert!(daemon.0.try_wait().unwrap().is_none(), "the daemon exited: {log}");
            Some(
                log.split_once("serving http")?
                    .1
                    .split_once("://")?
                    .1
                    .split_once('\n')?
                    .0
                    .to_owned(),
            )
        });
        (daemon, http)
    }

    /// Ends the daemon, and starts another on the same state.
    pub fn restart(&mut self, signal: Signal) {
        self.daemon.signal(signal);
        self.daemon.0.wait().unwrap();
        (self.daemon, self.http) =
            Self::spawn_daemon(&mut self.command, &self.directory.path().join("log"));
    }

    /// Returns whether the daemon took it.
    pub fn reload(&self, yaml: &str) -> bool {
        let earlier = self.log().len();
        std::fs::write(self.file("config.yaml"), yaml).unwrap();
        self.daemon.signal(Signal::HUP);
        let outcomes = [("reloaded the config", true), ("keeps the config", false)];
        eventually("the reload", || {
            outcomes.iter().find(|(line, _)| self.log()[earlier..].contains(line))
        })
        .1
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.file("log")).unwrap_or_default()
    }

    pub fn token(&self) -> String {
        std::fs::read_to_string(self.file("state/http-token")).unwrap().trim().to_owned()
    }

    pub fn grpc_address(&self) -> String {
        self.log().rsplit_once("over TLS on ").unwrap().1.lines().next().unwrap().to_owned()
    }

    /// A path in the rig's temporary directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// It runs in the rig's directory, so that files can be named plainly.
    pub fn perfctl(&self, line: &str) -> Command {
        let mut command = Command::new(binary("perfctl"));
        command
            .env("PERFCTL_ADDR", format!("unix:{}", self.file("socket").display()))
            .env("XDG_CONFIG_HOME", self.file(""))
            .env_remove("SUDO_UID");
        command.args(words(line)).current_dir(self.directory.path());
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        output_of(&mut self.perfctl(line))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("--json {line}"))).unwrap()
    }

    #[track_caller]
    pub fn json_lines(&self, line: &str) -> Vec<Value> {
        self.run(&format!("--json {line}"))
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// What a command that must fail with status 1 says.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> String {
        let output = self.perfctl(line).output().unwrap();
        assert_eq!(
            (output.status.code(), &output.stdout[..]),
            (Some(1), &[][..]),
            "{line}: {output:?}"
        );
        String::from_utf8(output.stderr).unwrap()
    }

    pub fn spawn(&self, line: &str) -> Owned {
        Owned::spawn(self.perfctl(line).stdout(Stdio::piped()).stderr(Stdio::null()))
    }

    /// Returns once the stream is the session's `count`th.
    pub fn subscribe(&self, name: &str, options: &str, count: usize) -> Owned {
        let reader = self.spawn(&format!("stream {name} --json {options}"));
        eventually("the stream to open", || {
            (self.accounting(name)["streams"].as_array()?.len() == count).then_some(())
        });
        reader
    }

    #[track_caller]
    pub fn accounting(&self, name: &str) -> Value {
        self.json(&format!("show {name}"))["accounting"].take()
    }

    /// Returns the status code and the body.
    pub fn get(&self, path: &str) -> (u16, String) {
        Self::fetch(&self.http, path).unwrap()
    }

    pub fn fetch(address: &str, path: &str) -> Option<(u16, String)> {
        let (mut connection, mut answer) =
            (std::net::TcpStream::connect(address).ok()?, String::new());
        write!(connection, "GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").ok()?;
        connection.read_to_string(&mut answer).ok()?;
        Some((answer.get(9..12)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()))
    }

    fn proc(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.daemon.0.id())
    }

    /// Runs a shell's command line in the rig's directory, where `$W` holds the workloads' sources.
    #[track_caller]
    pub fn shell(&self, line: &str) -> String {
        output_of(
            Command::new("sh")
                .args(["-ec", line])
                .env("W", crate::repository().join("tests/workload"))
                .current_dir(self.file("")),
        )
    }

    /// The value of one series on `/metrics`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        self.get("/metrics")
            .1
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    pub fn scrape_memory(&self) -> Memory {
        let metrics = self.get("/metrics").1;
        let value = |name: &str| -> f64 {
            let line = metrics
                .lines()
                .find_map(|line| line.strip_prefix(&format!("cgperf_{name}_bytes ")));
            line.expect(name).parse().unwrap()
        };
        let uses =
            "program process_table ring symbol batch name aggregate unwritten_history stream query";
        Memory {
            in_uses: uses.split(' ').map(value).sum(),
            slack: value("heap_slack"),
            actual: value("process_resident_memory") + value("ring"),
        }
    }

    pub fn holds_open(&self, file: &std::path::Path) -> bool {
        std::fs::read_dir(self.proc("fd"))
            .unwrap()
            .flatten()
            .any(|entry| entry.path().read_link().is_ok_and(|target| target == file))
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(self.proc("fd")).unwrap().count()
    }

    /// Waits until it has no more than `expected`.
    pub fn await_descriptors(&self, expected: usize) {
        eventually("descriptors to be closed", || (self.descriptors() <= expected).then_some(()));
    }

    pub fn resident_bytes(&self) -> u64 {
        self.memory("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        self.memory("VmHWM:")
    }

    /// Of every perf ring, which the resident size leaves out.
    pub fn ring_bytes(&self) -> u64 {
        let size = |line: &str| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
        };
        std::fs::read_to_string(self.proc("maps"))
            .unwrap()
            .lines()
            .filter(|line| line.ends_with("[perf_event]"))
            .filter_map(size)
            .sum()
    }

    fn memory(&self, label: &str) -> u64 {
        let status = std::fs::read_to_string(self.proc("status")).unwrap();
        status
            .split_once(label)
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
            * 1024
    }

    /// Of all its threads, those that have ended too.
    pub fn cpu_time(&self) -> Duration {
        let clock =
            nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(self.daemon.0.id() as i32));
        clock.unwrap().now().unwrap().into()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let log = self.log();
        assert!(
            std::thread::panicking() || !log.contains("panicked"),
            "the daemon panicked:\n{log}"
        );
    }
}

/// Sums the field at `pointer` over the rows of a report whose `key` is `value`.
pub fn sum_where(report: &Value, key: &str, value: impl Into<Value>, pointer: &str) -> u64 {
    let value = value.into();
    report["rows"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row[key] == value)
        .map(|row| number(row.pointer(pointer).unwrap()))
        .sum()
}

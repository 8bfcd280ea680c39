//! Drives `workload/workload.c`.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};

use crate::{Owned, Scratch, binary, words};

pub struct Workload {
    process: Owned,
    output: BufReader<ChildStdout>,
}

impl Workload {
    /// A copy of the workload, outside any scratch cgroup.
    pub fn of(program: &Path, steps: &str) -> Self {
        Self::spawn(Command::new(program).args(words(steps)))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut process = Owned::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        Self { output: BufReader::new(process.0.stdout.take().unwrap()), process }
    }

    pub fn outside(steps: &str) -> Self {
        Self::of(&binary("workload"), steps)
    }

    pub fn start(cgroup: &Scratch, steps: &str) -> Self {
        Self::outside(&format!(
            "{} {steps}",
            shlex::try_quote(&format!("join={}", cgroup.processes().display())).unwrap()
        ))
    }

    /// Runs to its end, and returns what it printed.
    pub fn run(cgroup: &Scratch, steps: &str) -> String {
        Self::start(cgroup, steps).finish()
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim().to_owned()
    }

    /// Waits for it to reach its next pause.
    pub fn paused(mut self) -> Self {
        assert_eq!(self.line(), "paused");
        self
    }

    pub fn resume(self) -> Self {
        self.process.0.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        self
    }

    pub fn tell(&self, line: &str) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// One of the other programs in `workload`. Returns at its first pause.
    pub fn named(cgroup: &Scratch, name: &str, arguments: &str) -> Self {
        Self::spawn(&mut cgroup.shell(&format!("exec {} {arguments}", binary(name).display())))
            .paused()
    }

    pub fn finish(mut self) -> String {
        let text = std::io::read_to_string(self.output).unwrap();
        assert!(self.process.0.wait().unwrap().success(), "the workload failed");
        text.trim().to_owned()
    }
}

//! Programs as fleets run them, and how whole their stacks come out.

use crate::{Rig, Scratch, output_of, tool};

pub struct Runtime {
    pub name: &'static str,
    tool: &'static str,
    build: &'static str,
    pub run: &'static str,
    /// A function that must be seen. Empty for a program without symbols.
    pub shows: &'static str,
}

pub const RUNTIMES: [Runtime; 8] = [
    Runtime {
        name: "C",
        tool: "cc",
        build: "cc -O2 -fomit-frame-pointer $W/stacks.c -o busy",
        run: "./busy compute=5000",
        shows: "recurse",
    },
    Runtime {
        name: "C++",
        tool: "g++",
        build: "g++ -O2 -pthread $W/runtimes/busy.cpp -o busy",
        run: "./busy",
        shows: "shop::Index::fill",
    },
    Runtime {
        name: "Rust",
        tool: "rustc",
        build: "rustc -O $W/runtimes/busy.rs",
        run: "./busy",
        shows: "busy::fill",
    },
    Runtime {
        name: "Go",
        tool: "go",
        build: "CGO_ENABLED=0 go build -ldflags '-s -w' -o busy $W/runtimes/busy.go",
        run: "./busy",
        shows: "main.fill",
    },
    Runtime {
        name: "python3",
        tool: "python3",
        build: "cp $W/runtimes/busy.py .",
        run: "/usr/bin/python3 busy.py",
        shows: "",
    },
    Runtime {
        name: "xz",
        tool: "xz",
        build: "head -c 12M /dev/urandom > noise",
        run: "xz -kf noise",
        shows: "",
    },
    Runtime {
        name: "Node",
        tool: "node",
        build: "cp $W/runtimes/busy.js .",
        run: "node busy.js",
        shows: "fibonacci",
    },
    Runtime {
        name: "JVM",
        tool: "javac",
        build: "javac -d . $W/runtimes/Busy.java",
        run: "java -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit Busy",
        shows: "Busy.fibonacci",
    },
];

const ENTRY_POINTS: [&str; 9] = [
    "__libc_start_main",
    "start_thread",
    "clone3",
    "_dl_start",
    "runtime.goexit",
    "runtime.mstart",
    "runtime.rt0_go",
    // The scheduler's own stack starts afresh at these.
    "runtime.morestack",
    "runtime.mcall",
];

/// In per cent of the samples.
#[derive(Debug)]
pub struct Quality {
    pub whole: f64,
    pub named: f64,
}

impl Quality {
    /// Each stack is leaf first, with its samples.
    pub fn of(stacks: &[(Vec<String>, u64)]) -> Self {
        let share = |test: &dyn Fn(&[String]) -> bool| -> f64 {
            stacks.iter().filter(|(stack, _)| test(stack)).map(|(_, samples)| *samples).sum::<u64>()
                as f64
        };
        let is_entry = |name: &String| ENTRY_POINTS.iter().any(|entry| name.contains(entry));
        let is_named = |name: &String| !name.contains("+0x") && name != "[unknown]";
        let all = share(&|_| true) / 100.0;
        Self {
            whole: share(&|stack| stack.iter().rev().take(4).any(is_entry)) / all,
            named: share(&|stack| stack.first().is_some_and(is_named)) / all,
        }
    }
}

impl Runtime {
    pub fn build(&self, rig: &Rig) -> Option<String> {
        tool(self.tool).map(|_| rig.shell(self.build))
    }

    /// The stacks of a session with default options.
    pub fn profile(&self, rig: &Rig) -> Vec<(Vec<String>, u64)> {
        let cgroup = Scratch::create();
        rig.run(&format!("start {cgroup} --name s"));
        let printed = output_of(
            cgroup.shell(&format!("echo $$; exec {}", self.run)).current_dir(rig.file("")),
        );
        rig.run("stop s");
        let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", printed.lines().next().unwrap()));
        let stack = |line: &str| {
            let (stack, samples) = line.rsplit_once(' ').unwrap();
            (stack.rsplit(';').map(String::from).collect(), samples.parse().unwrap())
        };
        rig.run("report s --format folded --weight-by samples").lines().map(stack).collect()
    }
}

//! The installed Pythons, JVMs and Nodes, and the same programs in each language.

use std::path::PathBuf;

use crate::{Rig, Scratch, Workload, repository, skip, tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Python,
    Java,
    JavaScript,
}

#[derive(Debug)]
pub struct Installed {
    pub language: Language,
    pub program: PathBuf,
}

impl Language {
    pub const ALL: [Self; 3] = [Self::Python, Self::Java, Self::JavaScript];

    /// As a frame has it.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::Java => "java",
            Self::JavaScript => "javascript",
        }
    }

    /// Of a program in `tests/workload/runtimes`, such as `split`.
    pub fn source(self, name: &str) -> String {
        match self {
            Self::Python => format!("{name}.py"),
            Self::Java => format!("{}{}.java", name[..1].to_uppercase(), &name[1..]),
            Self::JavaScript => format!("{name}.js"),
        }
    }

    /// The distribution's Python is stripped, and is not position-independent.
    pub fn of_system(self) -> Option<Installed> {
        let program = match self {
            Self::Python => Some(PathBuf::from("/usr/bin/python3"))
                .filter(|it| it.exists())
                .or_else(|| skip("it needs /usr/bin/python3"))?,
            Self::Java => tool("java")?.get_program().into(),
            Self::JavaScript => tool("node")?.get_program().into(),
        };
        Some(Installed { language: self, program })
    }

    /// The system's, and those that `tests/install-tools` or `tests/runtimes` has installed.
    pub fn installed(self) -> Vec<Installed> {
        let name = match self {
            Self::Python => "python",
            Self::Java => "java",
            Self::JavaScript => "node",
        };
        let directory = std::env::var_os("CGPERF_RUNTIMES")
            .map_or(repository().join("target/runtimes"), PathBuf::from);
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        let own = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(name));
        let mut programs: Vec<_> =
            own.map(|entry| entry.path().join("bin").join(name)).filter(|it| it.exists()).collect();
        programs.sort();
        let others = programs.into_iter().map(|program| Installed { language: self, program });
        self.of_system().into_iter().chain(others).collect()
    }
}

impl Installed {
    /// Puts a program in the rig's directory, and returns the command line that runs it.
    pub fn prepare(&self, rig: &Rig, name: &str) -> String {
        let (source, program) = (self.language.source(name), self.program.display());
        rig.shell(&format!("cp $W/runtimes/{source} ."));
        let Some(class) = source.strip_suffix(".java") else {
            return format!("{program} {source}");
        };
        if !rig.file(&format!("{class}.class")).exists() {
            rig.shell(&format!("javac --release 8 -nowarn {source}"));
        }
        format!("{program} {class}")
    }

    /// Returns at its first pause.
    pub fn start_split(&self, rig: &Rig, cgroup: &Scratch, arguments: &str) -> Workload {
        let line = format!("exec {} {arguments}", self.prepare(rig, "split"));
        Workload::spawn(cgroup.shell(&line).current_dir(rig.file(""))).paused()
    }
}

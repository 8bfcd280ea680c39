//! A cgroup that a test makes, and removes.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use cgperf_kernel::cgroup::Hierarchy;

pub struct Scratch {
    /// From the hierarchy's root.
    pub path: String,
    pub directory: PathBuf,
}

impl Scratch {
    /// At the root of the hierarchy that takes perf events.
    pub fn create() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name =
            format!("cgperf-test-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        Self::at(format!("/{name}"), Hierarchy::find().unwrap().mount().directory.join(name))
    }

    fn at(path: String, directory: PathBuf) -> Self {
        std::fs::create_dir(&directory).unwrap();
        Self { path, directory }
    }

    pub fn child(&self, name: &str) -> Self {
        Self::at(format!("{}/{name}", self.path), self.directory.join(name))
    }

    /// Lets its children have CPU quotas. Where that controller is apart, returns its counterpart there.
    pub fn allow_quotas_below(&self) -> Option<Self> {
        let apart = self.for_controller("cpu");
        let _ = std::fs::write(self.directory.join("cgroup.subtree_control"), "+cpu");
        apart
    }

    /// Its namesake where the controller is apart from perf events, as on hybrid and v1 hosts.
    pub fn for_controller(&self, controller: &str) -> Option<Self> {
        let directory =
            Hierarchy::find().unwrap().mount_for(controller)?.directory.join(&self.path[1..]);
        (directory != self.directory).then(|| Self::at(self.path.clone(), directory))
    }

    pub fn processes(&self) -> PathBuf {
        self.directory.join("cgroup.procs")
    }

    /// A shell's command line, to be run in this cgroup.
    pub fn shell(&self, line: &str) -> std::process::Command {
        let mut shell = std::process::Command::new("sh");
        shell.arg("-c").arg(format!("echo 0 > \"$0\" || exit; {line}")).arg(self.processes());
        shell
    }

    pub fn admit(&self, pid: u32) {
        std::fs::write(self.processes(), pid.to_string()).unwrap();
    }
}

impl std::fmt::Display for Scratch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // A thread that has exited can stay in its cgroup for a moment.
        for _ in 0..500 {
            if std::fs::remove_dir(&self.directory).is_ok() {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(std::thread::panicking(), "cannot remove {}", self.directory.display());
    }
}

/// Cgroups in the kubelet's layout, and the entries that it would make in a log directory.
pub struct Pod {
    pub container: Scratch,
    pub cgroup: Scratch,
    pub id: String,
    pub log_entries: [PathBuf; 2],
}

impl Pod {
    pub fn create(
        under: &Scratch,
        logs: &std::path::Path,
        [namespace, pod, container]: [&str; 3],
    ) -> Self {
        let hex = |digits| {
            std::iter::repeat_with(|| fastrand::digit(16)).take(digits).collect::<String>()
        };
        let (uid, id) = ([8, 4, 4, 4, 12].map(hex).join("-"), hex(64));
        let log_entries = [
            logs.join(format!("pods/{namespace}_{pod}_{uid}")),
            logs.join(format!("containers/{pod}_{namespace}_{container}-{id}.log")),
        ];
        log_entries.iter().for_each(|entry| std::fs::create_dir_all(entry).unwrap());
        let cgroup = under.child(&format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_")));
        Self {
            container: cgroup.child(&format!("cri-containerd-{id}.scope")),
            cgroup,
            id,
            log_entries,
        }
    }
}

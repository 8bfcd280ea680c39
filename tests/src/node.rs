//! A machine within this one, for Kubernetes or Docker to take over: namespaces of its own, and
//! cgroups below the test's. It has no route out. See `node/boot`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::{Owned, binary, eventually, has_root, output_of, repository, skip, tool};

/// The node's cgroup in one of the host's hierarchies.
struct Root(PathBuf);

impl Drop for Root {
    fn drop(&mut self) {
        eventually("the node's cgroups to empty", || {
            let mut find = Command::new("find");
            let _ = find.arg(&self.0).args(["-type", "d", "-delete"]).output();
            (!self.0.exists()).then_some(())
        });
    }
}

/// Each as `DIRECTORY TYPE OPTIONS`, with the directory of this process's cgroup in it.
fn hierarchies() -> Vec<(String, PathBuf)> {
    let mut found = Vec::new();
    for line in std::fs::read_to_string("/proc/self/cgroup").unwrap().lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let (kind, options) =
            if controllers.is_empty() { ("cgroup2", "rw") } else { ("cgroup", controllers) };
        let mut findmnt = Command::new("findmnt");
        let mount = findmnt.args(["-nf", "-o", "TARGET", "-t", kind, "-O", options]).output();
        let mount = String::from_utf8(mount.unwrap().stdout).unwrap().trim().to_owned();
        if !mount.is_empty() {
            found.push((format!("{mount} {kind} {options}\n"), Path::new(&mount).join(&path[1..])));
        }
    }
    found
}

fn make_cgroup(directory: &Path) {
    std::fs::create_dir(directory).unwrap();
    // A cpuset of version 1 starts empty.
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if let Ok(above) = std::fs::read(directory.with_file_name(file)) {
            let _ = std::fs::write(directory.join(file), above);
        }
    }
}

/// A shell that joins these cgroups, and then runs its further arguments.
fn shell_in(cgroups: impl Iterator<Item = PathBuf>) -> Command {
    let join = |cgroup: PathBuf| format!("echo 0 > {}/cgroup.procs; ", cgroup.display());
    let mut shell = Command::new("sh");
    shell.args(["-ec", &(cgroups.map(join).collect::<String>() + "exec \"$@\""), "sh"]);
    shell
}

/// The fields are dropped in the order in which it must be taken down.
pub struct Node {
    _unshare: Owned,
    first_process: String,
    roots: Vec<Root>,
    directory: TempDir,
}

impl Node {
    /// It has `cgperf.tar`, the daemon's image, and `shop.tar`, the workload's.
    pub fn start(name: &str) -> Option<Self> {
        for program in ["buildah", "containerd", "jq", "ip"] {
            tool(program).filter(|_| has_root())?;
        }
        if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
            return skip("it needs cgroup v1 or hybrid; tests/vm/systemd has a node on v2");
        }
        let (directory, hierarchies) = (tempfile::tempdir().unwrap(), hierarchies());
        let mut roots = Vec::new();
        for (_, own) in &hierarchies {
            let root = own.join(format!("cgperf-test-{}-{name}", std::process::id()));
            make_cgroup(&root);
            make_cgroup(&root.join("init"));
            roots.push(Root(root));
        }
        let mounts: String = hierarchies.into_iter().map(|(mount, _)| mount).collect();
        std::fs::write(directory.path().join("hierarchies"), mounts).unwrap();

        let mut unshare = shell_in(roots.iter().map(|root| root.0.clone()));
        unshare.args(crate::words(
            "unshare --mount --net --pid --cgroup --ipc --uts --fork --kill-child --mount-proc",
        ));
        unshare.arg(repository().join("tests/node/boot")).current_dir(&directory);
        let mut unshare = Owned::spawn(unshare.stdin(Stdio::null()));
        eventually("the node to boot", || {
            assert!(unshare.0.try_wait().unwrap().is_none(), "the node failed to boot");
            directory.path().join("booted").exists().then_some(())
        });
        let first_process =
            output_of(Command::new("pgrep").arg("-P").arg(unshare.0.id().to_string()));
        let node = Self {
            first_process: first_process.trim().into(),
            _unshare: unshare,
            roots,
            directory,
        };
        node.make_images();
        Some(node)
    }

    fn make_images(&self) {
        let script = r#"
            mv "$(OUTPUT=$PWD "$0/deploy/package" image)" cgperf.tar
            cc -static -O0 -g -pthread -Wl,--build-id "$0/tests/workload/workload.c" -o shop
            cc -static "$0/tests/workload/pause.c" -o pause
            "$0/tests/node/image" shop shop"#;
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).arg(repository()).current_dir(&self.directory);
        output_of(shell.env("BINARIES", binary("cgperfd").parent().unwrap()));
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A command line for bash on the node, where `$REPOSITORY` is set and our programs are on the path.
    pub fn command(&self, line: &str) -> Command {
        let mut path = vec![
            binary("perfctl").parent().unwrap().to_owned(),
            repository().join("target/kubernetes/bin"),
        ];
        path.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
        let mut command = shell_in(self.roots.iter().map(|root| root.0.join("init")));
        command.args(["nsenter", "--mount", "--net", "--pid", "--cgroup", "--ipc", "--uts"]);
        command.args(["--target", &self.first_process]);
        command.args(["env", "-C"]).arg(self.directory.path());
        command.args(["bash", "-eo", "pipefail", "-c", line]).stdin(Stdio::null());
        command.env_clear().env("PATH", std::env::join_paths(path).unwrap());
        command.env("HOME", self.file("")).env("KUBECONFIG", self.file("kubeconfig"));
        command.env("REPOSITORY", repository());
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        output_of(&mut self.command(line)).trim().to_owned()
    }

    /// `None` if it fails.
    pub fn attempt(&self, line: &str) -> Option<String> {
        let output = self.command(line).output().unwrap();
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line)).unwrap()
    }

    /// Runs it until it succeeds with an output that passes. Pods are slow, and so are the tries.
    #[track_caller]
    pub fn until(&self, line: &str, passes: impl Fn(&str) -> bool) -> String {
        const TRIES: usize = 300;
        for _ in 0..TRIES {
            match self.attempt(line) {
                Some(output) if passes(&output) => return output,
                _ => std::thread::sleep(std::time::Duration::from_millis(500)),
            }
        }
        panic!("gave up on `{line}`, which gives {:?}", self.command(line).output().unwrap());
    }
}

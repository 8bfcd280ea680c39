//! A busy host: containers of several languages, a build job, and steady deploys.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use cgperf_tests::{Mount, Owned, Pod, Scratch, eventually, output_of, repository};

const CONTAINERS: usize = 200;
const DEPLOY_INTERVAL: Duration = Duration::from_secs(2);
/// Of the deploys of compiled programs, one in so many is of a new build.
const DEPLOYS_PER_BUILD: usize = 5;
/// Both compiled programs are linked with this build id, which each image changes.
const BUILD_ID: &[u8; 20] = b"a build id to change";

#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    images: usize,
    command: &'static str,
}

const KINDS: [Kind; 5] = [
    Kind { name: "cpp", images: 12, command: "/program" },
    Kind { name: "go", images: 8, command: "/program" },
    Kind { name: "python", images: 4, command: "/usr/bin/python3 /service.py" },
    Kind { name: "java", images: 3, command: "java -Xmx64m -cp / Service" },
    Kind { name: "node", images: 3, command: "node /service.js" },
];

const COMPILE: &str = r#"
    mkdir common; cp "$0"/host/* "$0/service.c" common
    g++ -O2 -pthread -Wl,--build-id="0x$1" common/service.cpp -o cpp
    CGO_ENABLED=0 go build -ldflags "-s -w -B 0x$1" -o go common/service.go
    javac common/Service.java"#;

/// Its root is an overlay of its image on the host's files, which stand for a base image. Like most
/// images it has no debug files.
const ENTER: &str = r#"
    mount -t overlay -o "lowerdir=$0:$PWD/common:/" none root
    mount -t proc proc root/proc; mount -t tmpfs tmpfs root/tmp; mount --rbind /dev root/dev
    [ ! -d root/usr/lib/debug ] || mount -t tmpfs tmpfs root/usr/lib/debug
    cd root; pivot_root . mnt; umount -l /mnt; exec "$@""#;

struct Container {
    process: Option<Owned>,
    pod: Pod,
}

impl Drop for Container {
    fn drop(&mut self) {
        drop(self.process.take());
        let members = || std::fs::read_to_string(self.pod.container.processes()).unwrap();
        eventually("a container to end", || members().is_empty().then_some(()));
        self.pod.log_entries.iter().for_each(|entry| std::fs::remove_dir(entry).unwrap());
    }
}

pub struct Host {
    /// Has the images, which may not lie within the layer below them, and the kubelet's logs.
    files: Mount,
    pub top: Scratch,
}

impl Host {
    pub fn prepare() -> Self {
        let host = Self { files: Mount::ext4("2G"), top: Scratch::create() };
        let mut shell = Command::new("sh");
        shell.args(["-ec", COMPILE]).arg(repository().join("tests/workload"));
        output_of(shell.arg(hex::encode(BUILD_ID)).current_dir(host.files.path()));
        std::fs::create_dir(host.files.path().join("root")).unwrap();
        host
    }

    pub fn logs(&self) -> PathBuf {
        self.files.path().join("logs")
    }

    fn make_image(&self, kind: Kind, build: usize) -> PathBuf {
        let image = self.files.path().join(format!("image-{build}"));
        std::fs::create_dir(&image).unwrap();
        let (compiled, own) = (self.files.path().join(kind.name), image.join("program"));
        if let Ok(mut program) = std::fs::read(&compiled) {
            let at = program.windows(BUILD_ID.len()).position(|it| it == BUILD_ID).unwrap();
            program[at..at + 8].copy_from_slice(&build.to_le_bytes());
            std::fs::copy(compiled, &own).unwrap();
            std::fs::write(&own, program).unwrap();
            // As a runtime does once it has unpacked an image.
            std::fs::File::open(own).unwrap().sync_all().unwrap();
        }
        image
    }

    fn start(&self, service: &str, image: &Path, command: &str, output: Stdio) -> Container {
        let name = format!("{service}-{:05x}", fastrand::u32(..1 << 20));
        let pod = Pod::create(&self.top, &self.logs(), ["prod", &name, service]);
        let line = format!(
            "exec unshare --mount --pid --fork --kill-child sh -ec \"$ENTER\" {} {command}",
            image.display()
        );
        let mut shell = pod.container.shell(&line);
        shell.env("ENTER", ENTER).current_dir(self.files.path());
        Container { process: Some(Owned::spawn(shell.stdin(Stdio::piped()).stdout(output))), pod }
    }

    fn deploy_until(&self, started: mpsc::Sender<()>, stop: mpsc::Receiver<()>) {
        let kinds: Vec<_> = KINDS.iter().flat_map(|kind| vec![*kind; kind.images]).collect();
        let mut images: Vec<_> =
            kinds.iter().enumerate().map(|(build, kind)| self.make_image(*kind, build)).collect();
        let start = |index: usize, images: &[PathBuf]| {
            let (image, kind) = (index % kinds.len(), kinds[index % kinds.len()]);
            let service = format!("{}-{image}", kind.name);
            self.start(&service, &images[image], kind.command, Stdio::null())
        };
        let mut containers: Vec<_> = (0..CONTAINERS).map(|index| start(index, &images)).collect();
        drop(started);
        for deploy in kinds.len().. {
            if stop.recv_timeout(DEPLOY_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            // In steps that mix the languages.
            let index = deploy * 7 % CONTAINERS;
            if deploy % DEPLOYS_PER_BUILD == 0 {
                images[index % kinds.len()] = self.make_image(kinds[index % kinds.len()], deploy);
            }
            containers[index] = start(index, &images);
        }
    }

    /// Runs it for as long as `observe` takes.
    pub fn run<T>(&self, observe: impl FnOnce(&BuildJob) -> T) -> T {
        let ((started, all_started), (stop, stopped)) = (mpsc::channel(), mpsc::channel());
        std::thread::scope(|scope| {
            scope.spawn(|| self.deploy_until(started, stopped));
            let _ = all_started.recv();
            let progress = self.files.path().join("compiled");
            let output = std::fs::File::create(&progress).unwrap().into();
            let container =
                self.start("build", &self.files.path().join("image-0"), "/build", output);
            let outcome = observe(&BuildJob { container, progress });
            drop(stop);
            outcome
        })
    }
}

pub struct BuildJob {
    container: Container,
    progress: PathBuf,
}

impl BuildJob {
    /// So far: its CPU time, and how many files it has compiled.
    pub fn progress(&self) -> (Duration, u64) {
        let stat = self.container.pod.container.directory.join("cpu.stat");
        let stat = std::fs::read_to_string(stat).expect("it needs cgroup v2 or hybrid");
        let used = stat.lines().find_map(|line| line.strip_prefix("usage_usec ")).unwrap();
        (Duration::from_micros(used.parse().unwrap()), self.progress.metadata().unwrap().len())
    }
}

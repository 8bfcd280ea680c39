//! Things that stall or go away under the daemon.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, RwLock};

use tempfile::TempDir;

use crate::{Owned, binary, eventually, output_of, repository, skip, tool, words};

/// On a directory of its own.
pub struct Mount(TempDir);

impl Mount {
    /// `arguments` are those of `mount`, but for the directory.
    pub fn new(arguments: &str) -> Self {
        let mount = Self(tempfile::tempdir().unwrap());
        output_of(Command::new("mount").args(words(arguments)).arg(mount.path()));
        mount
    }

    /// A file system with a disk of its own. `size` is like `32M`.
    pub fn ext4(size: &str) -> Self {
        let disk = tempfile::NamedTempFile::new().unwrap();
        output_of(Command::new("mkfs.ext4").arg("-qF").arg(disk.path()).arg(size));
        Self::new(&format!("-o loop {}", disk.path().display()))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.path()).output();
    }
}

/// Until it is dropped, whoever writes to the mount waits.
pub struct Frozen<'a>(&'a Mount);

impl<'a> Frozen<'a> {
    pub fn new(mount: &'a Mount) -> Self {
        output_of(Command::new("fsfreeze").arg("--freeze").arg(mount.path()));
        Self(mount)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = Command::new("fsfreeze").arg("--unfreeze").arg(self.0.path()).output();
    }
}

/// Has the workload under every name. See `workload/stalling.c`.
pub struct StallingMount {
    mount: Mount,
    _server: Owned,
    files: TempDir,
}

impl StallingMount {
    pub fn start() -> Option<Self> {
        if !Path::new("/dev/fuse").exists() || !Path::new("/usr/include/fuse3").exists() {
            return skip("it needs /dev/fuse and libfuse3-dev");
        }
        let (files, mount) = (tempfile::tempdir().unwrap(), Mount(tempfile::tempdir().unwrap()));
        let [server, gate] = ["stalling", "gate"].map(|name| files.path().join(name));
        File::create(&gate).unwrap();
        let source = repository().join("tests/workload/stalling.c");
        output_of(
            tool("cc")?.arg(source).args(["-I/usr/include/fuse3", "-lfuse3", "-o"]).arg(&server),
        );
        let server =
            Owned::spawn(Command::new(server).arg(binary("workload")).arg(gate).arg(mount.path()));
        eventually("the mount", || mount.path().join("any").exists().then_some(()));
        Some(Self { mount, _server: server, files })
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.mount.path().join(name)
    }

    /// Until the result is dropped.
    pub fn stall(&self) -> Stall {
        let gate = File::open(self.files.path().join("gate")).unwrap();
        gate.lock().unwrap();
        Stall(gate)
    }
}

pub struct Stall(File);

impl Drop for Stall {
    fn drop(&mut self) {
        // A child that is being spawned may have a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

/// Answers every request with one file, once `gate` lets it read.
pub struct Debuginfod {
    pub url: String,
    pub gate: Arc<RwLock<()>>,
}

impl Debuginfod {
    pub fn serving(file: &Path) -> Self {
        let (listener, gate) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<RwLock<()>>::default());
        let server =
            Self { url: format!("http://{}", listener.local_addr().unwrap()), gate: gate.clone() };
        let body = std::fs::read(file).unwrap();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                drop(gate.read());
                let head = format!(
                    "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                    body.len()
                );
                let _ = client.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        server
    }
}

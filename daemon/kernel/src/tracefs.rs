//! The catalogue of tracepoints.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use cgperf_record::tracepoint::Format;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::list_directory;

#[derive(Debug)]
pub struct Tracefs {
    events: PathBuf,
    _private_mount: Option<OwnedFd>,
}

impl Tracefs {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { events: root.into().join("events"), _private_mount: None }
    }

    /// The host's mount, or else one that is attached nowhere and so changes nothing on the host.
    pub fn find() -> Option<Self> {
        let mounted = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"].map(Self::at);
        mounted.into_iter().find(|tracefs| tracefs.events.is_dir()).or_else(Self::mount_privately)
    }

    fn mount_privately() -> Option<Self> {
        let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC).ok()?;
        fsconfig_create(&context).ok()?;
        let read_only = MountAttrFlags::MOUNT_ATTR_RDONLY;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, read_only).ok()?;
        let events = format!("/proc/self/fd/{}/events", mount.as_raw_fd()).into();
        Some(Self { events, _private_mount: Some(mount) })
    }

    /// Every `system:name`.
    pub fn names(&self) -> Vec<String> {
        let in_system = |system: String| {
            let directory = self.events.join(&system);
            let names = list_directory(&directory).into_iter();
            names
                .filter(|name| name != "enable" && name != "filter")
                .map(move |name| format!("{system}:{name}"))
        };
        list_directory(&self.events).into_iter().flat_map(in_system).collect()
    }

    pub fn format(&self, system: &str, name: &str) -> Option<Format> {
        let text = std::fs::read_to_string(self.events.join(system).join(name).join("format"));
        Format::parse(&text.ok()?)
    }
}

//! A real container, whose cgroups lie under a scratch one.

use std::path::Path;
use std::process::Command;

use cgperf_kernel::cgroup::Hierarchy;
use serde_json::{Value, json};

use crate::{Scratch, output_of, tool};

/// Removes the cgroups that a runtime leaves behind in a hybrid host's other hierarchies.
pub struct Container(String);

impl Container {
    pub fn under(cgroup: &Scratch) -> Self {
        Self(cgroup.path.clone())
    }

    /// The command that runs it, from the root file system in `bundle/rootfs`.
    pub fn command(
        &self,
        bundle: &Path,
        name: &str,
        arguments: &[&str],
        adjust: impl FnOnce(&mut Value),
    ) -> Option<Command> {
        let config = bundle.join("config.json");
        let _ = std::fs::remove_file(&config);
        output_of(tool("runc")?.arg("spec").current_dir(bundle));
        let mut spec: Value = serde_json::from_slice(&std::fs::read(&config).unwrap()).unwrap();
        (spec["process"]["terminal"], spec["process"]["rlimits"], spec["root"]["readonly"]) =
            (false.into(), json!([]), false.into());
        (spec["process"]["args"], spec["linux"]["cgroupsPath"]) =
            (arguments.into(), format!("{}/{name}", self.0).into());
        adjust(&mut spec);
        std::fs::write(config, spec.to_string()).unwrap();
        let mut runc = tool("runc")?;
        runc.args(["--root", "runc-state", "run", name]).current_dir(bundle);
        Some(runc)
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let own = Hierarchy::find().unwrap().mount().directory.clone();
        let others = std::fs::read_dir("/sys/fs/cgroup")
            .unwrap()
            .flatten()
            .map(|entry| entry.path())
            .filter(|mount| *mount != own);
        for directory in
            others.map(|mount| mount.join(&self.0[1..])).filter(|directory| directory.is_dir())
        {
            let _ = Command::new("find").arg(directory).args(["-type", "d", "-delete"]).status();
        }
    }
}

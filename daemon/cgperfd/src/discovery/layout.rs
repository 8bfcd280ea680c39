//! What a cgroup's path says of its owner, in the layouts of systemd and of container runtimes.

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Owner<'a> {
    pub unit: Option<&'a str>,
    pub container_id: Option<&'a str>,
    pub pod_uid: Option<String>,
    pub nomad_task: Option<&'a str>,
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn is_container_id(text: &str) -> bool {
    text.len() == 64 && is_hex(text)
}

fn container_id(name: &str) -> Option<&str> {
    let id = name.trim_end_matches(".scope").rsplit('-').next()?;
    // conmon only watches the container whose id it carries.
    (is_container_id(id) && !name.contains("conmon-")).then_some(id)
}

fn pod_uid(name: &str) -> Option<String> {
    let uid = name
        .strip_prefix("pod")
        .or_else(|| Some(name.strip_suffix(".slice")?.rsplit_once("-pod")?.1))?;
    let digits = uid.replace(['_', '-'], "");
    (digits.len() == 32 && is_hex(&digits)).then(|| uid.replace('_', "-"))
}

impl<'a> Owner<'a> {
    /// Containers and units nest, and the innermost one counts.
    pub fn of(path: &'a str) -> Self {
        let mut owner = Self::default();
        for name in path.split('/') {
            // Without its systemd driver, a runtime puts SLICE:PREFIX:ID under its own unit.
            if let [slice, _, id] = name.split(':').collect::<Vec<_>>()[..]
                && is_container_id(id)
            {
                owner = Self { container_id: Some(id), pod_uid: pod_uid(slice), ..Self::default() };
                continue;
            }
            if let Some(uid) = pod_uid(name) {
                owner = Self { pod_uid: Some(uid), ..Self::default() };
            }
            owner.container_id = container_id(name).or(owner.container_id);
            if name.ends_with(".service") || name.ends_with(".scope") {
                owner.unit = Some(name);
                owner.nomad_task = name
                    .strip_suffix(".scope")
                    .and_then(|stem| stem.split_once('.'))
                    .filter(|_| path.contains("/nomad.slice/"))
                    .map(|(_, task)| task);
            }
        }
        owner
    }

    /// The unit's name, without what differs from one instance to the next.
    pub fn unit_stem(&self) -> Option<&'a str> {
        let (mut stem, kind) = self.unit?.rsplit_once('.')?;
        while let Some((head, _)) = stem.rsplit_once('-').filter(|(_, tail)| {
            kind == "scope" && is_hex(tail.trim_start_matches(['r', 'u', 'p', 'i']))
        }) {
            stem = head;
        }
        stem.split('@').next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gives_its_container_and_pod() {
        let (id, uid) = ("1f".repeat(32), "0a1b2c3d-0000-4000-8000-00000000000f");
        let layouts = [
            (
                "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_D.slice/\
                 cri-containerd-ID.scope",
                true,
                true,
            ),
            ("/kubepods.slice/kubepods-podU_D.slice/crio-ID.scope/container", true, true),
            ("/kubepods.slice/kubepods-podU_D.slice/crio-conmon-ID.scope", false, true),
            ("/kubepods/besteffort/podUID/ID", true, true),
            (
                "/system.slice/containerd.service/kubepods-burstable-podU_D.slice:cri-containerd:\
                 ID",
                true,
                true,
            ),
            (
                "/system.slice/containerd.service/kubepods-podU_D.slice:cri-containerd:ID/init",
                true,
                true,
            ),
            ("/system.slice/containerd.service/system.slice:docker:ID", true, false),
            (
                "/docker-NODE.scope/kubelet.slice/kubelet-kubepods-podU_D.slice/cri-containerd-ID.\
                 scope",
                true,
                true,
            ),
            ("/docker-NODE.scope/kubelet.slice/kubelet-kubepods-podU_D.slice", false, true),
            ("/system.slice/docker-ID.scope", true, false),
            ("/docker/ID/init", true, false),
            ("/user.slice/user-1.slice/user@1.service/user.slice/libpod-ID.scope", true, false),
            ("/ecs/5c2e/ID", true, false),
            ("/system.slice/podman.service", false, false),
        ];
        for (layout, has_container, has_pod) in layouts {
            let path = layout
                .replace("U_D", &uid.replace('-', "_"))
                .replace("UID", uid)
                .replace("ID", &id)
                .replace("NODE", &"e".repeat(64));
            let owner = Owner::of(&path);
            assert_eq!(
                (owner.container_id, owner.pod_uid.as_deref()),
                (has_container.then_some(&*id), has_pod.then_some(uid)),
                "{layout}"
            );
        }
        assert_eq!(
            Owner::of(&format!("/kubepods/pod{}", "a".repeat(32))).pod_uid,
            Some("a".repeat(32))
        );
        assert_eq!(
            Owner::of(&format!("/containerd.service/a.slice:cri-containerd:{id}")).unit,
            None
        );
        assert_eq!(Owner::of("/nomad.slice/share.slice/0a-1b.web.scope").nomad_task, Some("web"));
        let stems =
            ["/a/getty@tty1.service", "/session-12.scope", "/run-r0f3.scope", "/web-2.service/x"]
                .map(|path| Owner::of(path).unit_stem().unwrap());
        assert_eq!(stems, ["getty", "session", "run", "web-2"]);
    }
}

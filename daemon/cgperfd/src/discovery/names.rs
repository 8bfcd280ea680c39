//! The names of containers and pods, and the labels that they give a cgroup.

use std::collections::BTreeMap;
use std::path::Path;

use cgperf_profile::{Key, Labels};
use hashbrown::HashMap;

use super::layout::{Owner, is_container_id};
use crate::config::Discovery;

pub const STANDARD_LABELS: [&str; 7] =
    ["service_name", "unit", "container", "container_id", "image", "pod", "namespace"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    pub name: String,
    pub image: String,
    /// What Compose or Swarm calls it.
    pub service: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
}

/// What one source knows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names {
    pub containers: HashMap<String, Container>,
    pub pods: HashMap<String, Pod>,
}

/// `app.kubernetes.io/name` becomes `app_kubernetes_io_name`.
pub fn label_name(typed: &str) -> String {
    typed.trim().to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

impl Names {
    pub fn has(&self, id: &str) -> bool {
        self.containers.contains_key(id) || self.pods.contains_key(id)
    }

    /// From `pods/NAMESPACE_POD_UID` and `containers/POD_NAMESPACE_CONTAINER-ID.log`.
    pub fn in_logs(directory: &Path) -> Self {
        let list = |name| {
            std::fs::read_dir(directory.join(name))
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|entry| entry.file_name().into_string().ok())
        };
        let pod = |entry: String| {
            let [namespace, name, uid] = entry.split('_').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some((
                uid.to_owned(),
                Pod { name: name.into(), namespace: namespace.into(), ..Pod::default() },
            ))
        };
        let container = |entry: String| {
            let (name, id) = entry.strip_suffix(".log")?.splitn(3, '_').nth(2)?.rsplit_once('-')?;
            is_container_id(id)
                .then(|| (id.to_owned(), Container { name: name.into(), ..Container::default() }))
        };
        Self {
            pods: list("pods").filter_map(pod).collect(),
            containers: list("containers").filter_map(container).collect(),
        }
    }
}

/// The same from one deploy to the next.
fn service_name(
    path: &str,
    owner: &Owner<'_>,
    container: Option<&Container>,
    pod: Option<&Pod>,
) -> String {
    let of_image = |image: &str| {
        image
            .split('@')
            .next()?
            .rsplit('/')
            .next()?
            .split(':')
            .next()
            .filter(|name| !["", "sha256"].contains(name))
            .map(String::from)
    };
    match (pod, container) {
        (Some(pod), Some(container)) => format!("{}/{}", pod.namespace, container.name),
        (Some(pod), None) => format!("{}/[pod]", pod.namespace),
        (None, Some(container)) if !container.service.is_empty() => container.service.clone(),
        (None, Some(container)) => of_image(&container.image).unwrap_or(container.name.clone()),
        _ if owner.pod_uid.is_some() => "[pod]".into(),
        _ if owner.container_id.is_some() => "[container]".into(),
        _ => owner
            .nomad_task
            .or(owner.unit_stem())
            .or(path.split('/').find(|name| !name.is_empty()))
            .unwrap_or("[root]")
            .into(),
    }
}

/// Which of a cgroup's names some source may yet tell.
#[derive(Clone, Copy)]
pub struct Pending {
    pub pod: bool,
    pub container: bool,
}

/// The first of `sources` to know is believed.
pub fn labels_of(path: &str, sources: &[&Names], config: &Discovery) -> (Labels, Pending) {
    let owner = Owner::of(path);
    let container =
        owner.container_id.and_then(|id| sources.iter().find_map(|names| names.containers.get(id)));
    let pod =
        owner.pod_uid.as_ref().and_then(|uid| sources.iter().find_map(|names| names.pods.get(uid)));
    let service = service_name(path, &owner, container, pod);
    let standard = [
        Some(&*service),
        owner.unit,
        container.map(|it| &*it.name).or(owner.container_id.map(|id| &id[..12])),
        owner.container_id,
        container.map(|it| &*it.image),
        pod.map(|it| &*it.name),
        pod.map(|it| &*it.namespace),
    ];
    let of_pod =
        config.pod_labels.iter().filter_map(|name| Some((name, pod?.labels.get(name.trim())?)));
    let mut all: BTreeMap<_, _> = config
        .labels
        .iter()
        .chain(of_pod)
        .map(|(name, value)| (label_name(name), value.trim()))
        .collect();
    all.extend(
        STANDARD_LABELS
            .into_iter()
            .zip(standard)
            .filter_map(|(name, value)| Some((name.to_owned(), value?))),
    );
    all.insert(Key::CGROUP.to_string(), path);
    let has_source = owner.pod_uid.is_some() || config.docker_socket.is_some();
    let pending = Pending {
        pod: owner.pod_uid.is_some() && pod.is_none(),
        container: has_source && owner.container_id.is_some() && container.is_none(),
    };
    (
        all.into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (Key::new(name), value.into()))
            .collect(),
        pending,
    )
}

//! Names from a Kubernetes runtime, over the container runtime interface.

use std::path::Path;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use super::names::{Container, Names, Pod};
use super::runtimes::{Failure, MAX_ANSWER_BYTES};
use messages::runtime_service_client::RuntimeServiceClient;
use messages::*;

/// Generated from `proto/cri.proto`.
#[allow(clippy::enum_variant_names)]
mod messages {
    tonic::include_proto!("runtime.v1");
}

type Client = RuntimeServiceClient<Channel>;

async fn connect(socket: &Path) -> Result<Client, Failure> {
    let socket = socket.to_owned();
    let connect = tower::service_fn(move |_| {
        let socket = socket.clone();
        async { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(connect).await?;
    Ok(Client::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES))
}

/// `None` if it has only the image's id.
fn image_name(spec: Option<ImageSpec>) -> Option<String> {
    let ImageSpec { image, user_specified_image } = spec?;
    let is_id = |name: &str| {
        name.is_empty() || name.starts_with("sha256:") || super::layout::is_container_id(name)
    };
    [user_specified_image, image].into_iter().find(|name| !is_id(name))
}

/// containerd 1.6 lists images by their ids, and has their names in each container's status.
async fn image_of(runtime: &mut Client, listed: &messages::Container, known: &Names) -> String {
    if let Some(name) = image_name(listed.image.clone()) {
        return name;
    }
    if let Some(container) = known.containers.get(&listed.id) {
        return container.image.clone();
    }
    let request = ContainerStatusRequest { container_id: listed.id.clone() };
    let status = runtime.container_status(request).await.ok().and_then(|it| it.into_inner().status);
    let name = status.and_then(|status| image_name(status.image));
    name.unwrap_or_else(|| listed.image.clone().unwrap_or_default().image)
}

/// `known` is an earlier answer.
pub async fn list(socket: &Path, known: &Names) -> Result<Names, Failure> {
    let mut runtime = connect(socket).await?;
    let mut names = Names::default();
    // Containers first, so that each has its pod.
    let containers = runtime.list_containers(ListContainersRequest {}).await?.into_inner();
    let sandboxes = runtime.list_pod_sandbox(ListPodSandboxRequest {}).await?.into_inner();
    for sandbox in sandboxes.items {
        let PodSandboxMetadata { name, uid, namespace } = sandbox.metadata.unwrap_or_default();
        let labels = sandbox.labels.into_iter().collect();
        names.pods.insert(uid, Pod { name, namespace, labels });
    }
    for listed in containers.containers {
        let image = image_of(&mut runtime, &listed, known).await;
        let name = listed.metadata.unwrap_or_default().name;
        names.containers.insert(listed.id, Container { name, image, service: String::new() });
    }
    Ok(names)
}

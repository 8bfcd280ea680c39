//! Asks a container runtime for its names.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;

use axum::body::{Body, to_bytes};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::net::UnixStream;

use super::cri::{self, runtime_service_client::RuntimeServiceClient};
use super::names::{Container, Names, Pod};

const MAX_ANSWER_BYTES: usize = 16 << 20;

pub type Answer = Result<Names, Box<dyn Error + Send + Sync>>;

pub async fn ask_cri(socket: &Path) -> Answer {
    let socket = socket.to_owned();
    let connect = tower::service_fn(move |_| {
        let socket = socket.clone();
        async { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    let channel = tonic::transport::Endpoint::from_static("http://localhost")
        .connect_with_connector(connect)
        .await?;
    let mut runtime =
        RuntimeServiceClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
    let mut names = Names::default();
    for sandbox in runtime.list_pod_sandbox(cri::ListPodSandboxRequest {}).await?.into_inner().items
    {
        let cri::PodSandboxMetadata { name, uid, namespace } = sandbox.metadata.unwrap_or_default();
        names
            .pods
            .insert(uid, Pod { name, namespace, labels: sandbox.labels.into_iter().collect() });
    }
    for container in
        runtime.list_containers(cri::ListContainersRequest {}).await?.into_inner().containers
    {
        let cri::ImageSpec { image, user_specified_image } = container.image.unwrap_or_default();
        let image = if user_specified_image.is_empty() { image } else { user_specified_image };
        names.containers.insert(
            container.id,
            Container {
                name: container.metadata.unwrap_or_default().name,
                image,
                service: String::new(),
            },
        );
    }
    Ok(names)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerContainer {
    id: String,
    names: Option<Vec<String>>,
    image: String,
    labels: Option<BTreeMap<String, String>>,
}

pub async fn ask_docker(socket: &Path) -> Answer {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(UnixStream::connect(socket).await?))
            .await?;
    let request = hyper::Request::get("/containers/json")
        .header("host", "localhost")
        .header("connection", "close")
        .body(Body::empty())?;
    let read = async move {
        Ok::<_, Box<dyn Error + Send + Sync>>(
            to_bytes(Body::new(sender.send_request(request).await?.into_body()), MAX_ANSWER_BYTES)
                .await?,
        )
    };
    let (body, _) = tokio::join!(read, connection);
    let describe = |DockerContainer { id, names, image, labels }| {
        let service = ["com.docker.compose.service", "com.docker.swarm.service.name"]
            .iter()
            .find_map(|key| labels.as_ref()?.get(*key));
        let name = names
            .iter()
            .flatten()
            .next()
            .map_or("", |name| name.trim_start_matches('/'))
            .to_owned();
        (id, Container { name, image, service: service.cloned().unwrap_or_default() })
    };
    Ok(Names {
        containers: serde_json::from_slice::<Vec<_>>(&body?)?.into_iter().map(describe).collect(),
        ..Names::default()
    })
}

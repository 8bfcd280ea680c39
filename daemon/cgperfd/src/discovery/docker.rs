//! Names from Docker's API, which Podman has too.

use std::collections::BTreeMap;
use std::path::Path;

use axum::body::{Body, to_bytes};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::net::UnixStream;
use tokio_stream::StreamExt;

use super::names::{Container, Names};
use super::runtimes::{Failure, MAX_ANSWER_BYTES};

/// The filter is `{"type":["container"],"event":["create","start"]}`.
const STARTS: &str = "/events?filters=%7B%22type%22:%5B%22container%22%5D,\
                      %22event%22:%5B%22create%22,%22start%22%5D%7D";

type DockerLabels = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
    names: Option<Vec<String>>,
    image: String,
    labels: Option<DockerLabels>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    actor: Actor,
}

#[derive(Deserialize)]
struct Actor {
    #[serde(rename = "ID")]
    id: String,
    /// The container's labels, and `name` and `image`.
    #[serde(rename = "Attributes")]
    attributes: DockerLabels,
}

fn describe(name: &str, image: &str, labels: &DockerLabels) -> Container {
    let service = ["com.docker.compose.service", "com.docker.swarm.service.name"]
        .iter()
        .find_map(|key| labels.get(*key));
    Container {
        name: name.trim_start_matches('/').into(),
        image: image.into(),
        service: service.cloned().unwrap_or_default(),
    }
}

async fn get(socket: &Path, path: &str) -> Result<Body, Failure> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    // It ends with the answer's body.
    tokio::spawn(connection);
    let request = hyper::Request::get(path).header("host", "localhost").body(Body::empty())?;
    let answer = sender.send_request(request).await?;
    if !answer.status().is_success() {
        return Err(answer.status().to_string().into());
    }
    Ok(Body::new(answer.into_body()))
}

pub async fn list(socket: &Path) -> Result<Names, Failure> {
    let body = to_bytes(get(socket, "/containers/json").await?, MAX_ANSWER_BYTES).await?;
    let mut found = Names::default();
    for Listed { id, names, image, labels } in serde_json::from_slice::<Vec<Listed>>(&body)? {
        let name = names.iter().flatten().next().map_or("", String::as_str);
        found.containers.insert(id, describe(name, &image, &labels.unwrap_or_default()));
    }
    Ok(found)
}

/// Tells of each container that starts, however briefly it lives, until the runtime hangs up.
pub async fn follow(socket: &Path, hear: impl Fn(String, Container)) -> Result<(), Failure> {
    let mut chunks = get(socket, STARTS).await?.into_data_stream();
    let mut unread = Vec::new();
    while let Some(chunk) = chunks.next().await {
        unread.extend_from_slice(&chunk?);
        while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
            let Event { actor: Actor { id, attributes } } = serde_json::from_slice(&unread[..end])?;
            let [name, image] =
                ["name", "image"].map(|key| attributes.get(key).map_or("", String::as_str));
            hear(id, describe(name, image, &attributes));
            unread.drain(..=end);
        }
        if unread.len() > MAX_ANSWER_BYTES {
            return Err("an event has no end".into());
        }
    }
    Ok(())
}

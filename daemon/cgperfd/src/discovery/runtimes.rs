//! Keeps the catalog up to date with the container runtimes.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::names::Names;
use super::{Catalog, Source, cri, docker};

pub const MAX_ANSWER_BYTES: usize = 16 << 20;
const LIST_INTERVAL: Duration = Duration::from_secs(5);
/// However fast containers come.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(3);

pub type Failure = Box<dyn Error + Send + Sync>;

impl Catalog {
    async fn hear(
        &self,
        source: Source,
        socket: &Path,
        answer: impl Future<Output = Result<Names, Failure>>,
    ) {
        let answer =
            tokio::time::timeout(TIMEOUT, answer).await.unwrap_or_else(|late| Err(late.into()));
        let was_down = std::mem::replace(
            &mut self.knowledge.lock().sources[source as usize].is_down,
            answer.is_err(),
        );
        match answer {
            Ok(found) => self.change(|knowledge| knowledge.sources[source as usize].update(found)),
            Err(error) if !was_down => tracing::warn!(
                "the runtime at {} does not answer, so new containers get their labels late: \
                 {error}",
                socket.display()
            ),
            Err(_) => {}
        }
    }

    /// It is asked as soon as the kubelet's logs show a change, since a pod may not last.
    async fn follow_cri(&self) {
        loop {
            let (socket, known, log_changes) = {
                let knowledge = self.knowledge.lock();
                let known = knowledge.sources[Source::Cri as usize].last_answer.clone();
                (knowledge.config.cri_socket.clone(), known, knowledge.log_changes)
            };
            if let Some(socket) = socket {
                self.hear(Source::Cri, &socket, cri::list(&socket, &known)).await;
            }
            self.knowledge.lock().log_changes_asked_about = log_changes;
            self.cri_was_asked.notify_all();
            tokio::time::sleep(SHORTEST_INTERVAL).await;
            let _ = tokio::time::timeout(LIST_INTERVAL, self.logs_have_changed.notified()).await;
        }
    }

    fn docker_socket(&self) -> Option<PathBuf> {
        self.knowledge.lock().config.docker_socket.clone()
    }

    /// Until the config names another socket.
    async fn keep_listing_docker(&self, socket: &Path) {
        while self.docker_socket().as_deref() == Some(socket) {
            self.hear(Source::Docker, socket, docker::list(socket)).await;
            tokio::time::sleep(LIST_INTERVAL).await;
        }
    }

    async fn keep_following_docker(&self, socket: &Path) {
        loop {
            let hear = |id, container| {
                self.change(|knowledge| {
                    knowledge.sources[Source::Docker as usize].add(id, container)
                })
            };
            // The lists tell when the runtime is down.
            let _ = docker::follow(socket, hear).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn follow_docker(&self) {
        loop {
            match self.docker_socket() {
                Some(socket) => tokio::select! {
                    () = self.keep_following_docker(&socket) => {}
                    () = self.keep_listing_docker(&socket) => {}
                },
                None => tokio::time::sleep(LIST_INTERVAL).await,
            }
        }
    }

    pub async fn follow_runtimes(self: Arc<Self>) {
        tokio::join!(self.follow_cri(), self.follow_docker());
    }
}

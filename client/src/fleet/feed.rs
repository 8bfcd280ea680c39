//! Streams from several hosts as one, each of which may break and be taken up again.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tonic::Code;

use super::{Daemon, Fleet};
use crate::failure::Failure;
use crate::render::tell;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(300);
/// Once the others have ended.
const LAST_CHANCE: Duration = Duration::from_secs(10);

/// One host's stream.
pub trait Source: Send + 'static {
    type Item: Send;

    fn next(&mut self) -> impl Future<Output = Result<Option<Self::Item>, Failure>> + Send;
    /// Opens it again. What it gives next tells of the gap.
    fn resume(&mut self, daemon: &Daemon) -> impl Future<Output = Result<(), Failure>> + Send;
}

enum News<T> {
    Item(T),
    Broken(Failure),
    Mended,
    Ended(Result<(), Failure>),
}

async fn follow<S: Source>(
    daemon: Daemon,
    mut source: S,
    queue: mpsc::Sender<(String, News<S::Item>)>,
) -> Option<()> {
    let send = async |news| queue.send((daemon.name.clone(), news)).await.ok();
    loop {
        match source.next().await {
            Ok(Some(item)) => send(News::Item(item)).await?,
            Err(failure) if daemon.is_remote && failure.has_code(Code::Unavailable) => {
                send(News::Broken(failure)).await?;
                let deadline = Instant::now() + PATIENCE;
                while let Err(failure) = source.resume(&daemon).await {
                    if !failure.has_code(Code::Unavailable) || Instant::now() > deadline {
                        return send(News::Ended(Err(failure))).await;
                    }
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
                send(News::Mended).await?;
            }
            ended => return send(News::Ended(ended.map(drop))).await,
        }
    }
}

pub struct Feed<T> {
    fleet: Fleet,
    queue: mpsc::Receiver<(String, News<T>)>,
    /// Those that have not ended, each with why it is cut off.
    hosts: BTreeMap<String, Option<Failure>>,
    last_end: Option<Instant>,
}

impl<T: Send + 'static> Feed<T> {
    pub fn new<S: Source<Item = T>>(fleet: &Fleet, sources: Vec<(String, (Daemon, S))>) -> Self {
        let ((sender, queue), mut hosts) = (mpsc::channel(1), BTreeMap::new());
        for (host, (daemon, source)) in sources {
            tokio::spawn(follow(daemon, source, sender.clone()));
            hosts.insert(host, None);
        }
        Self { fleet: fleet.clone(), queue, hosts, last_end: None }
    }

    pub fn connected(&self) -> impl Iterator<Item = &String> {
        self.hosts.iter().filter(|(_, broken)| broken.is_none()).map(|(host, _)| host)
    }

    fn tell(&self, host: &str, state: &str, text: &str) {
        if self.fleet.json {
            tell(serde_json::json!({"host": host, "connection": state}))
        } else {
            tell(format_args!("{host}: {text}"))
        }
    }

    /// Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Option<(String, T)>, Failure> {
        loop {
            let news = match self.last_end.filter(|_| self.connected().next().is_none()) {
                Some(end) => timeout_at(end + LAST_CHANCE, self.queue.recv()).await.ok().flatten(),
                None => self.queue.recv().await,
            };
            let Some((host, news)) = news else { return Ok(None) };
            match news {
                News::Item(item) => return Ok(Some((host, item))),
                News::Broken(failure) => {
                    self.tell(&host, "lost", "the connection is lost; trying again.");
                    self.hosts.insert(host, Some(failure));
                }
                News::Mended => {
                    self.tell(&host, "restored", "connected again.");
                    self.hosts.insert(host, None);
                }
                News::Ended(Err(failure)) if !self.fleet.is_many => return Err(failure),
                News::Ended(outcome) => {
                    self.hosts.remove(&host);
                    self.last_end = outcome.is_ok().then(Instant::now).or(self.last_end);
                    outcome.unwrap_or_else(|failure| self.fleet.give_up_on(&host, failure));
                }
            }
        }
    }
}

impl<T> Drop for Feed<T> {
    /// A host that is still cut off has a gap that nothing has marked.
    fn drop(&mut self) {
        std::mem::take(&mut self.hosts).into_iter().for_each(|(host, broken)| {
            broken.into_iter().for_each(|it| self.fleet.give_up_on(&host, it))
        });
    }
}

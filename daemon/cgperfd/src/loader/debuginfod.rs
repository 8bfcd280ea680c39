//! Debug files from debuginfod servers, kept in the state directory.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cgperf_record::BuildId;
use cgperf_symbols::{DebugServer, Download, FileError};
use hashbrown::{HashMap, HashSet};
use parking_lot::{Condvar, Mutex};

use crate::backoff::Backoff;
use crate::config::{Config, Server};
use crate::http_client;
use crate::io_pool::{self, Resource};

const ANSWER_TIME: Duration = Duration::from_secs(3);
const DOWNLOAD_TIME: Duration = Duration::from_secs(60);
/// How long a server is believed that it lacks a file.
const ABSENCE_TIME: Duration = Duration::from_secs(600);
/// A quick answer is waited for, so that streams have their names. But sessions wait for no more than
/// a tenth of the time.
const LONGEST_WAIT: Duration = Duration::from_millis(400);
const COST_OF_WAITING: u32 = 10;

type Callback = Box<dyn FnOnce() + Send>;

struct Downloads {
    /// Each with what is to be done when it ends.
    under_way: HashMap<BuildId, Vec<Callback>>,
    /// Those that failed for a reason that may pass.
    owed: HashSet<BuildId>,
    next_wait: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SetbackKind {
    /// The server lacks the file.
    Absence,
    Failure,
}

/// Why a server is not asked just now, for anything or for one file.
struct Setback {
    until: Instant,
    backoff: Backoff,
    kind: SetbackKind,
}

enum Failure {
    Absent,
    OfFile(String),
    OfServer(String),
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::StatusCode(404) => Self::Absent,
            ureq::Error::StatusCode(401 | 403 | 429 | 502..=504) => {
                Self::OfServer(error.to_string())
            }
            ureq::Error::StatusCode(_) => Self::OfFile(error.to_string()),
            _ => Self::OfServer(error.to_string()),
        }
    }
}

pub struct Debuginfod {
    own: Weak<Self>,
    servers: Vec<Server>,
    directory: PathBuf,
    most_bytes: u64,
    /// By the URL of the server, or of the file.
    setbacks: Mutex<HashMap<String, Setback>>,
    downloads: Mutex<Downloads>,
    has_ended: Condvar,
}

fn url_of(server: &Server, id: &BuildId) -> String {
    format!("{}/buildid/{}/debuginfo", server.url.trim().trim_end_matches('/'), id.as_str())
}

/// Made anew each time, so that tokens and certificates are read again.
fn request(server: &Server, id: &BuildId) -> Result<impl Read, Failure> {
    let settings = ureq::Agent::config_builder()
        .tls_config(http_client::tls(server).map_err(Failure::OfServer)?)
        // A redirect drops the token, but would take other secrets along.
        .max_redirects(if server.headers.is_empty() { 10 } else { 0 })
        .timeout_connect(Some(ANSWER_TIME))
        .timeout_recv_response(Some(ANSWER_TIME * 3))
        .timeout_global(Some(DOWNLOAD_TIME));
    let mut request = ureq::Agent::from(settings.build()).get(url_of(server, id));
    for (name, value) in &http_client::headers(server).map_err(Failure::OfServer)? {
        request = request.header(name, value);
    }
    let answer = request.call()?;
    if !answer.status().is_success() {
        return Err(ureq::Error::StatusCode(answer.status().as_u16()).into());
    }
    Ok(answer.into_body().into_reader())
}

impl Debuginfod {
    /// `None` unless the config names servers.
    pub fn new(config: &Config) -> Option<Arc<Self>> {
        let servers = Some(config.debuginfod_urls.clone()).filter(|urls| !urls.is_empty())?;
        Some(Arc::new_cyclic(|own| Self {
            own: own.clone(),
            servers,
            directory: config.state_dir.join("debuginfod"),
            most_bytes: config.limits.debuginfod_cache.0,
            setbacks: Mutex::default(),
            downloads: Mutex::new(Downloads {
                under_way: HashMap::new(),
                owed: HashSet::new(),
                next_wait: Instant::now(),
            }),
            has_ended: Condvar::new(),
        }))
    }

    /// At once, if it is not being downloaded.
    pub fn when_done(&self, id: &BuildId, callback: Callback) {
        if let Some(callbacks) = self.downloads.lock().under_way.get_mut(id) {
            return callbacks.push(callback);
        }
        callback();
    }

    /// `Some` while it is not to be asked for the file.
    fn setback(&self, server: &Server, id: &BuildId) -> Option<SetbackKind> {
        let setbacks = self.setbacks.lock();
        let both = [&url_of(server, id), &server.url].map(|url| setbacks.get(url));
        both.into_iter().flatten().find(|it| Instant::now() < it.until).map(|it| it.kind)
    }

    fn is_worth_asking(&self, server: &Server, id: &BuildId) -> bool {
        self.setback(server, id).is_none()
    }

    /// Some server that may have it has failed, and is to be asked again later.
    fn awaits_retry(&self, id: &BuildId) -> bool {
        self.servers.iter().any(|server| self.setback(server, id) == Some(SetbackKind::Failure))
    }

    fn note_outcome(&self, server: &Server, id: &BuildId, failure: Option<Failure>) {
        let (mut setbacks, now) = (self.setbacks.lock(), Instant::now());
        setbacks.retain(|_, setback| now < setback.until + ABSENCE_TIME);
        if !matches!(failure, Some(Failure::OfServer(_))) {
            setbacks.remove(&server.url);
        }
        let (url, why) = match failure {
            None => return,
            Some(Failure::Absent) => (url_of(server, id), None),
            Some(Failure::OfFile(why)) => (url_of(server, id), Some(why)),
            Some(Failure::OfServer(why)) => (server.url.clone(), Some(why)),
        };
        let mut backoff = setbacks.remove(&url).map(|it| it.backoff).unwrap_or_default();
        if let Some(why) = why.as_ref().filter(|_| !backoff.has_failed()) {
            tracing::warn!("debuginfod failed, and is asked again later: {url}: {why}");
        }
        let wait = if why.is_some() { backoff.fail() } else { ABSENCE_TIME };
        let kind = if why.is_none() { SetbackKind::Absence } else { SetbackKind::Failure };
        setbacks.insert(url, Setback { until: now + wait, backoff, kind });
    }

    fn open(&self, id: &BuildId) -> Result<File, FileError> {
        Ok(File::open(self.directory.join(id.as_str()))?)
    }

    fn ask_each_server(&self, id: &BuildId) {
        let has_come = self.servers.iter().any(|server| self.download(server, id));
        let is_absent = self
            .servers
            .iter()
            .all(|server| self.setback(server, id) == Some(SetbackKind::Absence));
        let mut downloads = self.downloads.lock();
        if has_come || is_absent {
            downloads.owed.remove(id);
        } else {
            downloads.owed.insert(id.clone());
        }
        let callbacks = downloads.under_way.remove(id);
        drop(downloads);
        self.has_ended.notify_all();
        callbacks.into_iter().flatten().for_each(|callback| callback());
    }

    fn start(&self, downloads: &mut Downloads, id: &BuildId) -> Result<(), FileError> {
        let (own, wanted) = (self.own.upgrade().ok_or(FileError::Absent)?, id.clone());
        io_pool::spawn(Resource::Debuginfod, move || own.ask_each_server(&wanted))
            .map_err(|_| FileError::Passing)?;
        downloads.under_way.insert(id.clone(), Vec::new());
        Ok(())
    }

    /// Returns whether the download has ended.
    fn start_and_wait(&self, id: &BuildId) -> Result<bool, FileError> {
        let mut downloads = self.downloads.lock();
        if downloads.under_way.contains_key(id) {
            return Ok(false);
        }
        self.start(&mut downloads, id)?;
        let began = Instant::now();
        if downloads.next_wait < began + LONGEST_WAIT * COST_OF_WAITING / 2 {
            self.has_ended.wait_while_for(
                &mut downloads,
                |it| it.under_way.contains_key(id),
                LONGEST_WAIT,
            );
            downloads.next_wait =
                downloads.next_wait.max(began) + began.elapsed() * COST_OF_WAITING;
        }
        Ok(!downloads.under_way.contains_key(id))
    }

    fn save(&self, body: impl Read, id: &BuildId) -> Result<(), Failure> {
        let failed = |error: io::Error| Failure::OfFile(error.to_string());
        std::fs::create_dir_all(&self.directory).map_err(failed)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.directory).map_err(failed)?;
        let most = self.most_bytes / 2;
        if io::copy(&mut body.take(most), &mut file).map_err(failed)? == most {
            return Err(Failure::Absent);
        }
        file.persist(self.directory.join(id.as_str())).map_err(|it| failed(it.error))?;
        self.make_room().map_err(failed)
    }

    /// Returns whether the file has come.
    fn download(&self, server: &Server, id: &BuildId) -> bool {
        if !self.is_worth_asking(server, id) {
            return false;
        }
        let outcome = request(server, id).and_then(|body| self.save(body, id));
        let has_come = outcome.is_ok();
        self.note_outcome(server, id, outcome.err());
        has_come
    }

    fn make_room(&self) -> io::Result<()> {
        let entries = std::fs::read_dir(&self.directory)?.flatten();
        let mut files: Vec<_> = entries
            .filter_map(|entry| {
                entry
                    .metadata()
                    .ok()
                    .map(|facts| (facts.modified().ok(), facts.len(), entry.path()))
            })
            .collect();
        files.sort();
        let mut total: u64 = files.iter().map(|(_, size, _)| size).sum();
        for (_, size, path) in files {
            if total > self.most_bytes {
                std::fs::remove_file(path)?;
                total -= size;
            }
        }
        Ok(())
    }
}

impl DebugServer for Debuginfod {
    fn fetch(&self, id: &BuildId) -> Download {
        let mut found = self.open(id);
        let is_absent = matches!(found, Err(FileError::Absent));
        if is_absent && self.servers.iter().any(|server| self.is_worth_asking(server, id)) {
            found = match self.start_and_wait(id) {
                Ok(true) => self.open(id),
                Ok(false) => return Download::UnderWay,
                Err(error) => Err(error),
            };
        }
        match found {
            Ok(file) => Download::Done(file),
            Err(FileError::Absent) if self.awaits_retry(id) => {
                self.downloads.lock().owed.insert(id.clone());
                Download::UnderWay
            }
            Err(error) => Download::Failed(error),
        }
    }

    /// One that has failed is tried again from here, so that its program is not read anew for each try.
    fn is_downloading(&self, id: &BuildId) -> bool {
        let mut downloads = self.downloads.lock();
        if downloads.under_way.contains_key(id) {
            return true;
        }
        let is_owed = downloads.owed.contains(id);
        if is_owed && self.servers.iter().any(|server| self.is_worth_asking(server, id)) {
            let _ = self.start(&mut downloads, id);
        }
        is_owed
    }
}

//! Debug files from debuginfod servers, kept in the state directory.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cgperf_record::BuildId;
use cgperf_symbols::{DebugServer, Download, FileError};
use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex};

use crate::config::Config;
use crate::io_pool::{self, Resource};

const ANSWER_TIME: Duration = Duration::from_secs(3);
const DOWNLOAD_TIME: Duration = Duration::from_secs(60);
const RETRY_TIME: Duration = Duration::from_secs(600);
/// A quick answer is waited for, so that streams have their names. But sessions wait for no more than
/// a tenth of the time.
const LONGEST_WAIT: Duration = Duration::from_millis(400);
const COST_OF_WAITING: u32 = 10;

type Callback = Box<dyn FnOnce() + Send>;

struct Downloads {
    /// Each with what is to be done when it ends.
    under_way: HashMap<BuildId, Vec<Callback>>,
    next_wait: Instant,
}

pub struct Debuginfod {
    own: Weak<Self>,
    servers: Vec<String>,
    directory: PathBuf,
    most_bytes: u64,
    agent: ureq::Agent,
    /// Servers that did not answer, and the URLs of files that one did not have.
    failed: Mutex<HashMap<String, Instant>>,
    downloads: Mutex<Downloads>,
    has_ended: Condvar,
}

fn url_of(server: &str, id: &BuildId) -> String {
    format!("{}/buildid/{}/debuginfo", server.trim().trim_end_matches('/'), id.as_str())
}

impl Debuginfod {
    /// `None` unless the config names servers.
    pub fn new(config: &Config) -> Option<Arc<Self>> {
        let servers = Some(config.debuginfod_urls.clone()).filter(|urls| !urls.is_empty())?;
        let settings = ureq::Agent::config_builder()
            .timeout_connect(Some(ANSWER_TIME))
            .timeout_recv_response(Some(ANSWER_TIME * 3))
            .timeout_global(Some(DOWNLOAD_TIME));
        Some(Arc::new_cyclic(|own| Self {
            own: own.clone(),
            servers,
            directory: config.state_dir.join("debuginfod"),
            most_bytes: config.limits.debuginfod_cache.0,
            agent: settings.build().into(),
            failed: Mutex::default(),
            downloads: Mutex::new(Downloads {
                under_way: HashMap::new(),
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

    fn is_worth_asking(&self, server: &str, id: &BuildId) -> bool {
        let mut failed = self.failed.lock();
        failed.retain(|_, time| time.elapsed() < RETRY_TIME);
        !failed.contains_key(server) && !failed.contains_key(&url_of(server, id))
    }

    /// Some server that may have it has failed, and is to be asked again later.
    fn awaits_retry(&self, id: &BuildId) -> bool {
        let failed = self.failed.lock();
        let has_failed =
            |key: &str| failed.get(key).is_some_and(|time| time.elapsed() < RETRY_TIME);
        self.servers.iter().any(|server| has_failed(server) && !has_failed(&url_of(server, id)))
    }

    fn open(&self, id: &BuildId) -> Result<File, FileError> {
        Ok(File::open(self.directory.join(id.as_str()))?)
    }

    fn ask_each_server(&self, id: &BuildId) {
        self.servers.iter().find_map(|server| self.download(server, id));
        let callbacks = self.downloads.lock().under_way.remove(id);
        self.has_ended.notify_all();
        callbacks.into_iter().flatten().for_each(|callback| callback());
    }

    /// Returns whether the download has ended.
    fn start_and_wait(&self, id: &BuildId) -> Result<bool, FileError> {
        let mut downloads = self.downloads.lock();
        if downloads.under_way.contains_key(id) {
            return Ok(false);
        }
        let (own, wanted) = (self.own.upgrade().ok_or(FileError::Absent)?, id.clone());
        io_pool::spawn(Resource::Debuginfod, move || own.ask_each_server(&wanted))
            .map_err(|_| FileError::Passing)?;
        downloads.under_way.insert(id.clone(), Vec::new());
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

    fn download(&self, server: &str, id: &BuildId) -> Option<()> {
        if !self.is_worth_asking(server, id) {
            return None;
        }
        let url = url_of(server, id);
        let fetch = || -> Result<(), ureq::Error> {
            let body = self.agent.get(&url).call()?.into_body().into_reader();
            std::fs::create_dir_all(&self.directory)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
            if io::copy(&mut body.take(self.most_bytes / 2), &mut file)? == self.most_bytes / 2 {
                return Err(ureq::Error::BodyExceedsLimit(self.most_bytes / 2));
            }
            Ok(file
                .persist(self.directory.join(id.as_str()))
                .map(drop)
                .map_err(|error| error.error)?)
        };
        let Err(error) = fetch() else { return self.make_room().ok() };
        let is_of_this_file =
            matches!(error, ureq::Error::StatusCode(404) | ureq::Error::BodyExceedsLimit(_));
        if !is_of_this_file {
            tracing::warn!("debuginfod at {server} is left alone for {RETRY_TIME:?}: {error}");
        }
        self.failed
            .lock()
            .insert(if is_of_this_file { url } else { server.into() }, Instant::now());
        None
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
            Err(FileError::Absent) if self.awaits_retry(id) => Download::UnderWay,
            Err(error) => Download::Failed(error),
        }
    }

    fn is_downloading(&self, id: &BuildId) -> bool {
        self.downloads.lock().under_way.contains_key(id) || self.awaits_retry(id)
    }
}

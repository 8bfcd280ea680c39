//! Debug files from debuginfod servers, kept in the state directory.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use cgperf_record::BuildId;
use cgperf_symbols::DebugServer;
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::config::Config;

/// The session that needs the file waits for it.
const ANSWER_TIME: Duration = Duration::from_secs(3);
const DOWNLOAD_TIME: Duration = Duration::from_secs(60);
const RETRY_TIME: Duration = Duration::from_secs(600);

struct Debuginfod {
    servers: Vec<String>,
    directory: PathBuf,
    most_bytes: u64,
    agent: ureq::Agent,
    /// Servers that did not answer, and the URLs of files that one did not have.
    failed: Mutex<HashMap<String, Instant>>,
}

impl Debuginfod {
    fn download(&self, server: &str, id: &BuildId) -> Option<()> {
        let url =
            format!("{}/buildid/{}/debuginfo", server.trim().trim_end_matches('/'), id.as_str());
        {
            let mut failed = self.failed.lock();
            failed.retain(|_, time| time.elapsed() < RETRY_TIME);
            (!failed.contains_key(server) && !failed.contains_key(&url)).then_some(())?;
        }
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

pub fn server(config: &Config) -> Option<DebugServer> {
    let settings = ureq::Agent::config_builder()
        .timeout_connect(Some(ANSWER_TIME))
        .timeout_recv_response(Some(ANSWER_TIME * 3))
        .timeout_global(Some(DOWNLOAD_TIME));
    let client = Debuginfod {
        servers: Some(config.debuginfod_urls.clone()).filter(|urls| !urls.is_empty())?,
        directory: config.state_dir.join("debuginfod"),
        most_bytes: config.limits.debuginfod_cache.0,
        agent: settings.build().into(),
        failed: Mutex::default(),
    };
    Some(Box::new(move |id| {
        let open = || File::open(client.directory.join(id.as_str())).ok();
        open().or_else(|| {
            client
                .servers
                .iter()
                .find_map(|server| client.download(server, id))
                .and_then(|()| open())
        })
    }))
}

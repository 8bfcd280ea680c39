//! An uploaded file, and the kept samples that are made of it.
//!
//! Most imports are only reported on. So the upload is kept as it came, until a stream, an export or a
//! filter first needs its samples.

use std::sync::Arc;
use std::time::SystemTime;

use cgperf_pipeline::{Image, NamedSample, Resolver, Sink, SumLimits, Sums};
use cgperf_process::Layer;
use cgperf_record::{Pid, Timestamp};
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{Environment, WAIT_STEP};
use crate::budget::{Priority, Share, Use};
use crate::config::Config;
use crate::disk::StateFile;
use crate::error::{Cause, Error};
use crate::loader::{Lookup, RecordedFiles};
use crate::sinks::recording::{Kept, Spool};
use crate::source::bind_filter;
use crate::source::recorded::{Destination, Playback, Played, RecordedSource};

const MAX_NOTED_PROCESSES: usize = 1 << 14;

pub struct Upload {
    pub file: StateFile,
    /// When the client's file was last changed.
    pub written: Option<SystemTime>,
    pub filter: String,
}

/// Notes from when to when the samples were taken, and passes them on to a spool. Without one, it
/// notes what a later spool could no longer find out.
struct Receiver {
    spool: Option<Spool>,
    lookup: Arc<Lookup>,
    /// For each process, its last image and how many of that one's regions have been noted.
    noted: HashMap<Pid, (u64, usize)>,
    first_time: Option<Timestamp>,
    last_time: Timestamp,
}

impl Receiver {
    fn remember_build_ids(&mut self, Image { space, serial, used_regions, .. }: &Image) {
        if self.noted.len() >= MAX_NOTED_PROCESSES {
            self.noted.clear();
        }
        let noted = self.noted.insert(space.pid, (*serial, used_regions.len()));
        let done = noted.filter(|(image, _)| image == serial).map_or(0, |(_, regions)| regions);
        for (_, region) in used_regions[done..].iter().filter(|(layer, _)| *layer == Layer::Code) {
            self.lookup.remember_build_id(space, &region.backing);
        }
    }
}

impl Sink for Receiver {
    fn is_open(&self) -> bool {
        true
    }

    fn sample(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver) {
        self.last_time = named.time;
        self.first_time.get_or_insert(named.time);
        match &mut self.spool {
            Some(spool) => spool.sample(named, resolver),
            None => self.remember_build_ids(resolver.image(named.image)),
        }
    }

    fn missed(&mut self, samples: u64) {
        self.spool.iter_mut().for_each(|spool| spool.missed(samples));
    }
}

/// What one reading of an upload leaves beside its sums.
pub struct Reading {
    pub played: Played,
    /// From the first sample to the last.
    pub span_ns: u64,
    pub kept: Option<Kept>,
}

/// An upload whose header has been read.
pub struct OpenUpload<'a> {
    pub source: RecordedSource,
    upload: &'a Upload,
    env: &'a Environment,
    config: &'a Config,
}

impl Upload {
    pub fn open<'a>(
        &'a self,
        env: &'a Environment,
        config: &'a Config,
    ) -> Result<OpenUpload<'a>, Error> {
        let source = RecordedSource::open(&self.file, self.written, &env.host.refreshed(), config)?;
        Ok(OpenUpload { source, upload: self, env, config })
    }
}

impl OpenUpload<'_> {
    fn new_spool(&self, lookup: &Arc<Lookup>) -> Result<Spool, Error> {
        let RecordedSource { schema, files, .. } = &self.source;
        // Each sample gains an id, each segment its own side-band, and an SPE record can double.
        let cap = self.config.limits.upload.0 * 4;
        let mut spool = Spool::new(schema, lookup.clone(), files.clone(), &self.env.disk, cap)?;
        spool.is_patient = true;
        Ok(spool)
    }

    /// `memory` is that of the sums. `is_abandoned` is asked now and then.
    pub fn read(
        &mut self,
        sums: &mut Sums,
        memory: &mut Share,
        keeps_samples: bool,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<Reading, Error> {
        let filter = bind_filter(&self.upload.filter, "filter", false)?;
        let lookup = Lookup::recorded(&self.env.loader, &self.source.files);
        let spool = keeps_samples.then(|| self.new_spool(&lookup)).transpose()?;
        let mut receiver = Receiver {
            spool,
            lookup: lookup.clone(),
            noted: HashMap::new(),
            first_time: None,
            last_time: Timestamp(0),
        };
        let to = Destination { sums, memory, sink: &mut receiver };
        let mut playback =
            Playback::new(&self.source.header, &self.source.files, lookup, filter, to);
        self.source.play(&mut playback, is_abandoned)?;
        let played = playback.finish();

        let Receiver { spool, first_time, last_time, .. } = receiver;
        let mut kept = None;
        if let Some(mut spool) = spool {
            spool.kernel = Some(played.kernel.clone());
            kept = Some(spool.kept());
            if let Some(trouble) = spool.trouble {
                return Err(Cause::Limit.at("", trouble));
            }
        }
        let span_ns = last_time.0.saturating_sub(first_time.unwrap_or_default().0);
        Ok(Reading { played, span_ns, kept })
    }
}

enum Form {
    AsUploaded(Upload),
    Kept(Kept),
}

pub struct ImportedSamples {
    /// As the import found them.
    pub files: Arc<RecordedFiles>,
    env: Arc<Environment>,
    form: Mutex<Form>,
}

impl ImportedSamples {
    pub fn new(
        env: &Arc<Environment>,
        upload: Upload,
        files: Arc<RecordedFiles>,
        kept: Option<Kept>,
    ) -> Self {
        let form = kept.map_or(Form::AsUploaded(upload), Form::Kept);
        Self { files, env: env.clone(), form: Mutex::new(form) }
    }

    /// The first call takes about as long as the import did. `config` is the one that that had.
    pub fn kept(
        &self,
        config: &Config,
        is_abandoned: impl Fn() -> bool,
    ) -> Result<Option<Kept>, Error> {
        let mut form = loop {
            if let Some(form) = self.form.try_lock_for(WAIT_STEP) {
                break form;
            }
            if is_abandoned() {
                return Err(
                    Cause::Unavailable.at("", "the wait for the import's samples was abandoned")
                );
            }
        };
        let upload = match &*form {
            Form::Kept(kept) => return Ok(Some(kept.clone())),
            Form::AsUploaded(upload) => upload,
        };
        let mut open = upload.open(&self.env, config)?;
        open.source.files.adopt_found_build_ids(&self.files);
        // The session has its sums already, so these fold at once.
        let mut sums = Sums::new(&open.source.schema, None, SumLimits { bytes: 0, cgroups: 0 });
        let mut memory = self.env.budget.share(Use::Sums, Priority::Ordinary);
        let kept = open.read(&mut sums, &mut memory, true, is_abandoned)?.kept;
        if let Some(kept) = &kept {
            *form = Form::Kept(kept.clone());
        }
        Ok(kept)
    }
}

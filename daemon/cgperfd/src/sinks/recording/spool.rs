//! A session's kept samples on disk, as perf.data records, under a size cap.
//!
//! It is a queue of segments that each stand alone, so that the oldest can go.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;

use cgperf_record::perf_data::Header;
use cgperf_record::perf_data::write::{Bytes, Stamp};
use cgperf_record::{Pid, Tid, Timestamp};
use cgperf_symbols::RecordedFiles;

use super::announcer::Announcer;
use super::header::{header_for, id_of};
use super::kept::{Chunk, Kept, KernelMap};
use crate::digest::{NamedSample, Resolver, Sink};
use crate::disk::{Disk, Written, outcome};
use crate::error::Error;
use crate::schema::Schema;

const SEGMENTS: u64 = 8;
const CHUNK_BYTES: u64 = 1 << 20;

#[derive(Default)]
struct Segment {
    file: Option<Arc<File>>,
    chunks: Vec<Chunk>,
    bytes: u64,
    samples: u64,
}

pub struct Spool {
    /// Kept by the session, but not here.
    pub dropped: u64,
    /// Why the last write failed, if one has.
    pub trouble: Option<String>,
    /// `None` for the running kernel.
    pub kernel: Option<Vec<KernelMap>>,
    header: Arc<Header>,
    files: Arc<RecordedFiles>,
    disk: Arc<Disk>,
    cap: u64,
    full: VecDeque<Segment>,
    current: Segment,
    announcer: Announcer,
    buffer: Bytes,
    buffered_samples: u64,
    /// With the samples that it holds.
    in_flight: Option<(Written, Chunk, u64)>,
    first_time: Option<Timestamp>,
    last_time: Timestamp,
}

impl Spool {
    pub fn new(
        schema: &Schema,
        files: Arc<RecordedFiles>,
        disk: &Arc<Disk>,
        cap: u64,
    ) -> Result<Self, Error> {
        let current = Segment { file: Some(disk.create()?), ..Segment::default() };
        let (full, announcer, buffer, last_time) = Default::default();
        let (header, disk) = (Arc::new(header_for(schema)), disk.clone());
        Ok(Self {
            dropped: 0,
            trouble: None,
            kernel: None,
            header,
            files,
            disk,
            cap,
            full,
            current,
            announcer,
            buffer,
            buffered_samples: 0,
            in_flight: None,
            first_time: None,
            last_time,
        })
    }

    /// From the first sample to the last.
    pub fn span_ns(&self) -> u64 {
        self.last_time.0.saturating_sub(self.first_time.unwrap_or_default().0)
    }

    fn stamp(&self, task: (Pid, Tid)) -> Stamp {
        let fields = self.header.events.first().map(|event| event.attr.fields).unwrap_or_default();
        Stamp { fields, id: id_of(0), task, time: self.last_time }
    }

    /// Returns its buffer. After a failure, what is buffered lacks its side-band and goes too.
    fn finish_write(&mut self) -> Vec<u8> {
        let Some((written, chunk, samples)) = self.in_flight.take() else { return Vec::new() };
        match outcome(written.blocking_recv()) {
            Ok(buffer) => {
                self.current.bytes += chunk.bytes;
                self.current.samples += samples;
                self.current.chunks.push(chunk);
                buffer
            }
            Err(error) => {
                self.dropped += samples;
                self.discard_buffer(self.disk.error(&error));
                Vec::new()
            }
        }
    }

    fn discard_buffer(&mut self, why: Error) {
        self.dropped += std::mem::take(&mut self.buffered_samples);
        (self.buffer, self.announcer, self.trouble) =
            (Bytes::default(), Announcer::default(), Some(why.message));
    }

    fn write_buffer(&mut self) {
        let spare = self.finish_write();
        if self.buffer.0.is_empty() {
            return;
        }
        let file = match self.current.file.clone().map_or_else(|| self.disk.create(), Ok) {
            Ok(file) => self.current.file.insert(file).clone(),
            Err(why) => return self.discard_buffer(why),
        };
        self.buffer.end_round();
        let bytes = std::mem::replace(&mut self.buffer.0, spare);
        let chunk = Chunk { file, offset: self.current.bytes, bytes: bytes.len() as u64 };
        let end = chunk.offset + chunk.bytes;
        while end + self.full.iter().map(|segment| segment.bytes).sum::<u64>() > self.cap
            && let Some(oldest) = self.full.pop_front()
        {
            self.dropped += oldest.samples;
        }
        let written = self.disk.write(&chunk.file, chunk.offset, bytes);
        self.in_flight = Some((written, chunk, std::mem::take(&mut self.buffered_samples)));
        if end >= self.cap / SEGMENTS {
            self.buffer.0 = self.finish_write();
            self.full.push_back(std::mem::take(&mut self.current));
            self.announcer = Announcer::default();
        }
    }

    /// Returns once everything so far is on disk.
    pub fn flush(&mut self) {
        self.write_buffer();
        self.finish_write();
        self.buffer = Bytes::default();
    }

    /// What is on disk now. It stays readable whatever the spool does next.
    pub fn kept(&mut self) -> Kept {
        self.flush();
        let chunks = self
            .full
            .iter()
            .chain([&self.current])
            .flat_map(|segment| segment.chunks.clone())
            .collect();
        let stamp = self.stamp((Pid(u32::MAX), Tid(0)));
        Kept {
            header: self.header.clone(),
            files: self.files.clone(),
            kernel: self.kernel.clone(),
            chunks,
            stamp,
        }
    }
}

impl Sink for Spool {
    fn is_open(&self) -> bool {
        true
    }

    fn sample(&mut self, named: &NamedSample<'_>, resolver: &mut Resolver) {
        // A precise sample's instruction need not be the first of its call chain.
        if let Some(ip) = named.sample.ip {
            resolver.touch(named.image, ip, named.time);
        }
        self.last_time = named.time;
        self.first_time.get_or_insert(named.time);
        let task = named.sample.task.unwrap_or((Pid(u32::MAX), Tid::RELEASED));
        self.announcer.announce(named, self.stamp(task), resolver, &self.files, &mut self.buffer);
        let rise = |event| {
            named
                .counters
                .iter()
                .find(|(counted, _)| *counted == event)
                .map_or(0, |(_, rise)| *rise)
        };
        let rises: Vec<_> =
            named.layout.reads.iter().flatten().map(|&event| (id_of(event), rise(event))).collect();
        match self.buffer.sample(
            named.raw,
            &named.layout.kept_attr(),
            id_of(named.event),
            rises.into_iter(),
        ) {
            true => self.buffered_samples += 1,
            false => self.dropped += 1,
        }
        if self.buffer.0.len() as u64 >= CHUNK_BYTES.min(self.cap / SEGMENTS) {
            self.write_buffer();
        }
    }

    fn missed(&mut self, samples: u64) {
        self.dropped += samples;
    }
}

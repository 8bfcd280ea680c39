//! Reads a file's header, then its records one at a time, in constant memory.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use zstd::stream::raw::{Decoder, Operation};

use super::{FILE_HEADER_BYTES, FileEvent, Header, MAGIC, features, parse_attr};
use crate::cursor::{Cursor, DecodeError, Words, until_nul};
use crate::{EventId, RawRecord, ReadFormat, RecordKind, SampleFields};

const ATTR: RecordKind = RecordKind(64);
const TRACING_DATA: RecordKind = RecordKind(66);
const BUILD_ID: RecordKind = RecordKind(67);
const EVENT_UPDATE: RecordKind = RecordKind(78);
const FEATURE: RecordKind = RecordKind(80);
const COMPRESSED: RecordKind = RecordKind(81);
const COMPRESSED_WITH_SIZE: RecordKind = RecordKind(83);
const UPDATES_NAME: u64 = 2;

const PIPE_HEADER_BYTES: u64 = 16;
const MAX_EVENTS: usize = 1024;
const MAX_IDS: usize = 1 << 20;
const MAX_SECTION_BYTES: u64 = 16 << 20;
const TRACE_STEP: u64 = 64 << 10;
const INFLATE_STEP: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(
        "it does not start with `PERFILE2`, so it is not a perf.data file; give one that `perf \
         record` wrote"
    )]
    NotPerfData,
    #[error("it was recorded on a big-endian machine, which is not supported; read it with perf")]
    BigEndian,
    #[error(
        "it is the index of a `perf record --threads` directory; join that into one file with \
         `perf inject -i DIR -o FILE`"
    )]
    Directory,
    #[error("its header is damaged or cut short ({0}); copy or record it again")]
    Header(&'static str),
    #[error("it samples fields newer than this daemon (bits {0:#x}); record without them")]
    NewerFields(u64),
    #[error("{0}; check the disk that holds the state directory")]
    Io(#[from] io::Error),
}

/// Why the records ended before they should have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("the file is truncated: its last whole record ends at byte {0}")]
    Truncated(u64),
    #[error("the file is corrupt at byte {0}: {1}")]
    Corrupt(u64, String),
}

pub struct Reader<R> {
    pub header: Header,
    /// Set once the records have ended.
    pub damage: Option<Damage>,
    source: R,
    length: u64,
    data: Range<u64>,
    position: u64,
    /// How much of what trails the last record is still to be read or skipped.
    unread: u64,
    /// The last record read from the file, and the part of it that is still to be inflated.
    record: Vec<u8>,
    deflated: Range<usize>,
    decoder: Option<Decoder<'static>>,
    /// The decoder may hold more than the last step had room for.
    decoder_full: bool,
    inflated: Vec<u8>,
    inflated_read: usize,
}

impl<R: Read + Seek> Reader<R> {
    /// `source` should be buffered.
    pub fn open(mut source: R) -> Result<Self, ReadError> {
        let length = source.seek(SeekFrom::End(0))?;
        let (header, record, inflated) = Default::default();
        let mut reader = Self {
            header,
            damage: None,
            source,
            length,
            data: 0..0,
            position: 0,
            unread: 0,
            record,
            deflated: 0..0,
            decoder: None,
            decoder_full: false,
            inflated,
            inflated_read: 0,
        };
        let start = reader.section(0, length.min(FILE_HEADER_BYTES))?.unwrap_or_default();
        match start.first_chunk() {
            Some(MAGIC) => {}
            Some(b"2ELIFREP") => return Err(ReadError::BigEndian),
            _ => return Err(ReadError::NotPerfData),
        }
        match Words::new(&start).iter().collect::<Vec<_>>()[..] {
            [_, PIPE_HEADER_BYTES, ..] => reader.read_pipe_header()?,
            [
                _,
                FILE_HEADER_BYTES,
                attr_bytes,
                attrs,
                attrs_bytes,
                data,
                data_bytes,
                _,
                _,
                features,
                ..,
            ] => {
                reader.read_attrs(attrs, attrs_bytes, attr_bytes)?;
                // A perf that was killed never wrote the size.
                reader.data =
                    data..if data_bytes == 0 { u64::MAX } else { data.saturating_add(data_bytes) };
                reader.read_features(features)?;
                reader.read_preamble()?;
            }
            _ => return Err(ReadError::Header("it is not of a known size")),
        }
        if reader.header.events.is_empty() {
            return Err(ReadError::Header("it describes no event"));
        }
        let unknown = |FileEvent { attr, .. }: &FileEvent| {
            (attr.fields - SampleFields::all()).bits()
                | (attr.read_format - ReadFormat::all()).bits()
        };
        if let Some(bits) = reader.header.events.iter().map(unknown).find(|&bits| bits != 0) {
            return Err(ReadError::NewerFields(bits));
        }
        reader.rewind()?;
        Ok(reader)
    }

    pub fn rewind(&mut self) -> io::Result<()> {
        self.position = self.source.seek(SeekFrom::Start(self.data.start.min(self.length)))?;
        (self.damage, self.decoder, self.decoder_full) = (None, None, false);
        (self.deflated, self.inflated_read, self.unread) = (0..0, self.inflated.len(), 0);
        Ok(())
    }

    /// `None` for one that the file does not hold, or that is beyond reason.
    fn section(&mut self, offset: u64, size: u64) -> io::Result<Option<Vec<u8>>> {
        if size > MAX_SECTION_BYTES || offset.saturating_add(size) > self.length {
            return Ok(None);
        }
        let mut bytes = vec![0; size as usize];
        self.source.seek(SeekFrom::Start(offset))?;
        self.source.read_exact(&mut bytes).map(|()| Some(bytes))
    }

    fn add_event(header: &mut Header, attr: &[u8], ids: &[u8]) -> Result<(), ReadError> {
        let known: usize = header.events.iter().map(|event| event.ids.len()).sum();
        if header.events.len() >= MAX_EVENTS || known + ids.len() / 8 > MAX_IDS {
            return Err(ReadError::Header("it has over 1024 events, or over a million ids"));
        }
        let ids = Words::new(ids).iter().map(EventId).collect();
        header.events.push(FileEvent { attr: parse_attr(attr), ids, name: None });
        Ok(())
    }

    fn read_attrs(&mut self, offset: u64, size: u64, each: u64) -> Result<(), ReadError> {
        let attrs = self.section(offset, size)?.filter(|_| (80..=4096).contains(&each));
        for entry in
            attrs.ok_or(ReadError::Header("its events are missing"))?.chunks_exact(each as usize)
        {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let word = |index| Words::new(ids).get(index).unwrap_or(0);
            let ids = self
                .section(word(0), word(1))?
                .ok_or(ReadError::Header("an event's ids are missing"))?;
            Self::add_event(&mut self.header, attr, &ids)?;
        }
        Ok(())
    }

    /// The records stand without these, so what is missing or damaged is passed over.
    fn read_features(&mut self, present: u64) -> Result<(), ReadError> {
        if present >> features::DIRECTORY_FORMAT & 1 == 1 {
            return Err(ReadError::Directory);
        }
        if self.data.end >= self.length {
            self.header.infer_groups();
        }
        for feature in
            features::UNDERSTOOD.into_iter().filter(|feature| present >> feature & 1 == 1)
        {
            let earlier = u64::from((present & ((1 << feature) - 1)).count_ones());
            let Some(place) = self.section(self.data.end.saturating_add(16 * earlier), 16)? else {
                break;
            };
            let word = |index| Words::new(&place).get(index).unwrap_or(0);
            if let Some(bytes) = self.section(word(0), word(1))? {
                let _ = self.header.read_feature(feature, &bytes);
            }
        }
        Ok(())
    }

    /// perf describes hardware traces in some of its first records.
    fn read_preamble(&mut self) -> io::Result<()> {
        const RECORDS: usize = 64;
        self.rewind()?;
        for _ in 0..RECORDS {
            if let (Some(_), Ok((record, _))) =
                (self.read_record()?, RawRecord::split(&self.record))
            {
                self.header.traces.read(record);
            }
        }
        Ok(())
    }

    /// Replaces `part` with the next part of the trace that follows an AUXTRACE record. False at its end.
    pub fn read_trace(&mut self, part: &mut Vec<u8>) -> io::Result<bool> {
        part.resize(self.unread.min(TRACE_STEP) as usize, 0);
        self.unread -= part.len() as u64;
        self.source.read_exact(part).map(|()| !part.is_empty())
    }

    /// In a pipe the header is records too, and they can come anywhere.
    fn read_pipe_header(&mut self) -> Result<(), ReadError> {
        self.data = PIPE_HEADER_BYTES..self.length;
        self.rewind()?;
        while let Some(trailing) = self.read_record()? {
            let Ok((record, _)) = RawRecord::split(&self.record) else { break };
            match record.kind {
                ATTR => {
                    let size = Words::new(record.body()).get(0).unwrap_or(0) >> 32;
                    let split = record.body().split_at_checked(size as usize);
                    let (attr, ids) = split.ok_or(ReadError::Header("an event is cut short"))?;
                    Self::add_event(&mut self.header, attr, ids)?;
                }
                TRACING_DATA => {
                    let bytes =
                        self.section(self.position - trailing, trailing)?.unwrap_or_default();
                    let _ = self.header.read_feature(features::TRACING_DATA, &bytes);
                    self.source.seek(SeekFrom::Start(self.position - trailing))?;
                }
                _ => drop(self.header.read_notice(record)),
            }
        }
        Ok(())
    }

    /// Reads the file's next record into `self.record`, and returns the size of the data that trails it.
    fn read_record(&mut self) -> io::Result<Option<u64>> {
        if self.damage.is_some() {
            return Ok(None);
        }
        self.source.seek_relative(std::mem::take(&mut self.unread) as i64)?;
        let left = self.data.end.min(self.length).saturating_sub(self.position);
        let truncated = Damage::Truncated(self.position);
        let mut header = [0; RawRecord::HEADER_BYTES];
        if left < header.len() as u64 {
            self.damage = (self.position != self.data.end).then_some(truncated);
            return Ok(None);
        }
        self.source.read_exact(&mut header)?;
        let size = u16::from_le_bytes([header[6], header[7]]);
        if usize::from(size) < header.len() || u64::from(size) > left {
            let impossible =
                Damage::Corrupt(self.position, DecodeError::ImpossibleSize(size).to_string());
            self.damage =
                Some(if usize::from(size) < header.len() { impossible } else { truncated });
            return Ok(None);
        }
        self.record.resize(size.into(), 0);
        self.record[..header.len()].copy_from_slice(&header);
        self.source.read_exact(&mut self.record[header.len()..])?;
        let mut cursor = Cursor(&self.record);
        let trailing = match (cursor.u32().map(RecordKind), cursor.u32()) {
            (Ok(TRACING_DATA), _) => cursor.u32().unwrap_or(0).into(),
            (Ok(RecordKind::AUXTRACE), _) => cursor.u64().unwrap_or(0),
            _ => 0,
        };
        // The start of a trace is of use without its end.
        self.unread = trailing.min(left - u64::from(size));
        self.damage = (self.unread < trailing).then_some(truncated);
        self.position += u64::from(size) + self.unread;
        Ok(Some(self.unread))
    }

    /// One zstd stream runs through all compressed records, and what it holds can straddle them.
    fn inflate(&mut self) -> io::Result<()> {
        let decoder = match &mut self.decoder {
            Some(decoder) => decoder,
            none => none.insert(Decoder::new()?),
        };
        self.inflated.drain(..std::mem::take(&mut self.inflated_read));
        let kept = self.inflated.len();
        self.inflated.resize(kept + INFLATE_STEP, 0);
        let step =
            decoder.run_on_buffers(&self.record[self.deflated.clone()], &mut self.inflated[kept..]);
        self.inflated.truncate(kept + step.as_ref().map_or(0, |step| step.bytes_written));
        self.deflated.start += step?.bytes_read;
        self.decoder_full = self.inflated.len() == kept + INFLATE_STEP;
        Ok(())
    }

    /// The next record, out of any compression.
    pub fn next_record(&mut self) -> io::Result<Option<RawRecord<'_>>> {
        let bytes = loop {
            if self.damage.is_some() {
                return Ok(None);
            }
            let (start, position) = (self.inflated_read, self.position);
            let corrupt =
                |why: &dyn std::fmt::Display| Some(Damage::Corrupt(position, why.to_string()));
            match RawRecord::split(&self.inflated[start..]).map(|(record, _)| record.bytes().len())
            {
                Ok(size) => {
                    self.inflated_read += size;
                    break &self.inflated[start..];
                }
                Err(error @ DecodeError::ImpossibleSize(_)) => self.damage = corrupt(&error),
                Err(_) if self.decoder_full || !self.deflated.is_empty() => {
                    self.damage = self.inflate().err().and_then(|error| corrupt(&error));
                }
                Err(_) if self.read_record()?.is_none() => {
                    let cut = (start < self.inflated.len()).then_some(Damage::Truncated(position));
                    self.damage = self.damage.take().or(cut);
                    return Ok(None);
                }
                Err(_) => {
                    let (size, mut cursor) = (self.record.len(), Cursor(&self.record));
                    self.deflated = match (cursor.u32().map(RecordKind), cursor.u32(), cursor.u64())
                    {
                        (Ok(COMPRESSED), ..) => 8..size,
                        (Ok(COMPRESSED_WITH_SIZE), _, Ok(held)) => {
                            16..16 + (held as usize).min(size - 16)
                        }
                        _ => {
                            self.deflated = 0..0;
                            break &self.record[..];
                        }
                    };
                }
            }
        };
        Ok(RawRecord::split(bytes).ok().map(|(record, _)| record))
    }
}

impl Header {
    fn read_notice(&mut self, record: RawRecord<'_>) -> Result<(), DecodeError> {
        let mut cursor = Cursor(record.body());
        match record.kind {
            FEATURE => self.read_feature(cursor.u64()?, cursor.0)?,
            BUILD_ID => self.read_build_id(record)?,
            EVENT_UPDATE if cursor.u64()? == UPDATES_NAME => {
                let id = EventId(cursor.u64()?);
                if let Some(event) = self.events.iter_mut().find(|event| event.ids.contains(&id)) {
                    event.name = Some(String::from_utf8_lossy(until_nul(cursor.0)).into_owned());
                }
            }
            _ => drop(self.traces.read(record)),
        }
        Ok(())
    }
}

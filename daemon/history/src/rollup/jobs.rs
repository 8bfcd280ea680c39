//! Which rollup is made next. The data alone decides that, so a wrong clock does no harm, and after a
//! crash the files show where to go on.

use std::io;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::Index;
use super::merging::{merge, noting_damage};
use super::minutes::add_windows;
use super::writer::RollupWriter;
use crate::disk::Unpacker;
use crate::segment::{Reader, StoredWindow};
use crate::store::{Run, RunId, StoredFile, Tier};
use crate::{PlainDisk, Span, Store};

const RETRY_TIME: Duration = Duration::from_secs(60);
/// More rows than this are summed in several goes.
const MAX_BYTES_OF_ROWS: usize = 24 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// On what has been written in the present format.
    Current,
    /// On files of format 1. There can be weeks of them at once, and no hurry.
    Upgrade,
}

struct Job {
    tier: Tier,
    block: Span,
    inputs: Vec<StoredFile>,
}

/// A segment that has been read as far as a window of a later minute.
struct Paused {
    reader: Reader,
    window: StoredWindow,
}

#[derive(Default)]
pub struct Roller {
    paused: Option<Paused>,
    failed: HashMap<(String, RunId), Instant>,
}

fn next_job(run: &mut Run, max_age: Duration) -> Option<Job> {
    let complete = run.frontier.floor(Tier::MINUTES.facts().block);
    let left = Span { start: run.rolled_until(Tier::MINUTES), end: complete };
    let first = run.shelf(Tier::SEGMENTS).overlapping(left).next().map(|file| file.span.start);
    run.note_rolled(
        Tier::MINUTES,
        first.map_or(complete, |it| Tier::MINUTES.block_around(it).start),
    );

    // A rollup is removed whole, so each must be a small part of all that is kept.
    let coarser = Tier::rollups().skip(1).take_while(|tier| tier.facts().block * 3 <= max_age);
    for (finer, tier) in Tier::rollups().zip(coarser) {
        let complete = run.rolled_until(finer).floor(tier.facts().block);
        let left = Span { start: run.rolled_until(tier), end: complete };
        let Some(first) = run.shelf(finer).overlapping(left).next().copied() else {
            run.note_rolled(tier, complete);
            continue;
        };
        let block = tier.block_around(first.span.start);
        let inputs = run.shelf(finer).overlapping(block).copied().collect();
        return Some(Job { tier, block, inputs });
    }

    let block = Tier::MINUTES.block_around(run.rolled_until(Tier::MINUTES));
    let inputs = run.shelf(Tier::SEGMENTS).overlapping(block).copied().collect();
    (block.start < complete).then_some(Job { tier: Tier::MINUTES, block, inputs })
}

impl Roller {
    /// Makes one rollup, if one is due. Returns whether there may be more to do.
    pub fn step(&mut self, store: &Store, work: Work) -> bool {
        self.failed.retain(|_, time| time.elapsed() < RETRY_TIME);
        let max_age = store.retention.lock().max_age;
        let mut due = Vec::new();
        for (name, session) in store.sessions.lock().iter_mut() {
            for (&id, run) in &mut session.runs {
                if (id == RunId::FORMAT_1) == (work == Work::Upgrade)
                    && let Some(job) = next_job(run, max_age)
                    && !self.failed.contains_key(&(name.clone(), id))
                {
                    due.push((name.clone(), id, job));
                }
            }
        }
        let Some((session, run, job)) = due.into_iter().min_by_key(|(.., job)| job.block.end)
        else {
            return false;
        };
        if let Err(error) = self.roll(store, &session, run, job) {
            tracing::warn!(session, "cannot sum up the history, and will try again: {error}");
            self.failed.insert((session, run), Instant::now());
            self.paused = None;
        }
        true
    }

    /// Lets go of the segment that it was in the middle of.
    pub fn free_memory(&mut self) {
        self.paused = None;
    }

    fn roll(&mut self, store: &Store, session: &str, run: RunId, mut job: Job) -> io::Result<()> {
        let mut writer =
            RollupWriter::new(&store.directory_of(session), job.tier.facts().resolution);
        let (mut indexes, mut unpacker) = (Vec::new(), Unpacker::default());
        for file in std::mem::take(&mut job.inputs) {
            let path = store.path_of(session, &file);
            if file.tier == Tier::SEGMENTS {
                self.add_segment(&mut writer, &path, &file, &mut job)?;
            } else {
                let index = Index::read(&PlainDisk, &path, file.length, &mut unpacker);
                indexes.extend(noting_damage(index.map(Some), &path, &mut writer)?);
            }
        }
        merge(&mut writer, &indexes)?;
        drop(indexes);

        let Job { tier, block, .. } = job;
        let mut made = None;
        if !writer.heading.spans.is_empty() || !writer.heading.notes.is_empty() {
            let span = Some(writer.heading.span().overlap(block)).filter(|it| it.start < it.end);
            let file = StoredFile::new(run, tier, span.unwrap_or(block), 0);
            made =
                Some(StoredFile { length: writer.finish(&store.path_of(session, &file))?, ..file });
        }
        let mut sessions = store.sessions.lock();
        let run = sessions.entry(session.to_owned()).or_default().runs.entry(run).or_default();
        run.note_rolled(tier, block.end);
        made.into_iter().for_each(|file| run.add(file));
        Ok(())
    }

    fn add_segment(
        &mut self,
        writer: &mut RollupWriter,
        path: &std::path::Path,
        file: &StoredFile,
        job: &mut Job,
    ) -> io::Result<()> {
        let (mut reader, mut next) = match self.paused.take_if(|it| it.reader.path() == path) {
            Some(Paused { reader, window }) => (reader, Some(window)),
            None => (Reader::new(path), None),
        };
        self.paused = None;
        let (start, mut windows) = (job.block.start, Vec::<StoredWindow>::new());
        loop {
            if next.is_none() {
                let outcome = reader.next(&PlainDisk, file.length, |span| span.start >= start);
                next = noting_damage(outcome, path, writer)?;
            }
            let Some(window) = next.take_if(|it| it.span.start < job.block.end) else { break };
            if window.span.start < start {
                continue;
            }
            // A window that is a coarser block by itself goes straight to that tier.
            let is_block =
                |tier: &Tier| file.has_slots() && tier.block_around(start) == window.span;
            if let Some(tier) = Tier::rollups().find(is_block) {
                (job.tier, job.block) = (tier, window.span);
            }
            if windows.iter().chain([&window]).map(|it| it.rows.bytes()).sum::<usize>()
                > MAX_BYTES_OF_ROWS
            {
                add_windows(writer, &reader.dictionary, &std::mem::take(&mut windows))?;
            }
            windows.push(window);
        }
        add_windows(writer, &reader.dictionary, &windows)?;
        self.paused = next.map(|window| Paused { reader, window });
        Ok(())
    }
}

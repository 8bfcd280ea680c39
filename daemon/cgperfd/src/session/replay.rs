//! Plays a session's kept samples through the pipeline again.

use std::io;
use std::sync::Arc;

use cgperf_pipeline::gather::BoundFilter;
use cgperf_pipeline::{Schema, Sums};
use cgperf_profile::Counter;
use cgperf_record::RawRecord;

use super::worker::sum_limits;
use super::{Environment, Session, Snapshot};
use crate::budget::Share;
use crate::error::Error;
use crate::loader::Lookup;
use crate::sinks::Sinks;
use crate::sinks::recording::{Kept, unreadable_spool};
use crate::source::recorded::{Destination, GroupReads, Playback, header};

pub fn schema_of(kept: &Kept, original: &Schema) -> Arc<Schema> {
    let mut reads = GroupReads::new();
    for (event, members) in original.members_read().into_iter().enumerate() {
        if !members.is_empty() {
            reads.insert(event, members.into_iter().map(header::id_of).map(Some).collect());
        }
    }
    Arc::new(Schema {
        symbols_only: original.symbols_only,
        runtime_frames: original.runtime_frames,
        ..header::schema_of(&kept.header, &reads)
    })
}

/// It ends early once `proceeds` says no.
pub fn play(
    kept: &Kept,
    filter: Option<BoundFilter>,
    env: &Environment,
    to: Destination<'_>,
    proceeds: &dyn Fn() -> bool,
) -> io::Result<()> {
    let lookup = Lookup::recorded(&env.loader, &kept.files);
    let mut playback = Playback::new(&kept.header, &kept.files, lookup, filter, to);
    for chunk in kept.read().take_while(|_| proceeds()) {
        let chunk = chunk?;
        let mut rest = &chunk[..];
        while let Ok((raw, after)) = RawRecord::split(rest) {
            playback.record(raw);
            rest = after;
        }
    }
    playback.finish();
    Ok(())
}

impl Session {
    /// Gives the snapshot the sums of those of its kept samples that pass a filter.
    pub fn sum_again(
        &self,
        snapshot: &mut Snapshot,
        filter: BoundFilter,
        env: &Environment,
        memory: &mut Share,
        proceeds: &dyn Fn() -> bool,
    ) -> Result<(), Error> {
        let _permit = self.admit_reader()?;
        let (kept, _) = self.kept(proceeds)?;
        crate::plan::check_recorded_fields(&filter.filter, &self.schema, false)?;
        let schema = schema_of(&kept, &self.schema);
        let mut sums = Sums::new(&schema, None, sum_limits(&schema, &self.config.limits));
        let to = Destination { sums: &mut sums, memory, sink: &mut Sinks::with_spool(None) };
        play(&kept, Some(filter), env, to, proceeds).map_err(|error| unreadable_spool(&error))?;
        sums.settle(&[]);

        let (counters, it) = (sums.counters(), snapshot.status.accounting.get_or_insert_default());
        it.samples = sums.samples();
        it.spool_dropped = kept.dropped;
        it.filtered += counters[Counter::Filtered];
        it.undecided += counters[Counter::Undecided];
        it.folded = counters[Counter::Folded];
        it.truncated_stacks = counters[Counter::TruncatedStacks];
        it.counted.clear();
        (snapshot.sums, snapshot.counted) = (Arc::new(sums), None);
        Ok(())
    }
}

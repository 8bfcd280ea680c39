//! Takes the walks of a round's samples to their processes' walkers.
//!
//! A walker reads its process, which can stall, so it runs elsewhere. Going there costs as much as
//! several stacks, so all of the questions for all of the processes go at once.

use super::stacks::{Copied, Unwound};
use super::walk::Walk;
use super::{ImageId, Resolver, Visit};
use crate::Threads;

/// Each call of Java from native code takes one.
const MAX_TURNS: usize = 24;
/// A JVM's questions each have a copy of their stack.
const BYTES_AT_ONCE: usize = 16 << 20;

impl Resolver {
    /// Whether its samples are for [`Self::unwind_with_walkers`].
    pub(crate) fn has_walker(&self, image: ImageId) -> bool {
        self.images[image.0].runtime.walker().is_some()
    }

    /// `walks` are in the order of their images, and each has a question.
    fn ask_walkers(&self, walks: &mut [&mut Walk<'_>], threads: &dyn Threads) {
        let threads = threads.count_for(walks.len());
        let (mut visits, mut askers) = (Vec::new(), Vec::new());
        for walks in walks.chunk_by_mut(|a, b| a.copied.image == b.copied.image) {
            let Copied { image, sample, .. } = walks[0].copied;
            let (image, thread) = (self.image(*image), sample.task.unwrap_or_default().1);
            let questions = walks.iter_mut().filter_map(|walk| walk.take_question()).collect();
            if let Some(walker) = image.runtime.walker().cloned() {
                visits.push(Visit { walker, pid: image.space.pid, thread, questions });
                askers.push(walks);
            }
        }
        for (walks, answers) in askers.into_iter().zip(self.lookup.ask_walkers(visits, threads)) {
            for (walk, answer) in walks.iter_mut().zip(answers.unwrap_or_default()) {
                walk.hear(answer);
            }
        }
    }

    fn walk_together(&mut self, mut walks: Vec<&mut Walk<'_>>, threads: &dyn Threads) {
        for turn in 0..=MAX_TURNS {
            let known = &*self;
            threads.share_out(&mut walks, |share| {
                share.iter_mut().for_each(|walk| walk.advance_if_known(known));
            });
            walks.iter_mut().for_each(|walk| walk.advance(self));
            walks.retain(|walk| !walk.has_ended());
            if walks.is_empty() || turn == MAX_TURNS {
                return;
            }
            self.ask_walkers(&mut walks, threads);
        }
    }

    /// One for each sample, or `None` where it is left to plain unwinding.
    pub(crate) fn unwind_with_walkers(
        &mut self,
        samples: &[Copied<'_>],
        threads: &dyn Threads,
    ) -> Vec<Option<Unwound>> {
        let mut walks: Vec<_> = samples.iter().map(|copied| Walk::new(copied, self)).collect();
        let mut by_image: Vec<_> = walks.iter_mut().flatten().collect();
        by_image.sort_by_key(|walk| walk.copied.image.0);
        let (mut some, mut bytes) = (Vec::new(), 0);
        for walk in by_image {
            bytes += walk.question_bytes();
            some.push(walk);
            if bytes >= BYTES_AT_ONCE {
                self.walk_together(std::mem::take(&mut some), threads);
                bytes = 0;
            }
        }
        self.walk_together(some, threads);
        walks.into_iter().map(|walk| walk.map(Walk::finish)).collect()
    }
}

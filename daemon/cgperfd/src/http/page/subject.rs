//! The samples that the page asks about.

use std::sync::Arc;
use std::time::Duration;

use cgperf_history::{Selector, Span, UnixMs};
use cgperf_profile::{Key, Table};
use cgperf_proto as api;

use super::Parameters;
use crate::auth::Caller;
use crate::error::{Cause, Error};
use crate::query::{Context, HistoryReader, Question, Selection, parse_stacks};
use crate::session::Session;

const USUAL_SECONDS: u32 = 900;
/// From this length on, the last while starts on a whole minute, whose rollup is far quicker to read.
const LONG_RANGE: Duration = Duration::from_mins(10);

pub struct Subject<'a> {
    pub given: &'a Parameters,
    caller: &'a Caller,
    pub name: String,
    pub session: Option<Arc<Session>>,
    /// With the range that is asked for.
    pub history: Option<(HistoryReader<'a>, Span)>,
    pub now: UnixMs,
}

fn range(given: &Parameters, now: UnixMs) -> Result<Span, Error> {
    let last = Duration::from_secs(given.number("last")?.unwrap_or(USUAL_SECONDS).into());
    let end = given.number("until")?.map_or(now, UnixMs).min(now);
    let grid = if last >= LONG_RANGE { Duration::from_mins(1) } else { Duration::from_secs(1) };
    let span =
        Span { start: given.number("since")?.map_or(end.minus(last).floor(grid), UnixMs), end };
    (span.start < span.end)
        .then_some(span)
        .ok_or_else(|| Cause::Invalid.at("", "the range is empty or yet to come; choose another"))
}

impl<'a> Subject<'a> {
    pub fn of(
        context: &'a Context<'a>,
        caller: &'a Caller,
        given: &'a Parameters,
    ) -> Result<Self, Error> {
        let (name, now) = (given.session(context.sessions, caller)?, UnixMs::now());
        let session = context.sessions.find(&name);
        session.iter().try_for_each(|it| caller.check_sums(&it.published().session))?;
        // An earlier session may have left history under the name.
        let history = match session.as_ref().is_none_or(|it| it.published().services.is_some()) {
            true => Some((HistoryReader::of(context, caller, &name)?, range(given, now)?)),
            false => None,
        };
        Ok(Self { given, caller, name, session, history, now })
    }

    /// Narrowed by those of the parameters `service`, `where` and `build` that are named.
    pub fn selector(&self, parameters: &[&str]) -> Selector {
        let label_of = |parameter: &str| match (parameter, self.given.text(parameter)) {
            (_, "") => None,
            ("service", name) => Some((Key::SERVICE, name)),
            ("build", id) => Some((Key::EXE_BUILD_ID, id)),
            (_, pair) => pair.split_once('=').map(|(key, value)| (Key::new(key), value)),
        };
        let labels = parameters.iter().filter_map(|parameter| label_of(parameter));
        labels.fold(self.caller.narrow(Selector::default()), |all, (key, value)| {
            all.and_equals(key.as_ref(), value)
        })
    }

    pub fn is_counting(&self) -> bool {
        match &self.history {
            Some((history, _)) => history.columns().1,
            None => self.session.as_ref().is_some_and(|it| it.schema.counting),
        }
    }

    /// For all that has been chosen.
    pub fn question(&self, keys: &[Key]) -> Result<Question, Error> {
        let [focus, ignore, filter] =
            ["focus", "ignore", "filter"].map(|it| self.given.text(it).to_owned());
        Ok(Question {
            name: self.name.clone(),
            by: keys.iter().map(Key::to_string).collect(),
            stacks: parse_stacks(Some(api::StackQuestion { focus, ignore, ..Default::default() }))?,
            weight_by: self.given.text("event").into(),
            selection: Selection::of_cgroups(self.selector(&["service", "where", "build"])),
            span: self.history.as_ref().map(|(_, span)| *span),
            filter,
            ..Question::default()
        })
    }

    pub fn keeps_samples(&self) -> bool {
        self.session
            .as_ref()
            .is_some_and(|it| it.published().session.spec.as_ref().is_none_or(|it| it.keep_samples))
    }

    /// The column of the event that has been chosen, or else the first. `None` stands for samples.
    pub fn weight(&self, table: &Table) -> Option<usize> {
        let event = self.given.text("event");
        let named = table.events.iter().position(|known| *known.name == *event);
        named.or((event != "samples" && !table.events.is_empty()).then_some(0))
    }
}

//! The sessions, one's profile, and one function in that.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cgperf_profile::{Counter, Key, Relatives, StackQuestion, Table, export, printable};
use cgperf_proto::text::Named;
use cgperf_proto::{self as api, State};
use serde_json::{Value as Json, json};

use super::Parameters;
use super::subject::Subject;
use crate::auth::Caller;
use crate::error::Error;
use crate::query::{Context, HistoryReader, Question, Selection};

/// More than are drawn, and for a search more than most profiles have.
const DRAWN_FRAMES: usize = 1 << 15;
const MOST_FRAMES: usize = 1 << 18;
/// Of each ranking, and more than the page lists without a search.
const TOP_FUNCTIONS: usize = 100;
const MOST_GROUPS: usize = 500;
/// Beside the labels, where a session has them.
const OTHER_KEYS: [Key; 8] = [
    Key::CGROUP,
    Key::COMM,
    Key::PID,
    Key::TID,
    Key::CPU,
    Key::WAIT_KIND,
    Key::EXE,
    Key::EXE_BUILD_ID,
];

pub fn sessions(context: &Context<'_>, caller: &Caller, _: &Parameters) -> Result<Json, Error> {
    let stored =
        HistoryReader::all(context, caller).into_iter().map(|history| (history.name, "history"));
    let all = context.sessions.all().into_iter().map(|it| it.published());
    let readable = all.filter(|it| caller.check_sums(&it.session).is_ok());
    let states: BTreeMap<_, _> = stored
        .chain(readable.map(|it| (it.session.name.clone(), it.session.state().name())))
        .collect();
    Ok(json!(states.into_iter().collect::<Vec<_>>()))
}

/// The first cell of each row with its weight, heaviest first.
fn ranking(mut table: Table, weight: Option<usize>) -> Vec<Json> {
    table.sort(weight);
    let rows = table.rows.iter().filter(|row| row.own.weight(weight) > 0);
    rows.map(|row| json!([printable(&row.cells[0].to_string()), row.own.weight(weight)])).collect()
}

fn summary(status: &api::Session, is_counting: bool) -> String {
    let it = status.accounting.clone().unwrap_or_default();
    let counts = Counter::ALL.iter().map(|counter| (*counter, it.count(counter.name())));
    let shown = counts.filter(|(counter, count)| {
        *counter == Counter::Lost || *count > 0 && !counter.facts().label.is_empty()
    });
    let start = if is_counting {
        "Counts without samples".into()
    } else {
        format!("{} samples", it.samples)
    };
    shown.fold(start, |text, (counter, count)| format!("{text}, {count} {}", counter.facts().label))
}

fn functions(mut table: Table, weight: Option<usize>, most: usize) -> Json {
    table.sort_by_total(weight);
    let mut rest = table.rows.split_off(most.min(table.rows.len()));
    rest.sort_by_key(|row| Reverse(row.own.weight(weight)));
    let describe = |row: &cgperf_profile::Row| {
        let total = row.total.as_ref().unwrap_or(&row.own).weight(weight);
        json!([printable(&row.cells[0].to_string()), row.own.weight(weight), total])
    };
    table.rows.iter().chain(rest.iter().take(most)).map(describe).collect()
}

impl Subject<'_> {
    /// Those that it can be broken down by, each with whether one of its values can be chosen.
    fn keys(&self, context: &Context<'_>) -> Vec<(Key, bool)> {
        let own = self.session.as_ref().map(|it| it.published().session.keys.clone());
        let is_of_waits = self.history.as_ref().is_some_and(|(history, _)| history.is_of_waits());
        let has = |key: &Key| match (&self.history, &own) {
            _ if self.is_counting() && *key != Key::CGROUP && OTHER_KEYS.contains(key) => false,
            (Some(_), _) if *key == Key::WAIT_KIND => is_of_waits,
            (Some(_), _) => cgperf_history::KEYS.contains(key) || !OTHER_KEYS.contains(key),
            (None, own) => own.as_ref().is_some_and(|keys| keys.contains(&key.to_string())),
        };
        let labels = context
            .sessions
            .env
            .catalog
            .label_names()
            .into_iter()
            .map(|name| (Key::new(name), true));
        let can_choose =
            |key: &Key| *key == Key::CGROUP || self.history.is_some() && *key != Key::PID;
        let others = OTHER_KEYS.map(|key| (key.clone(), can_choose(&key)));
        labels.chain(others).filter(|(key, _)| has(key)).collect()
    }
}

pub fn view(context: &Context<'_>, caller: &Caller, given: &Parameters) -> Result<Json, Error> {
    let subject = Subject::of(context, caller, given)?;
    let (keys, is_counting, detail) =
        (subject.keys(context), subject.is_counting(), given.text("detail"));
    let named = |name: &str| keys.iter().find(|(key, _)| key.as_ref() == name);
    let breakdown = named(given.text("by")).or(named(Key::SERVICE.as_ref())).or(keys.first());
    let (by, is_selectable) = breakdown.cloned().unwrap_or((Key::EVENT, false));
    let chosen_by = if by == Key::SERVICE { "service" } else { "where" };

    let mut levels = indexmap::IndexSet::new();
    levels.extend(given.text(chosen_by).is_empty().then(|| by.clone()));
    levels.extend(if is_counting { vec![Key::CGROUP] } else { vec![Key::COMM, Key::STACK] });
    let drawn_frames = match detail {
        "leaves" => None,
        "" => Some(DRAWN_FRAMES),
        _ => Some(MOST_FRAMES),
    };
    let levels: Vec<_> = levels.into_iter().collect();
    let (mut table, mut status) =
        Question { drawn_frames, ..subject.question(&levels)? }.ask(context, caller)?;
    let weight = subject.weight(&table);
    table.sort(weight);
    status.notes.extend(table.too_few_samples(weight));
    // The page gives the range in its own time zone.
    status.notes.retain(|note| !note.starts_with("From the history, "));
    let (mut view, is_whole) = export::served_view(&table, weight, MOST_FRAMES);

    // Stacks that were cut short lack their leaves, and waits rank by their sites.
    let is_cut = !is_whole || subject.history.is_some() && table.remarks.folded > 0;
    if !is_counting && (is_cut || table.events.first().is_some_and(|it| it.is_waiting())) {
        // Or what the stacks took would add to this query's peak.
        drop(table);
        cgperf_kernel::release_free_memory();
        let (table, _) = Question { callers: true, ..subject.question(&[Key::FUNCTION])? }
            .ask(context, caller)?;
        let (weight, most) =
            (subject.weight(&table), if detail.is_empty() { TOP_FUNCTIONS } else { MOST_FRAMES });
        view["functions"] = functions(table, weight, most);
    }
    let wider = Selection::of_cgroups(subject.selector(if by == Key::SERVICE {
        &[]
    } else {
        &["service"]
    }));
    let (groups, _) = Question { selection: wider, ..subject.question(std::slice::from_ref(&by))? }
        .ask(context, caller)?;
    let of_groups = subject.weight(&groups);
    let mut groups = ranking(groups, of_groups);
    groups.truncate(MOST_GROUPS);

    let chosen: Vec<_> = ["service", "where"]
        .map(|it| given.text(it))
        .into_iter()
        .filter(|it| !it.is_empty())
        .collect();
    let title = if chosen.is_empty() { subject.name.clone() } else { chosen.join(", ") };
    view["title"] = format!("{title} on {}", context.sessions.env.host.name).into();
    (view["summary"], view["notes"]) = (summary(&status, is_counting).into(), json!(status.notes));
    view["served"] = json!({
        "session": subject.name,
        "is_running": status.state() == State::Running,
        "keeps_samples": subject.keeps_samples() && subject.history.is_none(),
        "range": subject.history.as_ref().map(|(_, span)| json!({"since": span.start.0, "until": span.end.0})),
        "now": subject.now.0,
        "seconds": status.elapsed_ns as f64 / 1e9,
        "keys": keys.iter().map(|(key, _)| key.as_ref()).collect::<Json>(),
        "by": by.as_ref(),
        "is_selectable": is_selectable,
        "groups": groups,
    });
    Ok(view)
}

pub fn function(context: &Context<'_>, caller: &Caller, given: &Parameters) -> Result<Json, Error> {
    let (subject, name) = (Subject::of(context, caller, given)?, given.text("function"));
    let rank = |relatives| {
        let plain = subject.question(&[Key::FUNCTION])?;
        let stacks = StackQuestion { relatives: Some(relatives), ..plain.stacks.clone() };
        let (table, _) = Question { stacks, ..plain }.ask(context, caller)?;
        let weight = subject.weight(&table);
        Ok::<_, Error>(ranking(table, weight))
    };
    let (callers, callees) =
        (rank(Relatives::Callers(name.into()))?, rank(Relatives::Callees(name.into()))?);
    let (mut leaves, _) = subject.question(&[Key::LEAF])?.ask(context, caller)?;
    let line_of = |row: cgperf_profile::Row| {
        let (_, line) = export::lines_at_leaf(&row).find(|(function, _)| ***function == *name)?;
        Some(cgperf_profile::Row { cells: vec![line.as_str().into()], ..row })
    };
    leaves.rows = std::mem::take(&mut leaves.rows).into_iter().filter_map(line_of).collect();
    leaves.regroup(vec![Key::LINE], Some);
    let weight = subject.weight(&leaves);
    Ok(json!({"callers": callers, "callees": callees, "lines": ranking(leaves, weight)}))
}

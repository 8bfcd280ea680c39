//! Questions about stacks: which to keep, and from which function to look along them.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use regex_automata::meta::Regex;

use super::Query;
use crate::{Counts, Frame, Hasher, Key, Remarks, Row, Stack, Table, Text, Value};

const MAX_PATTERN_BYTES: usize = 1 << 20;
/// The caller of a function that has none.
const ROOT: &str = "[root]";

/// It is looked for anywhere in a function's name.
#[derive(Clone)]
pub struct Pattern(Regex);

impl Pattern {
    /// `None` for blank text.
    pub fn parse(typed: &str) -> Result<Option<Self>, String> {
        let config = Regex::config().nfa_size_limit(Some(MAX_PATTERN_BYTES)).hybrid(false);
        let build = |text| match Regex::builder().configure(config).build(text) {
            Ok(regex) => Ok(Self(regex)),
            Err(error) if error.size_limit().is_some() => {
                Err("that regular expression takes over 1 MiB; shorten it".to_owned())
            }
            Err(_) => Err(format!(
                "`{text}` is not a regular expression; write one like ^parse_|json, with \\ before ( [ + and the like"
            )),
        };
        Some(typed.trim()).filter(|text| !text.is_empty()).map(build).transpose()
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Relatives {
    /// Of its outermost call, so that a function is not its own caller.
    Callers(Text),
    /// Of its innermost call.
    Callees(Text),
}

#[derive(Clone, Default)]
pub struct StackQuestion {
    pub focus: Option<Pattern>,
    pub ignore: Option<Pattern>,
    pub relatives: Option<Relatives>,
}

impl StackQuestion {
    pub fn is_empty(&self) -> bool {
        self.focus.is_none() && self.ignore.is_none() && self.relatives.is_none()
    }
}

/// Puts a question to stacks, and matches each distinct name once.
pub(super) struct Asker<'a> {
    question: &'a StackQuestion,
    /// Stacks keep their order, and are only cut. Otherwise the nearest relative comes first.
    is_by_stack: bool,
    /// Whether the name is in focus, and whether it is ignored.
    matches: IndexMap<Text, [bool; 2], Hasher>,
    root: Arc<Frame>,
}

impl<'a> Asker<'a> {
    pub fn new(query: &'a Query) -> Self {
        Self {
            question: &query.stacks,
            is_by_stack: query.keys.contains(&Key::STACK),
            matches: IndexMap::default(),
            root: Frame::placeholder(ROOT).into(),
        }
    }

    fn is_kept(&mut self, frames: &[Arc<Frame>]) -> bool {
        let patterns = [&self.question.focus, &self.question.ignore];
        let mut is_in_focus = patterns[0].is_none();
        for frame in frames.iter().take_while(|_| patterns.iter().any(|it| it.is_some())) {
            let test =
                || patterns.map(|it| it.as_ref().is_some_and(|it| it.0.is_match(&*frame.name)));
            let [focuses, ignores] = *self.matches.entry(frame.name.clone()).or_insert_with(test);
            if ignores {
                return false;
            }
            is_in_focus |= focuses;
        }
        is_in_focus
    }

    /// `None` for a stack that is left out.
    pub fn ask(&mut self, stack: &Stack) -> Option<Stack> {
        let frames = stack.frames();
        if !self.is_kept(frames) {
            return None;
        }
        let kept: Vec<_> = match &self.question.relatives {
            None => return Some(stack.clone()),
            Some(Relatives::Callers(name)) => {
                match &frames[frames.iter().rposition(|frame| frame.name == *name)?..] {
                    all if self.is_by_stack => all.to_vec(),
                    [_] => vec![self.root.clone()],
                    all => all[1..].to_vec(),
                }
            }
            Some(Relatives::Callees(name)) => {
                match &frames[..=frames.iter().position(|frame| frame.name == *name)?] {
                    all if self.is_by_stack || all.len() == 1 => all.to_vec(),
                    all => all.iter().rev().skip(1).cloned().collect(),
                }
            }
        };
        Some(Stack::new(&kept))
    }

    /// `stack` is the whole of it.
    pub fn remark(&self, stack: &Stack, is_kept: bool, samples: u64, remarks: &mut Remarks) {
        let StackQuestion { focus, ignore, relatives } = self.question;
        let lacks_callers = stack.has_root(Frame::TRUNCATED) || stack.has_root(Value::OTHER);
        let may_be_wrong =
            if is_kept { ignore.is_some() } else { focus.is_some() || relatives.is_some() };
        remarks.left_out += if is_kept { 0 } else { samples };
        remarks.unsure += if lacks_callers && may_be_wrong { samples } else { 0 };
    }
}

impl Table {
    /// Answers a query whose keys this table has, along with `stack`. Keys of the code may be missing
    /// where the query is about relatives.
    pub fn ask_of_stacks(&self, query: &Query) -> Table {
        let place_of = |key: &Key| self.keys.iter().position(|known| known == key);
        let (places, of_stack): (Vec<_>, _) =
            (query.keys.iter().map(place_of).collect(), place_of(&Key::STACK));
        let is_of_function = |key: &Key| [Key::FUNCTION, Key::DSO, Key::BUILD_ID].contains(key);
        let mut of_code = query.keys.iter().filter(|key| key.is_of_code());
        let has_totals = query.callers && query.has_code() && of_code.all(is_of_function);
        let (mut asker, mut remarks) = (Asker::new(query), self.remarks.clone());
        let mut groups = IndexMap::<Vec<Value>, (Counts, Counts), Hasher>::default();
        let zero = Counts { samples: 0, values: vec![0; self.events.len()] };
        (remarks.truncated, remarks.folded) = (0, 0);
        for Row { cells, own, .. } in query.while_wanted(self.rows.iter()) {
            let Some(Value::Stack(whole)) = of_stack.map(|place| &cells[place]) else { continue };
            let asked = asker.ask(whole);
            asker.remark(whole, asked.is_some(), own.samples, &mut remarks);
            let Some(stack) = asked else { continue };
            remarks.truncated += if whole.has_root(Frame::TRUNCATED) { own.samples } else { 0 };
            remarks.folded += if whole.has_root(Value::OTHER) { own.samples } else { 0 };

            let cells_at = |depth: usize| -> Vec<Value> {
                let is_own = depth == 0 && query.stacks.relatives.is_none();
                let cell =
                    |(key, place): (&Key, &Option<usize>)| match (place, stack.frames().get(depth))
                    {
                        _ if *key == Key::STACK => Value::Stack(stack.clone()),
                        (Some(place), _) if is_own || !key.is_of_code() => cells[*place].clone(),
                        (_, Some(frame)) => frame.value_of(key),
                        (_, None) => Value::Absent,
                    };
                query.keys.iter().zip(&places).map(cell).collect()
            };
            let depths = if has_totals { stack.frames().len().max(1) } else { 1 };
            let distinct: IndexSet<_, Hasher> = (0..depths).map(cells_at).collect();
            for (depth, cells) in distinct.into_iter().enumerate() {
                let sums = groups.entry(cells).or_insert_with(|| (zero.clone(), zero.clone()));
                if depth == 0 {
                    sums.0.add(own.samples, &own.values);
                }
                sums.1.add(own.samples, &own.values);
            }
        }
        let row = |(cells, (own, total))| Row { cells, own, total: has_totals.then_some(total) };
        let mut table = Table {
            keys: query.keys.clone(),
            events: self.events.clone(),
            ratios: self.ratios.clone(),
            rows: groups.into_iter().map(row).collect(),
            whole: None,
            remarks,
        };
        table.sort(None);
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Event, Labels, Profile, RowKey, Snapshot};

    /// Each row as `NAME OWN/TOTAL`, from a profile and from its table of stacks, which must agree.
    fn answer(key: Key, stacks: StackQuestion) -> Vec<String> {
        let mut profile = Profile::new(vec![Event::counting("e")], 1 << 20);
        for (names, samples) in
            [("main;a;x", 1), ("main;b;x;x;y", 2), ("main;b", 4), ("x", 8), ("[truncated];y", 16)]
        {
            let frames: Vec<_> =
                names.rsplit(';').map(|name| Arc::new(Frame::placeholder(name))).collect();
            let (stack, task) = (Stack::new(&frames), Labels::default());
            let row =
                profile.row(&RowKey { event: 0, cpu: None, stack, detail: task.clone(), task });
            profile.add_samples(row, samples);
        }
        let query = Query { callers: key != Key::STACK, stacks, ..Query::by(&[key]) };
        let ask = |query| profile.query(query, &Snapshot::default());
        let [direct, later] = [ask(&query), ask(&Query::by(&[Key::STACK])).ask_of_stacks(&query)]
            .map(|table| {
                let text = |row: &Row| {
                    format!(
                        "{} {}/{}",
                        row.cells[0],
                        row.own.samples,
                        row.total.as_ref().map_or(0, |it| it.samples)
                    )
                };
                let mut rows: Vec<_> = table.rows.iter().map(text).collect();
                rows.sort();
                rows.push(format!(
                    "{} left out, {} unsure",
                    table.remarks.left_out, table.remarks.unsure
                ));
                rows
            });
        assert_eq!(direct, later);
        direct
    }

    #[test]
    fn patterns_choose_stacks_and_relatives_count_each_sample_once() {
        let [focus, ignore] = ["^[xb]$", "a$"].map(|text| Pattern::parse(text).unwrap());
        assert_eq!(
            answer(Key::FUNCTION, StackQuestion { focus, ignore, relatives: None }),
            ["b 4/6", "main 0/6", "x 8/10", "y 2/2", "17 left out, 16 unsure"]
        );
        let of =
            |relatives| StackQuestion { relatives: Some(relatives), ..StackQuestion::default() };
        let (callers, callees) =
            (of(Relatives::Callers("x".into())), of(Relatives::Callees("b".into())));
        assert_eq!(
            answer(Key::FUNCTION, callers.clone()),
            ["[root] 8/8", "a 1/1", "b 2/2", "main 0/3", "20 left out, 16 unsure"]
        );
        assert_eq!(
            answer(Key::FUNCTION, callees.clone()),
            ["b 4/4", "x 2/2", "y 0/2", "25 left out, 16 unsure"]
        );
        assert_eq!(answer(Key::STACK, callers)[..3], ["main;a;x 1/0", "main;b;x 2/0", "x 8/0"]);
        assert_eq!(answer(Key::STACK, callees)[..2], ["b 4/0", "b;x;x;y 2/0"]);
        assert!(Pattern::parse("operator(").is_err_and(|message| message.contains("before (")));
    }
}

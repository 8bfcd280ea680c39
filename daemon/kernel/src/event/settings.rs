//! What an event's terms and modifiers do.

use cgperf_record::spelling::suggest;
use cgperf_record::{Attr, AttrFlags, BranchFilter, Rate};

use super::syntax::Term;
use crate::Pmu;
use crate::pmu::config_word;

const MODIFIERS: &str = "ukhIGHpPSDe";
const GENERIC_TERMS: [&str; 8] =
    ["name", "period", "freq", "call-graph", "max-stack", "branch_type", "config", "config1"];

/// Choices for one event that are the planner's to carry out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub name: Option<String>,
    pub rate: Option<Rate>,
    pub stacks: Option<bool>,
    /// Empty for `branch_type=no`.
    pub branches: Option<BranchFilter>,
    pub reads_group: bool,
    /// `P`: the highest precision that opens.
    pub is_most_precise: bool,
}

impl Settings {
    pub(super) fn are_modifiers(text: &str) -> bool {
        text.chars().all(|letter| MODIFIERS.contains(letter))
    }

    pub(super) fn apply_term(
        &mut self,
        (key, value): Term<'_>,
        pmu: Option<&Pmu>,
        attr: &mut Attr,
    ) -> Result<(), String> {
        let key = key.to_lowercase();
        let number = |range: std::ops::RangeInclusive<u64>| {
            let text = value.unwrap_or("1").to_lowercase();
            let (min, max) = (range.start(), range.end());
            (crate::parse_number(&text).filter(|number| range.contains(number)))
                .ok_or_else(|| format!("`{key}` is `{text}`; give it a number from {min} to {max}"))
        };
        let format = pmu.and_then(|pmu| pmu.formats.get(&key));
        match (key.as_str(), format, config_word(&key)) {
            (_, Some(format), _) => format.store(number(0..=format.maximum())?, &mut attr.config),
            (_, _, Some(word)) if pmu.is_some() => attr.config[word] = number(0..=u64::MAX)?,
            ("name", ..) => {
                self.name = Some(value.ok_or("`name` has no value; write name=NAME")?.to_owned())
            }
            ("period", ..) => self.rate = Some(Rate::Period(number(1..=i64::MAX as u64)?)),
            ("freq", ..) => self.rate = Some(Rate::Frequency(number(1..=i64::MAX as u64)?)),
            ("max-stack", ..) => attr.max_stack = number(1..=u16::MAX.into())? as u16,
            ("branch_type", ..) => {
                self.branches = Some(match value.unwrap_or("any") {
                    none if none.eq_ignore_ascii_case("no") => BranchFilter::empty(),
                    kinds => BranchFilter::from_spellings(kinds)?,
                });
            }
            ("call-graph", ..) => {
                self.stacks = Some(match value.unwrap_or_default().to_lowercase().as_str() {
                    "fp" => true,
                    "no" | "none" => false,
                    other => return Err(format!("`call-graph` is `{other}`; use fp or no")),
                });
            }
            _ => {
                let own = pmu.iter().flat_map(|pmu| pmu.formats.keys()).map(String::as_str);
                let terms: Vec<_> = own.chain(GENERIC_TERMS).collect();
                let aliases = pmu.iter().flat_map(|pmu| pmu.aliases.keys()).map(String::as_str);
                let all = format!("the terms are {}", terms.join(", "));
                let remedy = suggest(
                    &key,
                    terms.iter().copied().chain(aliases).filter(|name| *name != key),
                    &all,
                );
                return Err(format!("`{key}` is not a term; {remedy}"));
            }
        }
        Ok(())
    }

    pub(super) fn apply_modifiers(
        &mut self,
        modifiers: &str,
        attr: &mut Attr,
    ) -> Result<(), String> {
        if let Some(letter) = modifiers.chars().find(|&letter| !MODIFIERS.contains(letter)) {
            return Err(format!(
                "`{letter}` is not a modifier; use letters of {MODIFIERS}, whose case matters"
            ));
        }
        let levels = [
            ('u', AttrFlags::EXCLUDE_USER),
            ('k', AttrFlags::EXCLUDE_KERNEL),
            ('h', AttrFlags::EXCLUDE_HV),
        ];
        let machines = [('G', AttrFlags::EXCLUDE_GUEST), ('H', AttrFlags::EXCLUDE_HOST)];
        // Naming some of a set excludes the others.
        for set in [&levels[..], &machines] {
            if set.iter().any(|&(letter, _)| modifiers.contains(letter)) {
                set.iter()
                    .for_each(|&(letter, flag)| attr.flags.set(flag, !modifiers.contains(letter)));
            }
        }
        for (letter, flag) in
            [('I', AttrFlags::EXCLUDE_IDLE), ('D', AttrFlags::PINNED), ('e', AttrFlags::EXCLUSIVE)]
        {
            attr.flags.set(flag, modifiers.contains(letter));
        }
        self.reads_group = modifiers.contains('S');
        self.is_most_precise = modifiers.contains('P');
        attr.precision = match modifiers.matches('p').count() {
            level @ 0..=3 => level as u8,
            _ => return Err("the precision is above `ppp`; use at most three".into()),
        };
        Ok(())
    }
}

//! A table's derived columns: the config's ratios, and the shares of a top-down analysis.

use cgperf_pipeline::Schema;
use cgperf_profile::{Quotient, Ratio, Table, Term};

use crate::config::Config;
use crate::plan::{Part, TopDown};

pub struct RatioRules<'a> {
    pub config: &'a Config,
    pub top_down: Option<TopDown>,
    /// A history can outlive its session's.
    pub schema: Option<&'a Schema>,
}

/// A later part of a split group.
struct PartColumns {
    /// The first part's, which is what the table shows.
    leader: usize,
    own_leader: usize,
    members: Vec<usize>,
}

/// Makes each member stand for what it would have counted in the first part's time.
fn scale_to_first_part(term: &mut Term, parts: &[PartColumns]) {
    let Term { times, over, .. } = term.clone();
    for part in parts {
        for _ in times.iter().filter(|column| part.members.contains(column)) {
            term.times.push(part.leader);
            term.over.push(part.own_leader);
        }
        for _ in over.iter().filter(|column| part.members.contains(column)) {
            term.times.push(part.own_leader);
            term.over.push(part.leader);
        }
    }
}

impl RatioRules<'_> {
    /// `generic_names` has one for each of the table's first columns, which are events.
    pub fn apply(&self, table: &mut Table, generic_names: &[&str]) {
        let names: Vec<_> =
            table.events.iter().take(generic_names.len()).map(|it| it.name.clone()).collect();
        let find = |wanted: &str| {
            let named = names.iter().position(|name| name.eq_ignore_ascii_case(wanted.trim()));
            named.or_else(|| {
                generic_names.iter().position(|name| name.eq_ignore_ascii_case(wanted.trim()))
            })
        };

        let mut ratios = self.top_down.and_then(|method| method.shares(find)).unwrap_or_default();
        // Only the shares mean anything to a reader.
        let mut secondary: Vec<_> = ratios.iter().flat_map(Ratio::columns).collect();
        secondary.extend(find("slots").filter(|_| !ratios.is_empty()));
        for (name, rule) in &self.config.ratios {
            if let (Some(numerator), Some(denominator)) =
                (find(&rule.numerator), find(&rule.denominator))
            {
                ratios.push(Ratio::quotient(
                    name,
                    Quotient { numerator, denominator, scale: rule.scale },
                ));
            }
        }
        let is_partial = |column: usize| {
            self.schema
                .iter()
                .flat_map(|it| &it.events)
                .any(|it| it.is_partial && it.name == names[column])
        };
        ratios.retain(|ratio| ratio.columns().all(is_partial) || !ratio.columns().any(is_partial));

        let part = |(own_leader, name): (usize, &cgperf_profile::Text)| {
            let Part { leader, members } = Part::of_column(name)?;
            Some(PartColumns {
                leader: find(leader)?,
                own_leader,
                members: members.into_iter().filter_map(find).collect(),
            })
        };
        let parts: Vec<_> = names.iter().enumerate().filter_map(part).collect();
        ratios
            .iter_mut()
            .flat_map(Ratio::terms_mut)
            .for_each(|term| scale_to_first_part(term, &parts));
        secondary.extend(parts.iter().map(|part| part.own_leader));

        for column in secondary.into_iter().filter(|&column| column > 0) {
            table.events[column].is_secondary = true;
        }
        table.ratios.splice(..0, ratios);
    }
}

#[cfg(test)]
mod tests {
    use cgperf_profile::{Counts, Event};

    use super::*;

    #[test]
    fn a_ratio_across_parts_allows_for_the_share_of_the_row_that_each_saw() {
        let names =
            ["cycles", "instructions", "cache-references", "cycles@cache-misses", "cache-misses"];
        let mut table = Table { events: names.map(Event::counting).into(), ..Table::default() };
        let config = Config::default().with_built_ins().unwrap();
        RatioRules { config: &config, top_down: None, schema: None }.apply(&mut table, &[""; 5]);

        // A function with 2 instructions, 0.2 references and 0.05 misses a cycle, of which the second part saw a fifth.
        let row = Counts { samples: 5, values: vec![8000, 16_000, 1600, 2000, 100] };
        let found: Vec<_> =
            table.ratios.iter().map(|ratio| (&*ratio.name, ratio.of(&row).unwrap())).collect();
        assert_eq!(found, [("cache_miss_ratio", 0.25), ("cache_mpki", 25.0), ("ipc", 2.0)]);
        let unseen = Counts { samples: 4, values: vec![8000, 16_000, 1600, 0, 0] };
        assert_eq!(table.ratios[0].of(&unseen), None);
    }
}

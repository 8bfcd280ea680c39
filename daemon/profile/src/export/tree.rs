//! Stacks merged from their roots, as flame graphs draw them.

use std::cmp::Reverse;

use indexmap::{IndexMap, IndexSet};

use crate::{Hasher, Table, Text, Value, printable};

#[derive(Default)]
struct Node {
    name: usize,
    /// For each table.
    totals: [u64; 2],
    children: Vec<usize>,
}

/// One node, with a weight for each table.
pub struct Call {
    /// 0 for those under the root.
    pub depth: usize,
    pub name: Text,
    pub totals: [u64; 2],
    pub own: [u64; 2],
}

/// Of one table, or of two that are to be compared.
pub struct CallTree {
    names: IndexSet<Text, Hasher>,
    nodes: Vec<Node>,
    sides: usize,
}

impl CallTree {
    /// Each row's cells in order, a stack from its root. Of the tables, the first two count.
    pub fn of(tables: &[(&Table, Option<usize>)]) -> Self {
        let mut tree = Self {
            names: IndexSet::from_iter(["total".into()]),
            nodes: vec![Node::default()],
            sides: tables.len().min(2),
        };
        let mut child_of = IndexMap::<_, _, Hasher>::default();
        for (side, &(table, weight)) in tables.iter().take(2).enumerate() {
            for row in table.rows.iter().filter(|row| row.own.weight(weight) > 0) {
                let path = row.cells.iter().flat_map(|cell| match cell {
                    Value::Stack(stack) => {
                        stack.frames().iter().rev().map(|frame| frame.name.clone()).collect()
                    }
                    other => vec![other.to_string().into()],
                });
                let mut at = 0;
                tree.nodes[at].totals[side] += row.own.weight(weight);
                for name in path {
                    let name = tree.names.insert_full(name).0;
                    at = *child_of.entry((at, name)).or_insert_with(|| tree.add_child(at, name));
                    tree.nodes[at].totals[side] += row.own.weight(weight);
                }
            }
        }
        tree
    }

    fn add_child(&mut self, parent: usize, name: usize) -> usize {
        let index = self.nodes.len();
        self.nodes.push(Node { name, ..Node::default() });
        self.nodes[parent].children.push(index);
        index
    }

    pub fn totals(&self) -> [u64; 2] {
        self.nodes[0].totals
    }

    fn sum(&self, nodes: &[usize]) -> [u64; 2] {
        [0, 1].map(|side| nodes.iter().map(|&node| self.nodes[node].totals[side]).sum())
    }

    /// Keeps about the `most` widest nodes. The siblings that go merge into one named `rest`.
    pub fn pruned(mut self, most: usize, rest: &str) -> Self {
        let widths: Vec<u64> = self.nodes.iter().map(|node| node.totals.iter().sum()).collect();
        // A parent is as wide as its child and older, so it is never the one to go.
        let mut ranked: Vec<_> = (0..widths.len()).collect();
        ranked.sort_by_key(|&node| Reverse(widths[node]));
        let mut is_kept = vec![false; widths.len()];
        ranked.truncate(most.max(1));
        ranked.iter().for_each(|&node| is_kept[node] = true);
        for node in ranked {
            let (mut kept, gone): (Vec<_>, Vec<_>) =
                self.nodes[node].children.iter().partition(|&&child| is_kept[child]);
            kept.sort_by_key(|&child: &usize| &self.names[self.nodes[child].name]);
            self.nodes[node].children = kept;
            if !gone.is_empty() {
                let name = self.names.insert_full(rest.into()).0;
                let other = self.add_child(node, name);
                self.nodes[other].totals = self.sum(&gone);
            }
        }
        self
    }

    /// How many nodes have more than that share of all.
    pub fn wider_than(&self, share: f64) -> usize {
        let width = |node: &Node| node.totals.iter().sum::<u64>() as f64;
        self.nodes.iter().filter(|node| width(node) > share * width(&self.nodes[0])).count()
    }

    /// Each before its children, of which the widest comes first.
    pub fn calls(&self) -> Vec<Call> {
        let (mut calls, mut next) = (Vec::new(), vec![(0, 0)]);
        while let Some((index, depth)) = next.pop() {
            let Node { name, totals, children } = &self.nodes[index];
            if index != 0 {
                let (name, below) = (self.names[*name].clone(), self.sum(children));
                calls.push(Call {
                    depth: depth - 1,
                    name,
                    totals: *totals,
                    own: [0, 1].map(|side| totals[side] - below[side]),
                });
            }
            let mut children = children.clone();
            children.sort_by_key(|&child| self.nodes[child].totals.iter().sum::<u64>());
            next.extend(children.into_iter().map(|child| (child, depth + 1)));
        }
        calls
    }

    /// The names in use, and a list for each depth. A node is, for each table, its gap from the
    /// node before, its total and its own weight; and then the index of its name.
    pub fn levels(&self) -> (Vec<String>, Vec<Vec<u64>>) {
        let (mut names, mut levels, mut level) =
            (IndexSet::<_, Hasher>::default(), Vec::new(), vec![(0, [0, 0])]);
        while !level.is_empty() {
            let (mut numbers, mut ends, mut next) = (Vec::new(), [0; 2], Vec::new());
            for (node, mut starts) in level {
                let Node { name, totals, children } = &self.nodes[node];
                let below = self.sum(children);
                for side in 0..self.sides {
                    numbers.extend([
                        starts[side] - ends[side],
                        totals[side],
                        totals[side] - below[side],
                    ]);
                    ends[side] = starts[side] + totals[side];
                    starts[side] = ends[side] - below[side];
                }
                numbers.push(names.insert_full(*name).0 as u64);
                for &child in children {
                    next.push((child, starts));
                    starts = [0, 1].map(|side| starts[side] + self.nodes[child].totals[side]);
                }
            }
            levels.push(numbers);
            level = next;
        }
        (names.into_iter().map(|name| printable(&self.names[name]).into_owned()).collect(), levels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Counts, Row};

    fn tree(stacks: &[(&str, u64)]) -> CallTree {
        let row = |&(stack, samples): &(&str, u64)| Row {
            cells: stack.split(';').map(Value::from).collect(),
            own: Counts { samples, values: Vec::new() },
            total: None,
        };
        CallTree::of(&[(
            &Table { rows: stacks.iter().map(row).collect(), ..Table::default() },
            None,
        )])
    }

    #[test]
    fn children_start_after_their_parents_own_width_and_pruning_keeps_totals() {
        let stacks = [("main", 2), ("main;b", 3), ("main;a", 5)];
        let expected = vec![vec![0, 10, 0, 0], vec![0, 10, 2, 1], vec![2, 5, 5, 2, 0, 3, 3, 3]];
        let names = |last| ["total", "main", "a", last].map(String::from).to_vec();
        assert_eq!(tree(&stacks).pruned(9, "other").levels(), (names("b"), expected.clone()));
        assert_eq!(tree(&stacks).pruned(3, "other").levels(), (names("other"), expected));
    }
}

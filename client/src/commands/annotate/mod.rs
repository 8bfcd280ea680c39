//! One function's source lines and instructions, with what was sampled at each.

mod branches;
mod disassembly;
mod source;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cgperf_profile::{Counts, Dso, Frame, FrameKind, Key, Row, Table, Value};
use cgperf_proto as api;
use tonic::Code;

use crate::arguments::{Annotate, AnnotateOptions, column_named};
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render::{self, rows};
use branches::{Branches, ends_of};
use disassembly::{Instruction, disassemble};

const MAX_SUGGESTIONS: usize = 5;
/// Where a function was inlined, so many of the other's instructions are shown around its own.
const CONTEXT: usize = 3;

pub struct Annotation {
    function: String,
    file: Dso,
    weight: Option<usize>,
    /// Of all of the subject's samples.
    share: f64,
    lines: Table,
    /// Its keys are `offset`, `address`, `instruction` and `line`. Its sum is the function's.
    instructions: Table,
    branches: Branches,
    session: api::Session,
}

/// The samples of one instruction.
struct Place<'a> {
    /// Innermost first.
    frames: &'a [Arc<Frame>],
    /// The function's own, among those.
    frame: &'a Frame,
    row: &'a Row,
}

fn frames_of(row: &Row) -> &[Arc<Frame>] {
    if let Some(Value::Stack(stack)) = row.cells.first() { stack.frames() } else { &[] }
}

/// The frame of that name in the busiest file, and in any letter case if there is no other.
fn choose<'a>(
    typed: &str,
    options: &AnnotateOptions,
    tables: [&'a Table; 2],
) -> Result<&'a Frame, Failure> {
    let is_in_file = |frame: &&Frame| {
        options
            .dso
            .as_deref()
            .map(str::trim)
            .is_none_or(|it| [&*frame.dso.path, frame.dso.file_name()].contains(&it))
    };
    let rows = || tables.into_iter().flat_map(|table| &table.rows);
    let frames = || rows().flat_map(frames_of).map(|frame| &**frame).filter(is_in_file);
    let exact = frames().find(|frame| *frame.name == *typed);
    exact.or_else(|| frames().find(|frame| frame.name.eq_ignore_ascii_case(typed))).ok_or_else(
        || {
            let (mut seen, lower) = (BTreeSet::new(), typed.to_lowercase());
            let names = frames()
                .map(|frame| &*frame.name)
                .filter(|name| name.to_lowercase().contains(&lower));
            let near: Vec<_> =
                names.filter(|name| seen.insert(*name)).take(MAX_SUGGESTIONS).collect();
            let remedy = match near.is_empty() {
                true => {
                    "`perfctl report` lists those that have some, and its --callees what one calls"
                        .into()
                }
                false => format!("these have some: {}", near.join(", ")),
            };
            Failure::new(Code::NotFound, format!("`{typed}` has no samples of its own; {remedy}"))
        },
    )
}

fn is_same_file(a: &Dso, b: &Dso) -> bool {
    a.build_id == b.build_id && (a.build_id.is_some() || a.path == b.path)
}

async fn read_instructions(
    fleet: &Fleet,
    request: api::ReadCodeRequest,
) -> Result<Vec<Instruction>, Failure> {
    let code = fleet.single("a disassembly")?.rpc().read_code(request).await?.into_inner();
    let mut all: Vec<_> =
        code.functions.iter().flat_map(|it| disassemble(it, &code.architecture)).collect();
    all.sort_by_key(|instruction| instruction.offset);
    Ok(all)
}

/// Offsets that are at no known instruction have rows too, so that nothing is missing.
fn instruction_table(heading: &Table, places: &[Place<'_>], code: &[Instruction]) -> Table {
    let mut sums = BTreeMap::<u64, (Counts, Value)>::new();
    for Place { frames, row, .. } in places {
        let line =
            frames[0].source.as_ref().map_or(Value::Absent, |_| frames[0].line().as_str().into());
        sums.entry(frames[0].offset)
            .or_insert((heading.sum(), line))
            .0
            .add(row.own.samples, &row.own.values);
    }
    let is_inlined = places.iter().all(|place| place.frame.inlined) && !places.is_empty();
    let is_near = |index: usize| {
        code.iter()
            .skip(index.saturating_sub(CONTEXT))
            .take(2 * CONTEXT + 1)
            .any(|it| sums.contains_key(&it.offset))
    };
    let shown: BTreeMap<_, _> = (0..code.len())
        .filter(|&index| !is_inlined || is_near(index))
        .map(|index| (code[index].offset, &code[index]))
        .collect();
    let offsets: BTreeSet<_> = shown.keys().chain(sums.keys()).copied().collect();
    let row = |offset: u64| {
        let (own, line) = sums.remove(&offset).unwrap_or((heading.sum(), Value::Absent));
        let instruction = shown.get(&offset);
        let cells = vec![
            if offset == 0 { Value::Absent } else { Value::Address(offset) },
            instruction.map_or(Value::Absent, |it| Value::Address(it.address)),
            instruction.map_or(Value::Absent, |it| it.text.as_str().into()),
            line,
        ];
        Row { cells, own, total: None }
    };
    let keys = ["offset", "address", "instruction", "line"].map(Key::fixed).into();
    Table { keys, rows: offsets.into_iter().map(row).collect(), ..heading.clone() }
}

impl Annotation {
    pub async fn of(
        fleet: &Fleet,
        subject: &api::QueryRequest,
        typed: &str,
        options: &AnnotateOptions,
    ) -> Result<Self, Failure> {
        let by = [Key::LEAF, Key::CGROUP].map(|key| key.to_string());
        let (mut leaves, mut session) = fleet.query(subject, &by, false).await?;
        let weight =
            column_named(options.weight_by.as_deref(), &leaves, rows::default_weight(&leaves))?;
        leaves.sort(weight);
        let by_own_key = async |key: Key| match session.keys.contains(&key.to_string()) {
            true => fleet.query(subject, &[key.to_string()], false).await.map(|(table, _)| table),
            false => Ok(Table::default()),
        };
        let (taken, blocks) = (by_own_key(Key::BRANCH).await?, by_own_key(Key::BLOCK).await?);

        let chosen = choose(typed, options, [&leaves, &taken])?;
        let is_chosen =
            |frame: &Frame| frame.name == chosen.name && is_same_file(&frame.dso, &chosen.dso);
        let mut places = Vec::new();
        for row in &leaves.rows {
            let frames = frames_of(row);
            places.extend(frames.iter().find(|it| is_chosen(it)).map(|frame| Place {
                frames,
                frame,
                row,
            }));
        }
        let namesakes = leaves
            .rows
            .iter()
            .flat_map(frames_of)
            .filter(|it| it.name == chosen.name && !is_chosen(it));
        let others: BTreeSet<_> = namesakes.map(|frame| &*frame.dso.path).collect();
        session.notes.extend(others.into_iter().map(|path| format!("Another build or file has a function of that name too: {path}. Choose with --dso, or by --since.")));

        let branches = Branches::new(&taken, &blocks, is_chosen);
        let mut code = Vec::new();
        if chosen.kind == FrameKind::Native {
            let sampled =
                places.iter().map(|place| place.frame.offset).filter(|&offset| offset != 0);
            let targets =
                taken.rows.iter().filter_map(ends_of).map(|[_, to]| to).filter(|it| is_chosen(it));
            let mut seen = BTreeSet::new();
            let offsets = sampled.chain(branches.offsets()).chain(targets.map(|it| it.offset));
            let request = api::ReadCodeRequest {
                name: session.name.clone(),
                cgroup: places
                    .first()
                    .map(|place| place.row.cells[1].to_string())
                    .unwrap_or_default(),
                path: chosen.dso.path.to_string(),
                build_id: chosen.dso.build_id.as_deref().unwrap_or_default().into(),
                offsets: offsets.filter(|&offset| seen.insert(offset)).collect(),
            };
            match read_instructions(fleet, request).await {
                Ok(instructions) => code = instructions,
                Err(Failure::Failed { message, .. } | Failure::Usage(message)) => {
                    session.notes.push(format!("There is no disassembly: {message}."));
                }
                Err(failure) => return Err(failure),
            }
        } else if !chosen.kind.is_application() {
            session.notes.push("The kernel's code and JIT code are not disassembled.".into());
        }

        let heading = Table {
            events: leaves.events.clone(),
            ratios: leaves.ratios.clone(),
            ..Table::default()
        };
        let sources = places.iter().map(|place| (place.frame.source.as_ref(), &place.row.own));
        let lines = source::table(&heading, sources, &options.source_path, &mut session.notes);
        session.notes.extend(lines.too_few_samples(weight).filter(|_| !leaves.remarks.is_exact));
        let with_offsets = if chosen.kind.is_application() { &[] } else { &places[..] };
        Ok(Self {
            function: chosen.name.to_string(),
            file: chosen.dso.clone(),
            weight,
            share: lines.sum().weight(weight) as f64 / leaves.sum().weight(weight).max(1) as f64,
            instructions: instruction_table(&heading, with_offsets, &code),
            lines,
            branches,
            session,
        })
    }
}

pub async fn annotate(
    fleet: &Fleet,
    subject: &api::QueryRequest,
    asked: &Annotate,
    json: bool,
) -> Result<(), Failure> {
    let annotation = Annotation::of(fleet, subject, asked.function(), &asked.options).await?;
    Ok(if json {
        render::print_json(&annotation.to_json())
    } else {
        render::print(annotation.to_lines().join("\n"))
    }?)
}

//! A session's sums, in the format asked for.

use std::io::Write;
use std::time::{Duration, SystemTime};

use cgperf_profile::export::{self, FlameOptions, PprofOptions};
use cgperf_profile::{Key, Table, Value};
use cgperf_proto as api;

use super::optimizer;
use super::output::Output;
use crate::arguments::{Format, ReportOptions};
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::render::session::{accounting, footnotes};
use crate::render::{self, rows, tell};

const TERMINAL_ROWS: usize = 40;
/// More than an SVG has room for.
pub const DRAWN_FRAMES: u32 = 1 << 15;

pub struct Report<'a> {
    pub format: Format,
    options: &'a ReportOptions,
    output: Output,
    json: bool,
}

impl<'a> Report<'a> {
    pub fn prepare(options: &'a ReportOptions, json: bool) -> Result<Self, Failure> {
        let format = options.format();
        let (grouping, is_for_optimizer) =
            (&options.grouping, matches!(format, Format::Autofdo | Format::Bolt));
        let is_grouped = !grouping.keys().is_empty()
            || grouping.weight_by.is_some()
            || grouping.stacks().is_some();
        let mistakes = [
            (
                options.is_misnamed(),
                "that ending implies no format; end the name in .svg, .html, .json, .folded or .pb.gz, \
                 or give --format or --json",
            ),
            (
                !is_for_optimizer && (options.dso.is_some() || options.build_id.is_some()),
                "--dso and --build-id choose the file for --format autofdo or bolt; to see each \
                 file's share, use --by dso",
            ),
            (
                is_grouped && (is_for_optimizer || format == Format::PerfData),
                "that format has no rows to group or weight; leave out --by, --weight-by and questions about stacks",
            ),
            (
                grouping.limit.is_some() && !matches!(format, Format::Table | Format::Tree),
                "--limit shortens only a table or a tree; leave it out",
            ),
            (
                json && format != Format::Table && options.output.is_none(),
                "--json and that format cannot both go to standard output; give -o FILE",
            ),
        ];
        if let Some((_, message)) = mistakes.into_iter().find(|(made, _)| *made) {
            return Err(Failure::usage(message));
        }
        let output = Output::open(options.output.as_deref())?;
        if matches!(format, Format::Pprof | Format::PerfData) && output.is_terminal() {
            return Err(Failure::usage(
                "that format is binary and the output is a terminal; give -o FILE",
            ));
        }
        Ok(Self { format, options, output, json })
    }

    async fn query(
        &self,
        fleet: &Fleet,
        subject: &api::QueryRequest,
    ) -> Result<(Table, api::Session), Failure> {
        let ReportOptions { grouping, children, no_children, .. } = self.options;
        let mut by = grouping.keys();
        if matches!(self.format, Format::Folded | Format::Svg | Format::Html | Format::Pprof) {
            by.extend(by.is_empty().then(|| Key::COMM.to_string()));
        }
        by.extend((self.format != Format::Table).then(|| Key::STACK.to_string()));
        let is_text = self.is_text();
        let subject = api::QueryRequest {
            lines: subject.lines || matches!(self.format, Format::Pprof | Format::Html),
            with_files: is_text,
            drawn_frames: matches!(self.format, Format::Svg | Format::Tree).then_some(DRAWN_FRAMES),
            ..grouping.refine(subject)
        };
        let is_plain = is_text && !no_children && grouping.about_relatives().is_none();
        let has_totals = is_plain || *children || grouping.ranks_by_total();
        fleet.query(&subject, &by, self.format == Format::Table && has_totals).await
    }

    fn is_text(&self) -> bool {
        self.format == Format::Table && !self.json
    }

    pub async fn check(&self, fleet: &Fleet, subject: &api::QueryRequest) -> Result<(), Failure> {
        self.options.grouping.weight(&self.query(fleet, subject).await?.0, None).map(drop)
    }

    pub async fn write(
        mut self,
        fleet: &Fleet,
        subject: &api::QueryRequest,
    ) -> Result<api::Session, Failure> {
        let session = match self.format {
            Format::PerfData => self.write_recording(fleet, subject).await?,
            Format::Autofdo | Format::Bolt => {
                optimizer::export(fleet, subject, self.options, &mut self.output).await?
            }
            _ => {
                let (table, mut session) = self.query(fleet, subject).await?;
                // The default for SPE reads better as two histograms than as their product.
                let mut tables = vec![table];
                if self.is_text()
                    && self.options.grouping.keys().is_empty()
                    && tables[0].keys.contains(&Key::SPE_EVENT)
                {
                    for key in tables.remove(0).keys {
                        let subject = self.options.grouping.refine(subject);
                        tables.push(fleet.query(&subject, &[key.to_string()], false).await?.0);
                    }
                }
                self.write_tables(tables, &mut session, fleet.shortfall()).map(|()| session)?
            }
        };
        match (&self.output.path, self.json) {
            (Some(path), true) => render::print_json(
                &serde_json::json!({"output": path.to_string_lossy(), "accounting": session.accounting, "notes": session.notes}),
            )?,
            (None, _) if matches!(self.format, Format::Table | Format::Tree) => {}
            (path, _) => {
                path.iter().for_each(|path| tell(format_args!("Wrote {}", path.display())));
                tell(footnotes(&session).join("\n"));
            }
        }
        Ok(session)
    }

    fn write_tables(
        &mut self,
        mut tables: Vec<Table>,
        session: &mut api::Session,
        shortfall: Option<String>,
    ) -> Result<(), Failure> {
        let (grouping, is_terminal) = (&self.options.grouping, self.output.is_terminal());
        let weight = grouping.weight(&tables[0], rows::default_weight(&tables[0]))?;
        session.notes.extend(tables[0].too_few_samples(weight));
        session.notes.extend(render::topdown::verdict(&tables[0]));
        let session = &*session;
        if self.is_text() && grouping.keys().is_empty() {
            tables.iter_mut().for_each(rows::mark_frames);
        }
        tables.iter_mut().for_each(|table| grouping.sort(table, weight));
        if self.format == Format::Table && tables[0].keys.first() == Some(&Key::TIME) {
            tables[0].rows.sort_by_key(|row| {
                if let Some(Value::Number(time)) = row.cells.first() { *time } else { 0 }
            });
        }
        let (table, mut out) = (&tables[0], self.output.writer()?);
        let title =
            format!(
                "{}: {}",
                render::session::task_of(session).as_ref().unwrap_or(
                    if session.cgroup.is_empty() { &session.name } else { &session.cgroup }
                ),
                session.events.join(", ")
            );
        match self.format {
            Format::Folded => export::folded(table, weight, &mut out)?,
            Format::Svg => export::flame_graph(
                table,
                &FlameOptions {
                    weight,
                    title: &title,
                    subtitle: &format!(
                        "{}. {}",
                        accounting(session),
                        shortfall
                            .into_iter()
                            .chain(table.too_few_samples(weight))
                            .collect::<Vec<_>>()
                            .join(" ")
                    ),
                    before: None,
                },
                &mut out,
            )?,
            Format::Html => {
                let mut view = export::saved_view(table, weight);
                let mut notes = footnotes(session);
                (view["title"], view["summary"]) = (title.into(), notes.remove(0).into());
                view["notes"] = notes.into();
                out.write_all(export::page(&view).as_bytes())?;
            }
            Format::Tree => {
                let lines = render::tree::draw(&[table], weight, grouping).lines;
                lines
                    .into_iter()
                    .chain([String::new()])
                    .chain(footnotes(session))
                    .try_for_each(|line| writeln!(out, "{line}"))?;
            }
            Format::Pprof => {
                let (start, duration) = (
                    SystemTime::UNIX_EPOCH + Duration::from_nanos(session.start_unix_ns),
                    Duration::from_nanos(session.elapsed_ns),
                );
                export::pprof(
                    table,
                    &PprofOptions { weight, start, duration, comments: &footnotes(session) },
                    &mut out,
                )?;
            }
            _ if self.json => writeln!(
                out,
                "{}",
                rows::limited(rows::report_json(table, session), grouping.limit)
            )?,
            _ => {
                let limit =
                    grouping.limit.unwrap_or(if is_terminal { TERMINAL_ROWS } else { usize::MAX });
                let lines = tables.iter().flat_map(|table| {
                    rows::grid(table, weight, limit)
                        .lines(is_terminal && render::stdout_takes_colour())
                        .into_iter()
                        .chain([String::new()])
                });
                let basis = weight
                    .filter(|&event| {
                        event > 0
                            || table.events.iter().filter(|event| !event.is_secondary).count() > 1
                    })
                    .map(|event| {
                        format!(
                            "Shares are of {}.",
                            cgperf_profile::printable(&table.events[event].name)
                        )
                    });
                lines
                    .chain(basis)
                    .chain(
                        grouping
                            .about_relatives()
                            .map(|it| cgperf_profile::printable(&it).into_owned()),
                    )
                    .chain(footnotes(session))
                    .try_for_each(|line| writeln!(out, "{line}"))?;
            }
        }
        Ok(out.flush()?)
    }

    async fn write_recording(
        &mut self,
        fleet: &Fleet,
        subject: &api::QueryRequest,
    ) -> Result<api::Session, Failure> {
        if *subject != super::whole(&subject.name) {
            return Err(Failure::usage("a recording is of a whole session; give just its name"));
        }
        let (daemon, name) = (fleet.single("a recording")?, &subject.name);
        let mut parts = daemon
            .rpc()
            .export_recording(api::ExportRecordingRequest { name: name.into() })
            .await?
            .into_inner();
        let (session, mut out) = (daemon.get(name).await?, self.output.writer()?);
        while let Some(part) = parts.message().await? {
            out.write_all(&part.data)?;
        }
        Ok(out.flush().map(|()| session)?)
    }
}

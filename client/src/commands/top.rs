//! The heaviest rows of the last few intervals, redrawn in place or printed one after another.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};

use cgperf_profile::{Table, printable};
use cgperf_proto as api;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::{cursor, execute, queue, terminal};
use tokio::sync::mpsc;

use super::owned::{self, Interrupts};
use crate::arguments::{Target, Top};
use crate::failure::Failure;
use crate::fleet::{Fleet, Interval, Intervals};
use crate::render::session::footnotes;
use crate::render::{self, rows, seconds};

/// At 99 Hz, one interval alone has too few samples to hold still.
const INTERVALS_ON_SCREEN: usize = 5;
const PIPED_ROWS: usize = 20;

/// The terminal, until this is dropped.
struct Screen {
    /// True asks to leave, and false to redraw.
    keys: mpsc::Receiver<bool>,
}

impl Screen {
    fn take() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let (pressed, keys) = mpsc::channel(8);
        let screen = Self { keys };
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        let leaves = |event| matches!(event, Event::Key(key) if matches!((key.code, key.modifiers), (KeyCode::Char('q' | 'Q') | KeyCode::Esc, _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)));
        std::thread::spawn(move || {
            std::iter::from_fn(|| event::read().ok())
                .try_for_each(|event| pressed.blocking_send(leaves(event)))
        });
        Ok(screen)
    }

    fn draw(lines: &[String]) -> io::Result<()> {
        let mut frame = Vec::new();
        for (row, line) in (0..terminal::size()?.1.max(1)).zip(lines) {
            queue!(
                frame,
                cursor::MoveTo(0, row),
                terminal::Clear(terminal::ClearType::UntilNewLine),
                crossterm::style::Print(line)
            )?;
        }
        queue!(frame, terminal::Clear(terminal::ClearType::FromCursorDown))?;
        io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}

struct View {
    recent: VecDeque<Interval>,
    /// For the title.
    session: api::Session,
}

/// The quota to show is the latest that held it back.
fn add_starvation(
    earlier: Option<api::Starvation>,
    later: Option<api::Starvation>,
) -> Option<api::Starvation> {
    let (Some(a), Some(b)) = (&earlier, &later) else { return later.or(earlier) };
    let sum = |of: fn(&api::Starvation) -> Option<u64>| {
        of(a).into_iter().chain(of(b)).reduce(u64::saturating_add)
    };
    let shown = if b.throttled_ns() == 0 && a.throttled_ns() > 0 { a } else { b };
    Some(api::Starvation {
        throttled_ns: sum(|it| it.throttled_ns),
        throttled_periods: sum(|it| it.throttled_periods),
        pressure_some_ns: sum(|it| it.pressure_some_ns),
        pressure_full_ns: sum(|it| it.pressure_full_ns),
        ..shown.clone()
    })
}

impl View {
    fn lines(&self, options: &Top, height: Option<usize>) -> Result<Vec<String>, Failure> {
        let mut table = Table::default();
        let (mut accounting, mut notes, mut cpu) = (api::Accounting::default(), Vec::new(), None);
        for interval in &self.recent {
            table.merge(interval.table.clone());
            interval.session.accounting.iter().for_each(|more| accounting.add(more));
            let new: Vec<_> = interval
                .session
                .notes
                .iter()
                .filter(|note| !notes.contains(*note))
                .cloned()
                .collect();
            notes.extend(new);
            cpu = add_starvation(cpu, interval.session.cpu.clone());
        }
        let weight = if self.recent.is_empty() {
            None
        } else {
            options.grouping.weight(&table, rows::default_weight(&table))?
        };
        notes.extend(table.too_few_samples(weight));
        notes.extend(crate::render::topdown::verdict(&table));
        let span = self.recent.iter().map(|interval| interval.session.elapsed_ns).sum();
        let gaps = self.recent.iter().flat_map(|interval| interval.session.gaps.clone()).collect();
        let session = &api::Session {
            accounting: Some(accounting),
            elapsed_ns: span,
            notes,
            cpu,
            gaps,
            ..self.session.clone()
        };
        let title = format!(
            "{} {} {}, the last {}{}",
            session.name,
            session.cgroup,
            session.events.join(","),
            seconds(span),
            height.map_or("", |_| "; q leaves")
        );
        let mut lines =
            [vec![printable(&title).into_owned()], footnotes(session), vec![String::new()]]
                .concat();
        if !self.recent.is_empty() {
            table.sort(weight);
            let room = height.map(|height| height.saturating_sub(lines.len() + 2));
            let limit = options.grouping.limit.or(room).unwrap_or(PIPED_ROWS);
            lines.extend(rows::grid(&table, weight, limit).lines(render::stdout_takes_colour()));
        }
        Ok(lines)
    }
}

async fn watch(
    mut intervals: Intervals,
    session: api::Session,
    options: &Top,
    mut interrupts: Interrupts,
    json: bool,
) -> Result<(), Failure> {
    let is_live = !json && io::stdout().is_terminal() && session.state() == api::State::Running;
    let (mut screen, mut view) =
        (is_live.then(Screen::take).transpose()?, View { recent: VecDeque::new(), session });
    let mut left = options.iterations.unwrap_or(u64::MAX);
    while left > 0 {
        if screen.is_some() {
            Screen::draw(&view.lines(options, Some(terminal::size()?.1.into()))?)?;
        }
        let interval = tokio::select! {
            interval = intervals.next() => match interval? { Some(interval) => interval, None => break },
            Some(leaves) = async { screen.as_mut()?.keys.recv().await } => if leaves { return Ok(()) } else { continue },
            _ = interrupts.next() => return Ok(()),
        };
        left -= 1;
        if json {
            render::print_json(&rows::report_json(&interval.table, &interval.session))?;
            continue;
        }
        // The first interval goes back to the session's start, which may be long ago.
        view.recent.retain(|earlier| {
            screen.is_some()
                && u128::from(earlier.session.elapsed_ns) < 2 * options.interval.as_nanos()
        });
        let session = interval.session.clone();
        view.recent.push_back(interval);
        view.recent.drain(..view.recent.len().saturating_sub(INTERVALS_ON_SCREEN));
        let target = options.subject.request().target;
        view.session = api::Session {
            cgroup: if target.is_empty() { session.cgroup.clone() } else { target },
            ..session
        };
        if screen.is_none() {
            render::print(view.lines(options, None)?.join("\n") + "\n")?;
        }
    }
    if screen.take().is_some() {
        render::print(view.lines(options, None)?.join("\n"))?;
    }
    Ok(())
}

pub async fn top(fleet: &Fleet, options: &Top, json: bool) -> Result<(), Failure> {
    let (interrupts, api::QueryRequest { name, target, pid, process, thread, .. }) =
        (Interrupts::catch()?, options.subject.request());
    let (by, interval_ns) = (options.grouping.by.clone(), options.interval.as_nanos() as u64);
    let request = api::StreamAggregatesRequest {
        name: name.clone(),
        by,
        interval_ns,
        callers: !json,
        target: target.clone(),
        pid,
        process,
        thread,
        symbols_only: false,
        idle: options.grouping.idle,
    };
    match fleet.intervals(request.clone()).await {
        // Without an always-on session, it has one of its own.
        Err(failure) if name.is_empty() && failure.has_code(tonic::Code::FailedPrecondition) => {}
        intervals => {
            let running = api::Session {
                name: name.clone(),
                cgroup: target.clone(),
                state: api::State::Running.into(),
                ..api::Session::default()
            };
            let (intervals, session) = (
                intervals?,
                if name.is_empty() { running } else { fleet.get(&name).await.unwrap_or(running) },
            );
            return watch(intervals, session, options, interrupts, json).await;
        }
    }
    let session = owned::start(
        fleet,
        "",
        Target { cgroup: Some(target), pid: process, tid: thread, cgroup_of: pid }.spec(),
    )
    .await?;
    let name = session.name.clone();
    let request = api::StreamAggregatesRequest {
        name: name.clone(),
        target: String::new(),
        pid: None,
        process: None,
        thread: None,
        ..request
    };
    let watched =
        async { watch(fleet.intervals(request).await?, session, options, interrupts, json).await };
    owned::remove_after(fleet, &name, watched.await).await
}

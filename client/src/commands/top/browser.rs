//! `top` on a terminal: views that open one from another, and the keys that move among them.

use std::time::{Duration, SystemTime};

use cgperf_profile::{Key, printable};
use cgperf_proto::{QueryRequest, StreamAggregatesRequest};
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::recent::Recent;
use super::screen::Screen;
use super::view::{Item, Line, View, request_for_relatives};
use crate::arguments::{AnnotateOptions, Top};
use crate::commands::annotate::Annotation;
use crate::commands::owned::Interrupts;
use crate::failure::Failure;
use crate::fleet::{Fleet, Intervals};

const HELP: &str = "\
Up, Down, k, j      choose a row; PageUp, PageDown, Home and End go further
Enter, Right        a service's functions, or a function's callers and callees
a                   annotate the function with its lines and instructions
/                   search; Enter keeps the search, and Esc clears it
Esc, Left           go back
?                   this help
q, Ctrl-C           leave";
const HINT: &str = "Enter opens, a annotates, / searches, Esc goes back, ? helps, q leaves";
/// What is annotated of a session that has only its history.
const RECENT_PAST: Duration = Duration::from_mins(5);
/// More footnotes would leave no room for rows.
const MAX_HEADING: usize = 5;

/// One view, and where the user is in it.
struct Page {
    view: View,
    /// For its rows, or for those that it was opened from.
    request: StreamAggregatesRequest,
    recent: Recent,
    search: String,
    /// The chosen line's number, and its item, which it follows as the rows change places.
    chosen: (usize, Option<Item>),
    /// The first line on the screen.
    top: usize,
}

impl Page {
    fn new(view: View, request: StreamAggregatesRequest) -> Self {
        let (recent, search, chosen, top) = Default::default();
        Self { view, request, recent, search, chosen, top }
    }

    /// Takes the nearest line that can be chosen, from `wanted` on in that direction.
    fn choose(&mut self, lines: &[Line], wanted: usize, is_downward: bool) {
        let can_be_chosen =
            |index: &usize| matches!(self.view, View::Text(_)) || lines[*index].item.is_some();
        let wanted = wanted.min(lines.len().saturating_sub(1));
        let (below, above) = (
            (wanted..lines.len()).find(can_be_chosen),
            (0..lines.len().min(wanted + 1)).rfind(can_be_chosen),
        );
        let index = if is_downward { below.or(above) } else { above.or(below) }.unwrap_or(wanted);
        self.chosen = (index, lines.get(index).and_then(|line| line.item.clone()));
    }

    /// A choice stays with its item, unless it is the first, which stays on top.
    fn follow_choice(&mut self, lines: &[Line]) {
        let (index, item) = &self.chosen;
        let is_first = lines.iter().take(*index).all(|line| line.item.is_none());
        let places = (0..lines.len())
            .filter(|&place| item.is_some() && !is_first && lines[place].item == *item);
        self.choose(
            lines,
            places.min_by_key(|place| place.abs_diff(*index)).unwrap_or(*index),
            true,
        );
    }
}

enum Next {
    Stay,
    Open(Box<Page>),
    Back,
    Leave,
}

struct Browser<'a> {
    fleet: &'a Fleet,
    options: &'a Top,
    page: Page,
    earlier: Vec<Page>,
    /// For the present page, unless its session has ended.
    intervals: Option<Intervals>,
    is_typing: bool,
    /// It takes the place of the hint until the next key.
    message: Option<String>,
    lines: Vec<Line>,
}

impl Browser<'_> {
    fn heading_and_lines(&self) -> Result<(Vec<String>, Vec<Line>), Failure> {
        let Page { view, request, recent, search, .. } = &self.page;
        let summary = recent.summary(&request.target, &self.options.grouping)?;
        let heading = summary.iter().flat_map(|it| &it.heading).take(MAX_HEADING).cloned();
        let heading = heading.chain(summary.as_ref().map(|_| String::new())).collect();
        Ok((heading, view.lines(summary, &self.options.grouping, search)))
    }

    fn draw(&mut self) -> Result<(), Failure> {
        let (mut shown, lines) = self.heading_and_lines()?;
        let (page, height) = (&mut self.page, Screen::height());
        page.follow_choice(&lines);
        // The names of a table's columns stay in sight.
        let fixed = usize::from(matches!(page.view, View::Rows | View::Tree));
        shown.extend(lines.iter().take(fixed).map(|line| line.text.clone()));
        let (first, room, chosen) =
            (shown.len(), height.saturating_sub(shown.len() + 1).max(1), page.chosen.0);
        page.top = page
            .top
            .min(chosen.saturating_sub(2))
            .max((chosen + 1).saturating_sub(room))
            .max(fixed);
        shown.extend(lines.iter().skip(page.top).take(room).map(|line| line.text.clone()));
        shown.resize(height - 1, String::new());
        shown.push(match (&self.message, self.is_typing || !page.search.is_empty()) {
            (Some(message), _) => printable(message).into_owned(),
            (None, true) => format!("/{}", printable(&page.search)),
            (None, false) => HINT.into(),
        });
        self.lines = lines;
        Ok(Screen::draw(&shown, chosen.checked_sub(page.top).map(|inside| first + inside))?)
    }

    fn open(&self, item: Item) -> Page {
        let request = self.page.request.clone();
        match item {
            Item::Function(name) => Page::new(View::Relatives(name), request),
            Item::Service(name) => {
                let target = format!("{{{}={}}}", Key::SERVICE, serde_json::Value::from(name));
                Page::new(View::Rows, StreamAggregatesRequest { target, by: Vec::new(), ..request })
            }
        }
    }

    async fn annotate(&self, function: &str) -> Result<Page, Failure> {
        let request = self.page.request.clone();
        let StreamAggregatesRequest { name, target, pid, process, thread, .. } = request.clone();
        let since =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(RECENT_PAST);
        let since_unix_ns = name.is_empty().then_some(since.as_nanos() as u64);
        let subject = QueryRequest {
            name,
            target,
            pid,
            process,
            thread,
            since_unix_ns,
            ..QueryRequest::default()
        };
        let options = AnnotateOptions {
            weight_by: self.options.grouping.weight_by.clone(),
            ..AnnotateOptions::default()
        };
        let annotation = Annotation::of(self.fleet, &subject, function, &options).await?;
        Ok(Page::new(View::Text(annotation.to_lines()), request))
    }

    fn type_search(&mut self, code: KeyCode) {
        let search = &mut self.page.search;
        match code {
            KeyCode::Char(letter) => search.push(letter),
            KeyCode::Backspace => _ = search.pop(),
            KeyCode::Esc => search.clear(),
            _ => {}
        }
        self.is_typing = matches!(code, KeyCode::Char(_) | KeyCode::Backspace);
        self.page.chosen = (0, None);
    }

    async fn press(&mut self, KeyEvent { code, modifiers, .. }: KeyEvent) -> Result<Next, Failure> {
        let ((index, item), page) = (self.page.chosen.clone(), Screen::height() / 2);
        match (code, item) {
            (KeyCode::Char('c'), _) if modifiers == KeyModifiers::CONTROL => {
                return Ok(Next::Leave);
            }
            _ if self.is_typing => self.type_search(code),
            (KeyCode::Char('q' | 'Q'), _) => return Ok(Next::Leave),
            (KeyCode::Char('/'), _) => self.is_typing = true,
            (KeyCode::Esc, _) if !self.page.search.is_empty() => self.page.search.clear(),
            (KeyCode::Esc, _) if self.earlier.is_empty() => return Ok(Next::Leave),
            (KeyCode::Esc | KeyCode::Left | KeyCode::Backspace, _) => return Ok(Next::Back),
            (KeyCode::Up | KeyCode::Char('k'), _) => {
                self.page.choose(&self.lines, index.saturating_sub(1), false)
            }
            (KeyCode::Down | KeyCode::Char('j'), _) => {
                self.page.choose(&self.lines, index + 1, true)
            }
            (KeyCode::PageUp, _) => {
                self.page.choose(&self.lines, index.saturating_sub(page), false)
            }
            (KeyCode::PageDown, _) => self.page.choose(&self.lines, index + page, true),
            (KeyCode::Home, _) => self.page.choose(&self.lines, 0, true),
            (KeyCode::End, _) => self.page.choose(&self.lines, usize::MAX, false),
            (KeyCode::Enter | KeyCode::Right, Some(item)) => {
                return Ok(Next::Open(self.open(item).into()));
            }
            (KeyCode::Char('a'), Some(Item::Function(name))) => {
                return Ok(Next::Open(self.annotate(&name).await?.into()));
            }
            (KeyCode::Char('?' | 'h'), _) => {
                let help = View::Text(HELP.lines().map(String::from).collect());
                return Ok(Next::Open(Page::new(help, self.page.request.clone()).into()));
            }
            _ => {}
        }
        Ok(Next::Stay)
    }

    async fn intervals_for(&self, page: &Page) -> Result<Option<Intervals>, Failure> {
        let request = match &page.view {
            View::Rows | View::Tree => page.request.clone(),
            View::Relatives(function) => request_for_relatives(function, &page.request),
            View::Text(_) => return Ok(None),
        };
        self.fleet.intervals(request).await.map(Some)
    }

    /// Returns whether to stay.
    async fn obey(&mut self, key: KeyEvent) -> Result<bool, Failure> {
        match self.press(key).await? {
            Next::Stay => {}
            Next::Leave => return Ok(false),
            Next::Open(page) => {
                self.intervals = self.intervals_for(&page).await?;
                self.earlier.push(std::mem::replace(&mut self.page, *page));
            }
            Next::Back => {
                let Some(page) = self.earlier.pop() else { return Ok(true) };
                self.page = Page { recent: Recent::default(), ..page };
                self.intervals = None;
                self.intervals = self.intervals_for(&self.page).await?;
            }
        }
        Ok(true)
    }
}

/// Returns the lines to leave on the terminal, if it is not the user who ends it.
pub async fn browse(
    fleet: &Fleet,
    request: StreamAggregatesRequest,
    intervals: Intervals,
    options: &Top,
    mut interrupts: Interrupts,
) -> Result<Vec<String>, Failure> {
    let (earlier, is_typing, message, lines) = Default::default();
    let view = if options.is_tree() { View::Tree } else { View::Rows };
    let (page, intervals) = (Page::new(view, request), Some(intervals));
    let mut browser =
        Browser { fleet, options, page, earlier, intervals, is_typing, message, lines };
    let (mut screen, mut left) = (Screen::take()?, options.iterations.unwrap_or(u64::MAX));
    while left > 0 {
        browser.draw()?;
        tokio::select! {
            Some(interval) = async { Some(browser.intervals.as_mut()?.next().await) } => match interval? {
                Some(interval) => {
                    browser.page.recent.add(interval, options.interval);
                    left -= 1;
                }
                None => break,
            },
            Some(key) = screen.keys.recv() => {
                let Some(key) = key else { continue };
                browser.message = None;
                match browser.obey(key).await {
                    Ok(true) => {}
                    Ok(false) => return Ok(Vec::new()),
                    Err(Failure::Failed { message, .. } | Failure::Usage(message)) => browser.message = Some(message),
                    Err(failure) => return Err(failure),
                }
            }
            _ = interrupts.next() => return Ok(Vec::new()),
        }
    }
    let (heading, lines) = browser.heading_and_lines()?;
    Ok(heading
        .into_iter()
        .chain(lines.into_iter().take(Screen::height() / 2).map(|line| line.text))
        .collect())
}

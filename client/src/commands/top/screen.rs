//! The terminal, for as long as `top` has it.

use std::io::{self, Write};

use crossterm::event::{self, Event, KeyEvent};
use crossterm::style::{Print, Stylize};
use crossterm::{cursor, execute, queue, terminal};
use tokio::sync::mpsc;

/// A terminal that nobody has sized has no rows.
const MIN_HEIGHT: usize = 8;

pub struct Screen {
    /// `None` stands for a change of its size.
    pub keys: mpsc::Receiver<Option<KeyEvent>>,
}

impl Screen {
    pub fn take() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let (pressed, keys) = mpsc::channel(8);
        let screen = Self { keys };
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        std::thread::spawn(move || {
            std::iter::from_fn(|| event::read().ok())
                .try_for_each(|it| pressed.blocking_send(Event::as_key_press_event(&it)))
        });
        Ok(screen)
    }

    pub fn height() -> usize {
        terminal::size().map_or(0, |(_, rows)| rows.into()).max(MIN_HEIGHT)
    }

    /// The `chosen` line stands out.
    pub fn draw(lines: &[String], chosen: Option<usize>) -> io::Result<()> {
        let mut frame = Vec::new();
        for (row, line) in lines.iter().enumerate() {
            let shown =
                if chosen == Some(row) { line.clone().reverse().to_string() } else { line.clone() };
            queue!(
                frame,
                cursor::MoveTo(0, row as u16),
                terminal::Clear(terminal::ClearType::UntilNewLine),
                Print(shown)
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

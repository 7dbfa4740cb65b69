//! Text for a terminal: 100 columns, colour only where a person is looking, and nothing from outside but text.

use std::io::{IsTerminal, Write};

use lifeline_proxy::input::plain;

pub(crate) const WIDTH: usize = 100;

#[derive(Clone, Copy)]
pub(crate) enum Colour {
    Red = 31,
    Green = 32,
    Yellow = 33,
}

pub(crate) struct Screen {
    text: String,
    coloured: bool,
}

impl Screen {
    pub(crate) fn new() -> Screen {
        let wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Screen { text: String::new(), coloured: wanted && std::io::stdout().is_terminal() }
    }

    /// `head`, then `body` wrapped beside it, or under it if the head is wide.
    pub(crate) fn row(&mut self, head: &str, body: &str) {
        let mut line = plain(head);
        let width = |text: &str| text.chars().count();
        let indent = if width(&line) > WIDTH - 25 { 4 } else { width(&line) };
        let mut first = true;
        for word in plain(body).split(' ').filter(|word| !word.is_empty()) {
            if width(&line) + width(word) + usize::from(!first) > WIDTH && width(&line) > indent {
                self.line(&std::mem::replace(&mut line, " ".repeat(indent)));
            } else if !first {
                line.push(' ');
            }
            line.push_str(word);
            first = false;
        }
        self.line(&line);
    }

    /// One line, cut short if need be.
    pub(crate) fn line(&mut self, text: &str) {
        let text = plain(text.trim_end());
        let cut = text.chars().count() > WIDTH;
        self.text.extend(text.chars().take(if cut { WIDTH - 3 } else { WIDTH }));
        self.text.push_str(if cut { "...\n" } else { "\n" });
    }

    /// Colours the first `word` in what `write` adds.
    pub(crate) fn highlight(&mut self, word: &str, colour: Colour, write: impl FnOnce(&mut Screen)) {
        let start = self.text.len();
        write(self);
        if let Some(at) = self.text[start..].find(word).filter(|_| self.coloured).map(|at| start + at) {
            self.text.replace_range(at..at + word.len(), &format!("\x1b[{}m{word}\x1b[0m", colour as u8));
        }
    }

    pub(crate) fn into_text(self) -> String {
        self.text
    }
}

/// False if no one is reading any more, as after `| head`.
pub(crate) fn print(text: &str) -> bool {
    let mut out = std::io::stdout();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_ok()
}

/// A span of time in its largest unit that still gives two digits of it.
pub(crate) fn brief(seconds: f64) -> String {
    match seconds.max(0.0) {
        it if it < 120.0 => format!("{it:.0}s"),
        it if it < 7200.0 => format!("{:.0}m", it / 60.0),
        it if it < 172_800.0 => format!("{:.0}h", it / 3600.0),
        it => format!("{:.0}d", it / 86_400.0),
    }
}

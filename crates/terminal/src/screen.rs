//! Text for a terminal: 100 columns, colour only where a person is looking, and nothing from
//! outside but text.

use std::io::{IsTerminal, Write};

use anstyle::AnsiColor;
use lifeline_problem::plain;
use textwrap::{Options, WordSplitter};

pub const WIDTH: usize = 100;
/// With less room than this beside its head, a row goes on under it.
const NARROWEST_BODY: usize = 25;

pub struct Screen {
    text: String,
    coloured: bool,
}

impl Default for Screen {
    fn default() -> Screen {
        let wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Screen {
            text: String::new(),
            coloured: wanted && std::io::stdout().is_terminal(),
        }
    }
}

impl Screen {
    /// `head`, then `body` wrapped beside it, or under it if the head is wide.
    pub fn row(&mut self, head: &str, body: &str) {
        let head = plain(head);
        let head_width = head.chars().count();
        let indent = if head_width > WIDTH - NARROWEST_BODY {
            4
        } else {
            head_width
        };
        let indent = " ".repeat(indent);
        let options = Options::new(WIDTH)
            .initial_indent(&head)
            .subsequent_indent(&indent)
            .word_splitter(WordSplitter::NoHyphenation);
        for line in textwrap::wrap(&plain(body), options) {
            self.line(&line);
        }
    }

    /// One line, cut short if need be.
    pub fn line(&mut self, text: &str) {
        let text = plain(text.trim_end());
        if text.chars().count() > WIDTH {
            self.text.extend(text.chars().take(WIDTH - 3));
            self.text.push_str("...");
        } else {
            self.text.push_str(&text);
        }
        self.text.push('\n');
    }

    /// One line, however wide.
    pub fn long_line(&mut self, text: &str) {
        self.text += &plain(text.trim_end());
        self.text.push('\n');
    }

    /// Colours the first `word` in what `write` adds.
    pub fn highlight(&mut self, word: &str, colour: AnsiColor, write: impl FnOnce(&mut Screen)) {
        let start = self.text.len();
        write(self);
        if self.coloured {
            let style = colour.on_default();
            let added = self.text.split_off(start);
            self.text += &added.replacen(word, &format!("{style}{word}{style:#}"), 1);
        }
    }

    pub fn into_text(self) -> String {
        self.text
    }
}

/// False if no one is reading any more, as after `| head`.
pub fn print(text: &str) -> bool {
    let mut out = std::io::stdout();
    out.write_all(text.as_bytes())
        .and_then(|()| out.flush())
        .is_ok()
}

/// A span of time in its largest unit that still gives two digits of it.
pub fn brief(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{:.0}s", seconds.max(0.0)),
        ..7200.0 => format!("{:.0}m", seconds / 60.0),
        ..172_800.0 => format!("{:.0}h", seconds / 3600.0),
        _ => format!("{:.0}d", seconds / 86_400.0),
    }
}

/// With a space between each two.
pub fn spaced(items: impl IntoIterator<Item = impl ToString>) -> String {
    let words: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    words.join(" ")
}

/// As in a sentence: "a, b and c".
pub fn listed(items: &[String]) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => items.concat(),
    }
}

/// The same, but past the sixth it only says how many more there are.
pub fn a_few_of(items: &[String]) -> String {
    match items.split_at_checked(6) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => listed(items),
    }
}

//! The lines of a command that waits. They suit a terminal and an Ansible log alike.

use std::time::Duration;

use lifeline_terminal::screen::{self, Screen};
use tokio::time::Instant;

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);

pub(crate) fn say(head: &str, text: &str) {
    let mut screen = Screen::default();
    screen.row(head, text);
    screen::print(&screen.into_text());
}

pub(crate) struct Ticker {
    began: Instant,
    last: Vec<String>,
}

impl Ticker {
    pub(crate) fn start() -> Ticker {
        Ticker {
            began: Instant::now(),
            last: Vec::new(),
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Unless it has just said the same.
    pub(crate) fn tell(&mut self, lines: Vec<String>) {
        if lines != self.last {
            let head = format!("{:>4}s  ", self.elapsed().as_secs());
            lines.iter().for_each(|line| say(&head, line));
            self.last = lines;
        }
    }
}

/// Each node that is asked costs an apiserver a TLS handshake, so a large fleet is asked less often.
pub(crate) fn pause_after_asking(nodes: usize) -> Duration {
    SHORTEST_PAUSE.max(Duration::from_millis(20 * nodes as u64))
}

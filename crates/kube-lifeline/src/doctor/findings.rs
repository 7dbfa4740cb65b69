//! What the checks have found, and how it is shown.

use anstyle::AnsiColor;
use lifeline_problem::Problem;
use lifeline_terminal::screen::Screen;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Line {
    check: &'static str,
    level: Level,
    message: String,
    remedy: Option<String>,
}

#[derive(Default, Serialize)]
pub(super) struct Findings(Vec<Line>);

impl Findings {
    pub(super) fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.0.push(Line {
            check,
            level: Level::Ok,
            message: message.into(),
            remedy: None,
        });
    }

    pub(super) fn warn(&mut self, check: &'static str, problem: Problem) {
        self.add(Level::Warn, check, problem);
    }

    pub(super) fn fail(&mut self, check: &'static str, problem: Problem) {
        self.add(Level::Fail, check, problem);
    }

    pub(super) fn add(&mut self, level: Level, check: &'static str, problem: Problem) {
        self.0.push(Line {
            check,
            level,
            message: problem.what().into(),
            remedy: Some(problem.help().into()),
        });
    }

    pub(super) fn append(&mut self, more: Findings) {
        self.0.extend(more.0);
    }

    pub(super) fn worst(&self) -> Level {
        self.0
            .iter()
            .map(|line| line.level)
            .max()
            .unwrap_or(Level::Ok)
    }

    pub(super) fn lay_out(&self) -> String {
        let mut screen = Screen::default();
        for line in &self.0 {
            let (word, colour) = match line.level {
                Level::Ok => ("ok", AnsiColor::Green),
                Level::Warn => ("warn", AnsiColor::Yellow),
                Level::Fail => ("FAIL", AnsiColor::Red),
            };
            let head = format!("{word:5} {:16} ", line.check);
            screen.highlight(word, colour, |screen| screen.row(&head, &line.message));
            if let Some(remedy) = &line.remedy {
                screen.row(&format!("{:23}help: ", ""), remedy);
            }
        }
        screen.into_text()
    }
}

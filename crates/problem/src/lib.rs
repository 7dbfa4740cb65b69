//! An error once it has been put into words for a person: what failed, and what to do.
//!
//! Code decides on the typed error that a `Problem` is made from, and never on the `Problem`.

mod text;

use std::fmt::{self, Display, Formatter};

use serde::{Deserialize, Serialize};

pub use self::text::plain;

/// Between the two parts, where both must go on one line.
const SEPARATOR: &str = "; ";

/// Both parts are safe to print.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(from = "String", into = "String")]
pub struct Problem {
    what: String,
    help: Option<String>,
}

impl Problem {
    pub fn new(what: impl Display, help: impl Display) -> Problem {
        Problem::bare(what).with_help(help)
    }

    /// One that has no remedy of its own.
    pub fn bare(what: impl Display) -> Problem {
        Problem {
            what: plain(&what.to_string()),
            help: None,
        }
    }

    pub fn with_help(self, help: impl Display) -> Problem {
        Problem {
            help: Some(plain(&help.to_string())),
            ..self
        }
    }

    /// Says first what it concerns.
    pub fn about(self, subject: impl Display) -> Problem {
        let what = plain(&format!("{subject}: {}", self.what));
        Problem { what, ..self }
    }

    /// Says last what has come of it.
    pub fn and(self, outcome: impl Display) -> Problem {
        let what = plain(&format!("{}; {outcome}", self.what));
        Problem { what, ..self }
    }

    pub fn what(&self) -> &str {
        &self.what
    }

    pub fn help(&self) -> &str {
        self.help
            .as_deref()
            .unwrap_or("`kube-lifeline doctor` says more")
    }
}

/// The one-line form, in which logs, JSON and serde's errors carry it.
impl Display for Problem {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.help {
            Some(help) => write!(f, "{}{SEPARATOR}{help}", self.what),
            None => f.write_str(&self.what),
        }
    }
}

impl std::error::Error for Problem {}

impl From<Problem> for String {
    fn from(problem: Problem) -> String {
        problem.to_string()
    }
}

/// Reads the one-line form back.
impl From<String> for Problem {
    fn from(line: String) -> Problem {
        match line.rsplit_once(SEPARATOR) {
            Some((what, help)) => Problem::new(what, help),
            None => Problem::bare(line),
        }
    }
}

pub trait OrProblem<T> {
    /// The error becomes the cause, after `what`.
    fn or_problem(self, what: impl Display, help: impl Display) -> Result<T, Problem>;
}

impl<T, E: Display> OrProblem<T> for Result<T, E> {
    fn or_problem(self, what: impl Display, help: impl Display) -> Result<T, Problem> {
        self.map_err(|cause| Problem::new(cause, help).about(what))
    }
}

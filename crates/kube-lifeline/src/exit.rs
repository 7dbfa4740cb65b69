//! The exit codes, and the error that ends a command.

use std::io::Write;
use std::process::ExitCode;

use lifeline_problem::Problem;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Code {
    Failed = 1,
    /// The same as for a bad flag.
    BadConfig = 2,
    Degraded = 3,
    Down = 4,
    NotRunning = 5,
}

impl From<Code> for ExitCode {
    fn from(code: Code) -> ExitCode {
        ExitCode::from(code as u8)
    }
}

#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) problem: Problem,
    pub(crate) code: Code,
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Error {
        Error {
            problem,
            code: Code::Failed,
        }
    }
}

impl Error {
    pub(crate) fn report(self) -> ExitCode {
        let (what, help) = (self.problem.what(), self.problem.help());
        _ = writeln!(std::io::stderr(), "error: {what}\nhelp: {help}");
        self.code.into()
    }
}

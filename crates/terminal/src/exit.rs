//! The exit codes, and the error that ends a command.

use std::io::Write;
use std::process::ExitCode;

use lifeline_problem::Problem;

#[derive(Clone, Copy, Debug)]
pub enum Code {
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
pub struct Error {
    pub problem: Problem,
    pub code: Code,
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
    pub fn report(self) -> ExitCode {
        let (what, help) = (self.problem.what(), self.problem.help());
        _ = writeln!(std::io::stderr(), "error: {what}\nhelp: {help}");
        self.code.into()
    }
}

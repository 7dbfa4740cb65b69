//! An error for a person: what failed, and what to do.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use lifeline_proxy::input::plain;

#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) what: String,
    pub(crate) help: String,
    code: u8,
}

impl Error {
    pub(crate) fn new(what: impl Display, help: impl Display) -> Error {
        Error { what: plain(&what.to_string()), help: plain(&help.to_string()), code: 1 }
    }

    /// From a message of the form "what failed; what to do".
    pub(crate) fn from_advice(message: impl Display) -> Error {
        let message = message.to_string();
        let (what, help) = message.rsplit_once("; ").unwrap_or((&message, "`kube-lifeline doctor` says more"));
        Error::new(what, help)
    }

    pub(crate) fn with_code(self, code: u8) -> Error {
        Error { code, ..self }
    }

    pub(crate) fn report(self) -> ExitCode {
        _ = writeln!(std::io::stderr(), "error: {}\nhelp: {}", self.what, self.help);
        self.code.into()
    }
}

pub(crate) trait OrError<T> {
    fn or_error(self, what: impl Display, help: impl Display) -> Result<T, Error>;
}

impl<T, E: Display> OrError<T> for Result<T, E> {
    fn or_error(self, what: impl Display, help: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error::new(format!("{what}: {cause}"), help))
    }
}

//! YAML and JSON, within limits, with errors that give the line.

use serde::de::DeserializeOwned;
pub use serde_saphyr::Spanned;
use serde_saphyr::UserMessageFormatter;

use super::plain;

const DEEPEST: usize = 32;

#[derive(Debug)]
pub struct Error {
    pub line: u64,
    /// It may quote the file, so it is not for files that hold secrets.
    pub message: String,
}

/// An empty document gives the default.
pub fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, Error> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! { max_depth: DEEPEST, max_nodes: 50_000, max_aliases: 100 },
    };
    serde_saphyr::from_str_with_options::<Option<T>>(text, options).map(Option::unwrap_or_default).map_err(|error| {
        let message = error.render_with_formatter(&UserMessageFormatter);
        let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
        Error { line: error.location().map_or(1, |at| at.line().max(1)), message: plain(message) }
    })
}

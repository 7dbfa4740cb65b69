//! YAML and JSON, within limits, with errors that give the line.

use serde::de::DeserializeOwned;
pub use serde_saphyr::Spanned;
use serde_saphyr::{DuplicateKeyPolicy, MessageFormatter, UserMessageFormatter};

use lifeline_problem::plain;

const DEEPEST: usize = 32;

#[derive(Debug)]
pub struct YamlError {
    pub line: u64,
    pub fault: YamlFault,
}

/// Its text may quote the file, so it is not for files that hold secrets.
#[derive(Debug)]
pub enum YamlFault {
    UnknownKey {
        key: String,
        known: Vec<&'static str>,
    },
    /// A value's own parser refused it, in these words.
    Refused(String),
    /// A value has the wrong shape, as a number has where a list belongs.
    WrongType { found: String, wanted: String },
    /// The text is not YAML, or is past a limit.
    Malformed(String),
}

/// One document, with no key repeated. An empty one gives the default.
pub fn parse<T: DeserializeOwned + Default>(text: &str) -> Result<T, YamlError> {
    let options = options(DuplicateKeyPolicy::Error);
    let document: Option<T> = serde_saphyr::from_str_with_options(text, options)?;
    Ok(document.unwrap_or_default())
}

/// As Kubernetes reads its own files: only the first document counts, and the last of a repeated
/// key.
pub fn parse_as_kubernetes<T: DeserializeOwned + Default>(text: &str) -> Result<T, YamlError> {
    let options = options(DuplicateKeyPolicy::LastWins);
    let documents: Vec<T> = serde_saphyr::from_multiple_with_options(text, options)?;
    Ok(documents.into_iter().next().unwrap_or_default())
}

fn options(duplicate_keys: DuplicateKeyPolicy) -> serde_saphyr::Options {
    serde_saphyr::options! {
        with_snippet: false,
        duplicate_keys: duplicate_keys,
        budget: serde_saphyr::budget! { max_depth: DEEPEST, max_nodes: 50_000, max_aliases: 100 },
    }
}

impl From<serde_saphyr::Error> for YamlError {
    fn from(error: serde_saphyr::Error) -> YamlError {
        use serde_saphyr::Error::{Message, SerdeInvalidType, SerdeUnknownField};
        let fault = match error.original_error() {
            SerdeUnknownField {
                field, expected, ..
            } => YamlFault::UnknownKey {
                key: plain(field),
                known: expected.clone(),
            },
            Message { msg, .. } => YamlFault::Refused(plain(msg)),
            SerdeInvalidType {
                unexpected,
                expected,
                ..
            } => YamlFault::WrongType {
                found: plain(unexpected),
                wanted: plain(expected),
            },
            other => YamlFault::Malformed(plain(&UserMessageFormatter.format_message(other))),
        };
        let line = error.location().map_or(1, |at| at.line().max(1));
        YamlError { line, fault }
    }
}

//! Sets keys in the operator's config, and keeps all else as it is written.

use std::path::Path;

use lifeline_problem::Problem;
use serde_json::{Map, Value};

use crate::config::{CONFIG_FILE, Config};

/// `configured` is what `text` says now.
pub(super) fn with_settings(
    text: &str,
    configured: &Config,
    wanted: &Config,
) -> Result<String, Problem> {
    let (had, wanted) = (configured.entries(), wanted.entries());
    let mut changes = wanted.clone();
    changes.retain(|key, value| had.get(key) != Some(value));
    if changes.is_empty() {
        return Ok(text.into());
    }
    let edited = match serde_json::from_str::<Map<String, Value>>(text) {
        Ok(mut object) => {
            object.extend(changes.clone());
            format!("{:#}\n", Value::Object(object))
        }
        Err(_) => (changes.iter()).fold(text.into(), |text: String, (key, value)| {
            set(&text, key, value)
        }),
    };
    // Reading it back catches a layout that `set` does not know, such as flow style.
    if Config::parse(Path::new(CONFIG_FILE), &edited).is_ok_and(|read| read.entries() == wanted) {
        return Ok(edited);
    }
    let lines = changes.iter().map(|(key, value)| format!("{key}: {value}"));
    Err(Problem::new(
        format!("{CONFIG_FILE} is laid out in a way that cannot be edited safely"),
        format!(
            "set this there by hand: {}",
            lines.collect::<Vec<_>>().join(", ")
        ),
    ))
}

/// Replaces a top-level key's line and the lines of its list, or else adds a line at the end.
fn set(text: &str, key: &str, value: &Value) -> String {
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let mut entry = Some(format!("{key}: {value}{newline}"));
    let mut edited = String::new();
    let mut is_in_old_value = false;
    for line in text.split_inclusive('\n') {
        let content = line.trim_start_matches('\u{feff}');
        let name = content.split(':').next().unwrap_or_default();
        if name.trim_end().trim_matches(['"', '\'']) == key {
            edited += &entry.take().unwrap_or_default();
            is_in_old_value = true;
            continue;
        }
        let is_remark = content.trim().is_empty() || content.trim_start().starts_with('#');
        is_in_old_value &= is_remark || content.starts_with([' ', '-', ']']);
        if is_remark || !is_in_old_value {
            edited += line;
        }
    }
    if entry.is_some() && !edited.is_empty() && !edited.ends_with('\n') {
        edited += newline;
    }
    edited + &entry.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(text: &str, flags: &str) -> Result<String, Problem> {
        let parse = |text| Config::parse(Path::new(CONFIG_FILE), text).unwrap();
        with_settings(text, &parse(text), &parse(flags).over(parse(text)))
    }

    #[test]
    fn only_the_keys_that_are_told_change() {
        let old =
            "# ours\nupstream:\n- a:1\n# soon gone\n- b:1\nfence: true\ntimings:\n  drain: 5s";
        let new = "# ours\nupstream: [\"c:1\"]\n# soon gone\nfence: true\ntimings:\n  drain: 5s\nprefer: \"local\"\n";
        for newline in ["\n", "\r\n"] {
            let edited = told(&old.replace('\n', newline), "upstream: c:1\nprefer: local");
            assert_eq!(edited.unwrap(), new.replace('\n', newline));
        }
        assert_eq!(told(old, "fence: true").unwrap(), old);
    }

    #[test]
    fn json_stays_json_and_flow_style_is_refused_with_the_lines_to_write() {
        let edited = told(
            r#"{"fence": true, "timings": {"drain": "5s"}}"#,
            "fence: false",
        );
        let edited: Value = serde_json::from_str(&edited.unwrap()).unwrap();
        assert_eq!(
            edited,
            serde_json::json!({"fence": false, "timings": {"drain": "5s"}})
        );
        let refusal = told("{fence: true}", "fence: false").unwrap_err();
        assert!(refusal.help().ends_with("fence: false"));
    }
}

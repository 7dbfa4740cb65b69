//! Changes two values in a kubeconfig's text, and not one byte more.
//!
//! Each likely edit is tried in turn, and kept only if the file then parses to exactly what was
//! meant.

use std::ops::Range;
use std::path::Path;

use lifeline_client::Kubeconfig;
use lifeline_client::names::Upstream;
use lifeline_files::yaml;
use lifeline_problem::Problem;
use serde_json::Value;

const QUOTES: [char; 2] = ['"', '\''];
const KEY: &str = "tls-server-name";
/// A byte order mark. The parser's offsets count from after it.
const MARK: char = '\u{feff}';

pub(super) fn parse(path: &Path, text: &str) -> Result<Kubeconfig, Problem> {
    Ok(Kubeconfig::parse(path, text.trim_start_matches(MARK))?)
}

/// The server as it is spelt in `text`.
pub(super) fn server_text(text: &str, parsed: &Kubeconfig) -> String {
    let quoted = text
        .trim_start_matches(MARK)
        .get(parsed.server_span.clone());
    let spelt = quoted.unwrap_or_default().trim_matches(QUOTES);
    match spelt.parse::<Upstream>() {
        Ok(server) if server == parsed.server => spelt.into(),
        // It has escapes, or is an alias.
        _ => format!("https://{}", parsed.server),
    }
}

/// Sets the current cluster's server, and sets or removes its `tls-server-name`.
pub(super) fn point(
    path: &Path,
    whole: &str,
    server: &str,
    name: Option<&str>,
) -> Result<String, Problem> {
    let text = whole.trim_start_matches(MARK);
    let mark = &whole[..whole.len() - text.len()];
    let is_right = |edited: &String| {
        let Ok(parsed) = Kubeconfig::parse(path, edited) else {
            return false;
        };
        server.parse().ok() == Some(parsed.server)
            && parsed.tls_server_name.as_deref() == name
            && all_else(edited) == all_else(text)
    };
    match likely_edits(path, text, server, name)
        .into_iter()
        .flatten()
        .find(is_right)
    {
        Some(edited) => Ok(format!("{mark}{edited}")),
        None => Err(Problem::new(
            format!(
                "{} is laid out in a way that cannot be edited safely",
                path.display()
            ),
            format!("set `server: {server}` and `{KEY}` there by hand"),
        )),
    }
}

fn likely_edits(path: &Path, text: &str, server: &str, name: Option<&str>) -> Option<Vec<String>> {
    let text = replace_value(
        text,
        Kubeconfig::parse(path, text).ok()?.server_span,
        server,
    )?;
    // Parsed again, because the first edit has moved what follows it.
    let parsed = Kubeconfig::parse(path, &text).ok()?;
    match (parsed.tls_server_name_span, name) {
        (None, None) => Some(vec![text]),
        (Some(span), Some(name)) => {
            // A key with nothing after it has no value to replace.
            let key_ends = text.get(..span.end)?.rfind(KEY)? + KEY.len();
            let filled = splice(
                &text,
                key_ends..line_end(&text, key_ends),
                &format!(": {name}"),
            );
            Some(
                replace_value(&text, span, name)
                    .into_iter()
                    .chain(filled)
                    .collect(),
            )
        }
        (Some(span), None) => removals(&text, span),
        (None, Some(name)) => insertions(&text, parsed.server_span, name),
    }
}

/// The document without the two keys that are being edited.
fn all_else(text: &str) -> Option<Value> {
    let mut document: Value = yaml::parse_as_kubernetes(text).ok()?;
    for cluster in document.get_mut("clusters")?.as_array_mut()? {
        if let Some(cluster) = cluster.get_mut("cluster").and_then(Value::as_object_mut) {
            cluster.retain(|key, _| key != "server" && key != KEY);
        }
    }
    Some(document)
}

fn splice(text: &str, range: Range<usize>, with: &str) -> Option<String> {
    Some([text.get(..range.start)?, with, text.get(range.end..)?].concat())
}

/// Keeps the old value's quotes. The values here need no escapes.
fn replace_value(text: &str, span: Range<usize>, value: &str) -> Option<String> {
    let old = text.get(span.clone())?;
    let quote = match old.get(..1) {
        Some(first) if first.starts_with(QUOTES) => first,
        // Between braces, the brackets of an IPv6 address would start a list.
        _ if value.contains('[') => "\"",
        _ => "",
    };
    splice(text, span, &format!("{quote}{value}{quote}"))
}

fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind(['\n', '\r']).map_or(0, |end| end + 1)
}

fn line_end(text: &str, at: usize) -> usize {
    text[at..]
        .find(['\n', '\r'])
        .map_or(text.len(), |end| at + end)
}

/// As the next line of a block, or as the next entry between braces.
fn insertions(text: &str, server: Range<usize>, name: &str) -> Option<Vec<String>> {
    let key = text.get(..server.start)?.rfind("server")?;
    let before_key = text[line_start(text, key)..key].trim_end_matches(QUOTES);
    let indent = " ".repeat(before_key.chars().count());
    let newline = ["\r\n", "\n", "\r"]
        .into_iter()
        .find(|newline| text.contains(newline))
        .unwrap_or("\n");
    let end = line_end(text, server.end);
    let block = splice(
        text,
        end..end,
        &format!("{newline}{indent}{KEY}: \"{name}\""),
    )?;
    let braces = splice(
        text,
        server.end..server.end,
        &format!(", \"{KEY}\": \"{name}\""),
    )?;
    Some(if text.trim_start().starts_with('{') {
        vec![braces]
    } else {
        vec![block, braces]
    })
}

/// With the comma before it, with the comma after it, or as a whole line.
fn removals(text: &str, value: Range<usize>) -> Option<Vec<String>> {
    let key = text.get(..value.start)?.rfind(KEY)?;
    let key = text[..key].trim_end_matches(QUOTES).len();
    let mut ranges = Vec::new();
    if let Some(kept) = text[..key].trim_end().strip_suffix(',') {
        ranges.push(kept.len()..value.end);
    }
    if let Some(kept) = text.get(value.end..)?.trim_start().strip_prefix(',') {
        ranges.push(key..text.len() - kept.len());
    }
    if let Some(above) = text[..line_start(text, key)].strip_suffix(['\n', '\r']) {
        let above = above.strip_suffix('\r').unwrap_or(above);
        ranges.push(above.len()..line_end(text, value.end));
    }
    ranges
        .into_iter()
        .map(|range| splice(text, range, ""))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROXY: &str = "https://127.0.0.1:6443";
    const BLOCK: &str = "# the node's own, né à Paris\nclusters:\n- cluster:\n    server: https://other:1\n  name: other\n- cluster:\n    \
        certificate-authority: ca.crt\n    server: https://API.example:6443 # the masters\n  name: ours\n\
        contexts:\n- context: {cluster: ours}\n  name: only\ncurrent-context: only\n";

    fn layouts() -> Vec<String> {
        let json: Value = yaml::parse(BLOCK).unwrap();
        let flow = "clusters: [{name: c, cluster: {server: 'https://API.example:6443', x: 1}}]\ncontexts: [{name: a, context: {cluster: c}}]";
        vec![
            BLOCK.into(),
            BLOCK.replace('\n', "\r\n"),
            format!("{MARK}{BLOCK}"),
            format!("{json}"),
            format!("{json:#}"),
            flow.into(),
        ]
    }

    #[test]
    fn an_edit_and_its_reverse_give_back_every_byte_in_any_layout() {
        let path = Path::new("kubelet.conf");
        for text in layouts() {
            let edited = point(path, &text, PROXY, Some("api.example")).unwrap();
            let parsed = parse(path, &edited).unwrap();
            assert_eq!(
                (parsed.server.to_string(), parsed.verified_name()),
                ("127.0.0.1:6443".into(), "api.example")
            );
            assert_eq!(
                serde_json::from_str::<Value>(&edited).is_ok(),
                text.starts_with('{')
            );
            assert_eq!(
                edited.matches('\n').count() == edited.matches("\r\n").count(),
                !text.contains('\n') || text.contains('\r')
            );
            let server = server_text(&text, &parse(path, &text).unwrap());
            assert_eq!(point(path, &edited, &server, None).unwrap(), text);
        }
    }

    #[test]
    fn a_name_that_is_there_is_replaced_in_place() {
        let text = BLOCK.replace(
            "    certificate-authority",
            "    tls-server-name: old\n    certificate-authority",
        );
        let edited = point("k".as_ref(), &text, PROXY, Some("new")).unwrap();
        assert_eq!(
            edited,
            text.replace("name: old", "name: new")
                .replace("https://API.example:6443", PROXY)
        );
    }

    #[test]
    fn what_kubectl_reads_can_be_edited() {
        let with = |line: &str| {
            BLOCK.replace(
                "    certificate-authority",
                &format!("    {line}\n    certificate-authority"),
            )
        };
        let texts = [
            with("tls-server-name: null"),
            with("tls-server-name: ~"),
            with("tls-server-name:"),
            with("tls-server-name: ''"),
            with("server: https://overridden:1"),
            format!("current-context: overridden\n{BLOCK}"),
            format!("{BLOCK}---\n"),
            format!("---\n{BLOCK}---\nkind: Other\n"),
        ];
        for text in texts {
            let path = Path::new("kubelet.conf");
            assert_eq!(
                parse(path, &text).unwrap().verified_name(),
                "api.example",
                "{text}"
            );
            let edited = point(path, &text, PROXY, Some("new")).expect(&text);
            assert_eq!(edited.matches(KEY).count(), 1, "{edited}");
        }
    }

    #[test]
    fn a_layout_that_cannot_be_edited_safely_is_refused() {
        let shared =
            BLOCK.replace("server: https://API", "server: &url https://API") + "note: *url\n";
        assert!(
            point("k".as_ref(), &shared, PROXY, Some("new"))
                .unwrap_err()
                .help()
                .contains("by hand")
        );
    }
}

//! Changes two values in a kubeconfig's text, and not one byte more.
//!
//! Each likely edit is tried in turn, and kept only if the file then parses to exactly what was meant.

use std::ops::Range;
use std::path::Path;

use lifeline_proxy::api::Kubeconfig;
use lifeline_proxy::discovery::Upstream;
use lifeline_proxy::input::yaml;
use serde_json::Value;

use crate::error::Error;

const KEY: &str = "tls-server-name";
const MARK: char = '\u{feff}';

pub(super) fn parse(path: &Path, text: &str) -> Result<Kubeconfig, Error> {
    Kubeconfig::parse(path, text.trim_start_matches(MARK)).map_err(Error::from_advice)
}

/// The server as it is spelt in `text`.
pub(super) fn server_text(text: &str, parsed: &Kubeconfig) -> String {
    let spelt =
        text.trim_start_matches(MARK).get(parsed.server_span.clone()).unwrap_or_default().trim_matches(['"', '\'']);
    let exact = spelt.parse::<Upstream>().is_ok_and(|it| it == parsed.server);
    if exact { spelt.into() } else { format!("https://{}", parsed.server) }
}

/// Sets the current cluster's server, and sets or removes its `tls-server-name`.
pub(super) fn point(path: &Path, whole: &str, server: &str, name: Option<&str>) -> Result<String, Error> {
    let text = whole.trim_start_matches(MARK);
    let attempt = || {
        let text = replace_value(text, Kubeconfig::parse(path, text).ok()?.server_span, server)?;
        let parsed = Kubeconfig::parse(path, &text).ok()?;
        let candidates = match (parsed.tls_server_name_span, name) {
            (None, None) => vec![text],
            (Some(span), Some(name)) => vec![replace_value(&text, span, name)?],
            (Some(span), None) => removals(&text, span)?,
            (None, Some(name)) => insertions(&text, parsed.server_span, name)?,
        };
        let is_right = |edited: &String| {
            let means = |it: Kubeconfig| {
                server.parse().is_ok_and(|server: Upstream| server == it.server)
                    && it.tls_server_name.as_deref() == name
            };
            Kubeconfig::parse(path, edited).is_ok_and(means)
                && all_else(edited) == all_else(whole.trim_start_matches(MARK))
        };
        candidates.into_iter().find(is_right)
    };
    let help = format!("set `server: {server}` and `{KEY}` there by hand");
    let edited = attempt().ok_or_else(|| {
        Error::new(format!("{} is laid out in a way that cannot be edited safely", path.display()), help)
    })?;
    Ok(format!("{}{edited}", &whole[..whole.len() - text.len()]))
}

/// The document without the two keys that are being edited.
fn all_else(text: &str) -> Option<Value> {
    let mut document: Value = yaml::parse(text).ok()?;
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
    let quote =
        old.get(..1).filter(|first| ["\"", "'"].contains(first)).unwrap_or(if value.contains('[') { "\"" } else { "" });
    splice(text, span, &format!("{quote}{value}{quote}"))
}

fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind(['\n', '\r']).map_or(0, |end| end + 1)
}

fn line_end(text: &str, at: usize) -> usize {
    text[at..].find(['\n', '\r']).map_or(text.len(), |end| at + end)
}

/// As the next line of a block, or as the next entry between braces.
fn insertions(text: &str, server: Range<usize>, name: &str) -> Option<Vec<String>> {
    let key = text.get(..server.start)?.rfind("server")?;
    let indent = " ".repeat(text[line_start(text, key)..key].trim_end_matches(['"', '\'']).chars().count());
    let newline = ["\r\n", "\n", "\r"].into_iter().find(|newline| text.contains(newline)).unwrap_or("\n");
    let end = line_end(text, server.end);
    let block = splice(text, end..end, &format!("{newline}{indent}{KEY}: \"{name}\""))?;
    let braces = splice(text, server.end..server.end, &format!(", \"{KEY}\": \"{name}\""))?;
    Some(if text.trim_start().starts_with('{') { vec![braces] } else { vec![block, braces] })
}

/// With the comma before it, with the comma after it, or as a whole line.
fn removals(text: &str, value: Range<usize>) -> Option<Vec<String>> {
    let key = text[..text.get(..value.start)?.rfind(KEY)?].trim_end_matches(['"', '\'']).len();
    let before = text[..key].trim_end().strip_suffix(',').and_then(|kept| splice(text, kept.len()..value.end, ""));
    let after = text
        .get(value.end..)?
        .trim_start()
        .strip_prefix(',')
        .and_then(|kept| splice(text, key..text.len() - kept.len(), ""));
    let previous_line_end =
        text[..line_start(text, key)].strip_suffix(['\n', '\r']).map(|it| it.strip_suffix('\r').unwrap_or(it).len());
    let line = previous_line_end.and_then(|start| splice(text, start..line_end(text, value.end), ""));
    Some([before, after, line].into_iter().flatten().collect())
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
            assert_eq!((parsed.server.to_string(), parsed.verified_name()), ("127.0.0.1:6443".into(), "api.example"));
            assert_eq!(serde_json::from_str::<Value>(&edited).is_ok(), text.starts_with('{'));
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
        let text = BLOCK.replace("    certificate-authority", "    tls-server-name: old\n    certificate-authority");
        let edited = point("k".as_ref(), &text, PROXY, Some("new")).unwrap();
        assert_eq!(edited, text.replace("name: old", "name: new").replace("https://API.example:6443", PROXY));
    }

    #[test]
    fn a_layout_that_cannot_be_edited_safely_is_refused() {
        let shared = BLOCK.replace("server: https://API", "server: &url https://API") + "note: *url\n";
        assert!(point("k".as_ref(), &shared, PROXY, Some("new")).unwrap_err().help.contains("by hand"));
    }
}

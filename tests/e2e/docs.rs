//! The reference pages say what the code does.

use std::collections::BTreeSet;
use std::process::Command;

use lifeline_testkit::{Finished, Lab, Proxy, isolated, wait_until};
use serde_json::Value;

use crate::{PROGRAM, lab, repository_file};

/// The cells of each table row that starts with code, without their backticks.
fn rows(page: &str) -> Vec<Vec<String>> {
    let text = repository_file(page).replace('`', "\0");
    let cells = |line: &str| {
        line.split('|')
            .skip(1)
            .map(|cell| cell.trim().replace('\0', ""))
            .collect()
    };
    text.lines()
        .filter(|line| line.starts_with("| \0"))
        .map(cells)
        .collect()
}

#[test]
fn the_configuration_page_has_every_key_and_flag_and_no_other() {
    let lab = lab(0);
    let keys = |text: &str, prefix: &str| {
        lab.write("config.yaml", text);
        let output = lab.command("run", &[]).expect(2, &[]);
        let known = output
            .split_once("the keys here are ")
            .unwrap()
            .1
            .trim()
            .split(", ")
            .map(|key| key.trim_matches('`'));
        known
            .map(|key| format!("{prefix}{key}"))
            .filter(|key| key != "timings")
            .collect::<BTreeSet<_>>()
    };
    let (top, timings) = (keys("x: 1", ""), keys("timings: {x: 1}", "timings."));
    let documented: BTreeSet<_> = rows("docs/configuration.md")
        .into_iter()
        .map(|row| row[0].clone())
        .collect();
    assert_eq!(documented, &top | &timings);

    let help = Finished::of(Command::new(PROGRAM).args(["run", "--help"])).output;
    let flags = help
        .lines()
        .filter_map(|line| line.trim().strip_prefix("--")?.split([' ', '[']).next());
    assert_eq!(
        flags
            .filter(|flag| *flag != "config")
            .map(String::from)
            .collect::<BTreeSet<_>>(),
        top
    );
}

/// With the fence, and with a mirror which says that `install` has set it up.
pub(crate) fn with_every_part(lab: &Lab) -> Proxy {
    lab.write("mirror/installed.json", format!("\"{}\"", lab.listen));
    lab.write("mirror/apiserver.json", "null");
    let mut command = Command::new(PROGRAM);
    command.env("KUBE_LIFELINE_MIRROR", lab.path("mirror"));
    let proxy = Proxy::start(command.arg("run").args(lab.flags(&["--fence"])), lab.admin);
    proxy.wait_for_usable(1);
    wait_until("a survey", || proxy.status()["coverage"].is_object());
    // A report does not wait for a count that is under way, and the first may still be.
    wait_until("a count of flows", || {
        proxy.status()["backends"][0]["flows"].is_number()
    });
    proxy
}

#[test]
fn the_metrics_page_has_every_metric_with_its_type_labels_and_reasons() {
    isolated(|| assert_documented(&with_every_part(&lab(1)).metrics()));
}

fn assert_documented(metrics: &str) {
    let describe = |line: &str| {
        let (name, kind) = line.strip_prefix("# TYPE ")?.split_once(' ')?;
        let labelled = metrics
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('{'))
            .unwrap_or_default();
        let labels: Vec<_> = labelled
            .split(',')
            .filter_map(|pair| Some(pair.split_once('=')?.0))
            .collect();
        Some(
            [
                name.trim_start_matches("kube_lifeline_").into(),
                kind.into(),
                labels.join(", "),
            ]
            .to_vec(),
        )
    };
    let documented: BTreeSet<_> = rows("docs/metrics.md")
        .into_iter()
        // Every master here is on this host, so no client counts as unprotected. None has died.
        .filter(|row| !["client_unprotected", "master_missing"].contains(&&*row[0]))
        .map(|row| row[..3].to_vec())
        .collect();
    assert_eq!(documented, metrics.lines().filter_map(describe).collect());

    let page = repository_file("docs/metrics.md");
    for value in ["reason=\"", "result=\"", "verdict=\""]
        .into_iter()
        .flat_map(|label| metrics.split(label).skip(1))
    {
        let value = value.split('"').next().unwrap();
        assert!(page.contains(&format!("`{value}`")), "{value}");
    }
}

#[test]
fn the_diagnosis_page_has_every_field_of_the_status() {
    fn check(value: &Value, page: &str) {
        for (name, inner) in value.as_object().into_iter().flatten() {
            assert!(page.contains(&format!("`{name}`")), "{name}");
            check(inner.get(0).unwrap_or(inner), page);
        }
    }
    isolated(|| {
        check(
            &with_every_part(&lab(1)).status(),
            &repository_file("docs/diagnosis.md"),
        )
    });
}

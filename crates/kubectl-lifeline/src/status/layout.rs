//! The overview, laid out for a person.

use anstyle::AnsiColor;
use lifeline_terminal::screen::{Screen, spaced};

use super::overview::{NodeRow, NodeState, Overview};
use crate::fleet::{ByReason, Fleet};
use crate::masters::MasterRow;

pub(super) fn lay_out(overview: &Overview, fleet: &Fleet, is_wide: bool) -> String {
    let mut screen = Screen::default();
    highlight(&mut screen, overview.health, |screen, word| {
        screen.line(&format!("{word}: {}", overview.summary));
    });
    for &master in &overview.drained {
        screen.row("  note: ", &format!("{} is drained", fleet.name_of(master)));
    }
    let head = ["MASTER", "NODE", "READY", "CONNS", "FLOWS", "OTHERWISE"];
    table(&mut screen, head, overview.masters.iter().map(master_cells));
    if is_wide {
        let head = ["NODE", "STATE", "VERSION", "FENCE", "CONNS", "HOME"];
        table(&mut screen, head, overview.nodes.iter().map(node_cells));
    }
    attention(&mut screen, overview, fleet);
    screen.into_text()
}

fn highlight(screen: &mut Screen, state: NodeState, write: impl FnOnce(&mut Screen, &str)) {
    let colour = match state {
        NodeState::Healthy => AnsiColor::Green,
        NodeState::Degraded | NodeState::Unknown => AnsiColor::Yellow,
        NodeState::Unprotected | NodeState::Down => AnsiColor::Red,
    };
    screen.highlight(state.into(), colour, |screen| write(screen, state.into()));
}

fn master_cells(row: &MasterRow) -> [String; 6] {
    let verdicts = row
        .verdicts
        .iter()
        .map(|(verdict, count)| format!("{count} {verdict}"));
    [
        row.address.to_string(),
        row.node.clone().unwrap_or("-".into()),
        format!("{}/{}", row.ready, row.known),
        row.connections.to_string(),
        row.flows.to_string(),
        Vec::from_iter(verdicts).join(", "),
    ]
}

fn node_cells(row: &NodeRow) -> [String; 6] {
    let if_known = |text: String| {
        if row.versions.is_empty() {
            "-".into()
        } else {
            text
        }
    };
    [
        row.name.clone(),
        <&str>::from(row.state).into(),
        if_known(spaced(&row.versions)),
        if_known(if row.fence { "on" } else { "off" }.into()),
        if_known(row.connections.to_string()),
        row.home.map_or("-".into(), |home| home.to_string()),
    ]
}

/// No row is cut or wrapped, so that `grep` and `awk` can read it.
fn table(screen: &mut Screen, head: [&str; 6], rows: impl Iterator<Item = [String; 6]>) {
    let rows = Vec::from_iter([head.map(String::from)].into_iter().chain(rows));
    if rows.len() == 1 {
        return;
    }
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; 6] = std::array::from_fn(|column| width(column).unwrap_or(0));
    screen.line("");
    for row in &rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        screen.long_line(&String::from_iter(cells));
    }
}

fn attention(screen: &mut Screen, overview: &Overview, fleet: &Fleet) {
    let (mut reasons, mut notes) = (ByReason::new(), ByReason::new());
    for (row, node) in overview.nodes.iter().zip(&fleet.nodes) {
        row.reasons
            .iter()
            .for_each(|reason| reasons.add((row.state, reason), node));
        row.notes.iter().for_each(|note| notes.add(note, node));
    }
    for (&(state, reason), names) in reasons.groups() {
        screen.line("");
        highlight(screen, state, |screen, word| {
            screen.row(&format!("{word}: "), &names)
        });
        screen.row("  why:  ", &reason.message);
        screen.row("  help: ", &reason.remedy);
    }
    for (note, names) in notes.groups() {
        screen.line("");
        screen.row("note: ", &format!("{names}: {note}"));
    }
}

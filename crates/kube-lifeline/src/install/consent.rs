//! Showing the steps, and asking before the node is changed.

use std::fs::File;
use std::io::{IsTerminal, stdin};

use lifeline_problem::{OrProblem, Problem, plain};
use lifeline_terminal::screen;

use crate::cli::Consent;

pub(super) fn say(line: &str) {
    screen::print(&(plain(line) + "\n"));
}

/// A dry run needs neither root nor the lock.
pub(super) fn lock_node(consent: &Consent) -> Result<Option<File>, Problem> {
    if consent.dry_run {
        return Ok(None);
    }
    if !rustix::process::geteuid().is_root() {
        return Err(Problem::new(
            "this changes the node, and needs root",
            "use sudo, or --dry-run",
        ));
    }
    lifeline_node::install::lock().map(Some)
}

/// False after a dry run. A refusal is an error.
pub(super) fn agreed(consent: &Consent, steps: &[String]) -> Result<bool, Problem> {
    for (step, number) in steps.iter().zip(1..) {
        say(&format!("  {number}. {step}"));
    }
    if consent.dry_run {
        say("This was a dry run: nothing has changed.");
        return Ok(false);
    }
    if consent.yes {
        return Ok(true);
    }
    if !stdin().is_terminal() {
        return Err(Problem::new(
            "there is no terminal to ask on; nothing has changed",
            "add --yes",
        ));
    }
    screen::print("Go ahead? [y/N] ");
    let mut answer = String::new();
    stdin()
        .read_line(&mut answer)
        .or_problem("cannot read the answer", "add --yes")?;
    match &*answer.trim().to_ascii_lowercase() {
        "y" | "yes" => Ok(true),
        _ => Err(Problem::new(
            "declined; nothing has changed",
            "answer y to go ahead",
        )),
    }
}

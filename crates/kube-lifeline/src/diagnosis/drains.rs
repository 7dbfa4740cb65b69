//! What operators have drained. That is no fault, unless it has been forgotten or cannot be read.

use std::net::IpAddr;
use std::time::Duration;

use lifeline_proxy::status::{DrainSight, Status};
use lifeline_terminal::screen::brief;

use super::{Culprit, Remarks};

const FORGOTTEN_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) fn judge(status: &Status, remarks: &mut Remarks) {
    remarks.add(Culprit::Drain, status.drains.unreadable.as_ref());
    // With no master to ask, that is no news.
    if let DrainSight::Lost(problem) = &status.drains.sight
        && status.backends.iter().any(|backend| backend.home)
    {
        remarks.notes.push(problem.to_string());
    }
    for (&master, &since) in &status.drains.since {
        let age = status.now.duration_since(since).unwrap_or_default();
        let what = format!(
            "{master} was drained {} ago{}",
            brief(age.as_secs_f64()),
            effect(status, master)
        );
        if age < FORGOTTEN_AFTER {
            remarks.notes.push(what);
        } else {
            let remedy = format!("if that is over, run `kubectl lifeline undrain {master}`");
            remarks.findings.push(Culprit::Drain.found(what, &remedy));
        }
    }
}

fn effect(status: &Status, master: IpAddr) -> &'static str {
    let mut views = status.backends.iter().map(|backend| &backend.view);
    match views.find(|view| view.address.ip() == master) {
        None => ", and is none of this node's backends",
        Some(view) if view.is_drained => ", so this node avoids it",
        Some(_) => ", which this node ignores while no other master is good",
    }
}

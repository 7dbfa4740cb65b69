//! `status`: the masters as the nodes find them, and the nodes that need attention.

mod layout;
mod overview;

use std::process::ExitCode;

use lifeline_problem::Problem;
use lifeline_terminal::exit::Code;
use lifeline_terminal::screen;

use self::overview::{NodeState, Overview};
use crate::cli::Format;
use crate::cluster::Cluster;
use crate::fleet::Fleet;

pub(crate) async fn show(cluster: &Cluster, format: Option<Format>) -> Result<ExitCode, Problem> {
    let (fleet, annotation) = tokio::try_join!(Fleet::ask(cluster), cluster.annotation())?;
    let overview = Overview::of(&fleet, annotation);
    screen::print(&match format {
        Some(Format::Json) => serde_json::to_string_pretty(&overview).unwrap_or_default() + "\n",
        _ => layout::lay_out(&overview, &fleet, format == Some(Format::Wide)),
    });
    Ok(match overview.health {
        _ if !fleet.has_a_proxy() => Code::NotRunning.into(),
        NodeState::Healthy => ExitCode::SUCCESS,
        NodeState::Down => Code::Down.into(),
        _ => Code::Degraded.into(),
    })
}

//! `drain` and `undrain`.

use std::net::IpAddr;
use std::process::ExitCode;

use lifeline_policy::DrainList;
use lifeline_problem::Problem;
use lifeline_terminal::exit::Code;
use lifeline_terminal::screen::listed;
use tokio::time::sleep;

use crate::cli::DrainArgs;
use crate::cluster::Cluster;
use crate::fleet::{self, ByReason, Fleet, counted};
use crate::leavers::Departure;
use crate::masters::{self, MasterRow};
use crate::progress::{Ticker, pause_after_asking, say};

pub(crate) async fn drain(cluster: &Cluster, args: &DrainArgs) -> Result<ExitCode, Problem> {
    let (mut fleet, addresses) =
        tokio::try_join!(Fleet::ask(cluster), addresses_of(cluster, &args.master))?;
    if !fleet.has_a_proxy() {
        return Err(Problem::new(
            "no proxy has answered, so there is no telling which masters are good",
            "`kubectl lifeline status` says why",
        ));
    }
    let rows = masters::rows(&fleet, &DrainList::default());
    let known = masters::distinct(&rows).chain(&rows);
    let row = known
        .into_iter()
        .find(|row| addresses.contains(&row.address.ip()));
    let already = cluster.annotation().await??;
    let drained = addresses.iter().find(|ip| already.0.contains(ip)).copied();
    let master = (drained.or(row.map(|row| row.address.ip())))
        .ok_or_else(|| no_such_master(&args.master, &fleet, &rows))?;

    let name = fleet.name_of(master);
    let add = |annotation: Result<DrainList, Problem>| {
        let mut drains = annotation?;
        // One that is drained or bad already leaves as many good ones as there were.
        if drains.0.insert(master) && row.is_some_and(|row| row.ready > 0) {
            masters::check_enough_left(&fleet, &drains, args.min_masters.map(usize::from))
                .map_err(|problem| problem.about(format!("{name} is not drained")))?;
        }
        Ok(drains)
    };
    let is_new = cluster.change_drains(add).await?;
    say(
        "",
        &format!("{name} is drained{}", if is_new { "" } else { " already" }),
    );
    if args.no_wait {
        return Ok(ExitCode::SUCCESS);
    }
    Ok(see_clients_off(cluster, &mut fleet, master).await)
}

/// `master` is a node's name, or an address.
async fn addresses_of(cluster: &Cluster, master: &str) -> Result<Vec<IpAddr>, Problem> {
    if let Some(address) = DrainList::address(master) {
        return Ok(vec![address]);
    }
    let node = cluster.node(master.trim_start_matches("node/")).await?;
    node.map(|node| node.addresses).ok_or_else(|| {
        Problem::new(
            format!("\"{master}\" is neither a node nor an IP address"),
            "`kubectl lifeline status` lists the masters. If its node is gone, give its address",
        )
    })
}

fn no_such_master(given: &str, fleet: &Fleet, rows: &[MasterRow]) -> Problem {
    let names = masters::distinct(rows).map(|row| fleet.name_of(row.address.ip()));
    Problem::new(
        format!("no node knows {given} as a master"),
        format!("the masters are {}", listed(&Vec::from_iter(names))),
    )
}

async fn see_clients_off(cluster: &Cluster, fleet: &mut Fleet, master: IpAddr) -> ExitCode {
    let mut ticker = Ticker::start();
    let first = fleet
        .nodes
        .iter()
        .map(|node| Departure::of(node, master, ticker.elapsed()));
    let mut departures = Vec::from_iter(first);
    loop {
        let under_way = Vec::from_iter(departures.iter().filter(|it| it.is_under_way));
        if under_way.is_empty() {
            break;
        }
        ticker.tell(vec![format!(
            "{} still to finish, with {} and {} on it",
            counted(under_way.len(), "node"),
            counted(
                under_way.iter().map(|it| it.connections).sum(),
                "connection"
            ),
            counted(under_way.iter().map(|it| it.flows).sum(), "flow"),
        )]);
        sleep(pause_after_asking(under_way.len())).await;

        // Asking a large fleet takes a while, and no node's time must be up before it is asked.
        let elapsed = ticker.elapsed();
        let both = fleet.nodes.iter_mut().zip(&mut departures);
        let mut pending = Vec::from_iter(both.filter(|(_, departure)| departure.is_under_way));
        fleet::ask_each(cluster, pending.iter_mut().map(|(node, _)| &mut **node)).await;
        for (node, departure) in pending {
            *departure = Departure::of(node, master, elapsed);
        }
    }

    let mut remaining = ByReason::new();
    for (node, departure) in fleet.nodes.iter().zip(&departures) {
        departure
            .remaining
            .iter()
            .for_each(|why| remaining.add(why, node));
    }
    let name = fleet.name_of(master);
    if remaining.groups().next().is_none() {
        ticker.tell(vec![format!("all clients have left {name}")]);
        return ExitCode::SUCCESS;
    }
    ticker.tell(vec![format!(
        "clients may remain on {name}, from these nodes:"
    )]);
    for (why, names) in remaining.groups() {
        say("       ", &format!("{names}: {why}"));
    }
    Code::Degraded.into()
}

/// With no `master`, every drain ends, and so does a value that cannot be read.
pub(crate) async fn undrain(cluster: &Cluster, master: Option<&str>) -> Result<(), Problem> {
    let Some(master) = master else {
        cluster.change_drains(|_| Ok(DrainList::default())).await?;
        say("", "no master is drained");
        return Ok(());
    };
    let addresses = addresses_of(cluster, master).await?;
    let remove = |annotation: Result<DrainList, Problem>| {
        let mut drains = annotation?;
        drains.0.retain(|address| !addresses.contains(address));
        Ok(drains)
    };
    match cluster.change_drains(remove).await? {
        true => say("", &format!("{master} is no longer drained")),
        false => say("", &format!("{master} was not drained")),
    }
    Ok(())
}

//! `wait`: returns when it is safe to take the next master down.

use std::time::Duration;

use lifeline_problem::Problem;
use lifeline_terminal::screen::listed;
use tokio::time::{sleep, timeout};

use crate::cli::WaitArgs;
use crate::cluster::{Annotation, Cluster};
use crate::fleet::report::{ProxyAnswer, SeenBackend};
use crate::fleet::{ByReason, Fleet, counted};
use crate::masters::{self, MasterRow};
use crate::progress::{Ticker, pause_after_asking, say};

/// An apiserver cannot resume a watch from before its own start. Each watcher gets past that with a
/// bookmark, which comes once a minute and can be 5 s old.
const STEADY_SECONDS: f64 = 65.0;
/// A proxy has probed every master this soon after its start.
const FIRST_LOOK_SECONDS: f64 = 10.0;
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

/// What there is to wait for.
#[derive(Default)]
struct Obstacles {
    lines: Vec<String>,
    /// None of them can be gone before this.
    least_seconds: f64,
}

pub(crate) async fn wait(cluster: &Cluster, args: &WaitArgs) -> Result<(), Problem> {
    let mut ticker = Ticker::start();
    let mut last = vec!["the nodes' first answers".to_string()];
    let until_safe = async {
        loop {
            // The master that this command dials may be the one that is restarting.
            let (obstacles, nodes) =
                match tokio::try_join!(Fleet::ask(cluster), cluster.annotation()) {
                    Ok((fleet, annotation)) => match Obstacles::of(&fleet, annotation, args) {
                        none if none.lines.is_empty() => return fleet,
                        obstacles => (obstacles, fleet.nodes.len()),
                    },
                    Err(problem) => (Obstacles::from(problem), 0),
                };
            last = obstacles.lines;
            ticker.tell(last.iter().map(|line| format!("waiting: {line}")).collect());
            let least = obstacles
                .least_seconds
                .clamp(0.0, LONGEST_PAUSE.as_secs_f64());
            sleep(pause_after_asking(nodes).max(Duration::from_secs_f64(least))).await;
        }
    };
    let Ok(fleet) = timeout(args.timeout, until_safe).await else {
        let limit = humantime::format_duration(args.timeout);
        return Err(Problem::new(
            format!(
                "it is not safe to take a master down, after {limit}: {}",
                last.join("; ")
            ),
            "see `kubectl lifeline status`. --selector leaves nodes out, and --timeout waits longer",
        ));
    };

    let mut unheard = ByReason::new();
    for node in fleet.nodes.iter().filter(|node| node.proxies().is_empty()) {
        unheard.add(
            node.answers.as_ref().map_or("not Ready", |_| "no proxy"),
            node,
        );
    }
    for (why, names) in unheard.groups() {
        say(
            "note: ",
            &format!("this goes without the word of {names} ({why})"),
        );
    }
    ticker.tell(vec![
        "every master has been steady for a minute, so the next can go down".into(),
    ]);
    Ok(())
}

impl From<Problem> for Obstacles {
    fn from(problem: Problem) -> Obstacles {
        Obstacles {
            lines: vec![problem.to_string()],
            least_seconds: 0.0,
        }
    }
}

impl Obstacles {
    fn of(fleet: &Fleet, annotation: Annotation, args: &WaitArgs) -> Obstacles {
        let drains = match annotation {
            Ok(drains) => drains,
            Err(problem) => return problem.into(),
        };
        let mut obstacles = Obstacles::default();
        for &master in &drains.0 {
            obstacles
                .lines
                .push(format!("{} is still drained", fleet.name_of(master)));
        }
        obstacles.add_unknown_nodes(fleet);

        let rows = masters::rows(fleet, &drains);
        let wanted = args
            .masters
            .map_or(fleet.control_plane.len().max(2), usize::from);
        let found = masters::distinct(&rows).count();
        if found < wanted {
            let found = counted(found, "master");
            obstacles.lines.push(format!(
                "the nodes know {found}, and there must be {wanted}"
            ));
        }
        for row in rows.iter().filter(|row| !row.drained) {
            obstacles.add_master(fleet, row);
        }
        obstacles
    }

    /// A node that is not Ready has no watchers to spare, and may never come back.
    fn add_unknown_nodes(&mut self, fleet: &Fleet) {
        let mut unknown = ByReason::new();
        for node in fleet.nodes.iter().filter(|each| each.node.is_ready) {
            if let Err(why) = &node.answers {
                unknown.add(why, node);
            }
        }
        let lines = unknown
            .groups()
            .map(|(why, names)| format!("{names} cannot be asked: {why}"));
        self.lines.extend(lines);
    }

    fn add_master(&mut self, fleet: &Fleet, row: &MasterRow) {
        let name = fleet.name_of(row.address.ip());
        let mut doubts = ByReason::new();
        // One that is bad somewhere may be gone, and forgotten by the rest.
        let is_new = row.is_endpoint && row.verdicts.is_empty();
        for node in &fleet.nodes {
            let known = masters::as_seen_by(node);
            let reads_the_list = known.values().flatten().any(|it| it.is_endpoint());
            match known.get(&row.address) {
                Some(seen) => masters::trouble(seen)
                    .into_iter()
                    .for_each(|it| doubts.add(it, node)),
                None if reads_the_list && is_new => doubts.add("not known yet".into(), node),
                None => {}
            }
        }
        let doubts = Vec::from_iter(
            doubts
                .groups()
                .map(|(how, names)| format!("{how} on {names}")),
        );
        if !doubts.is_empty() {
            return self.lines.push(format!("{name} is {}", listed(&doubts)));
        }

        let steady = seconds_steady(fleet, row);
        if steady < STEADY_SECONDS {
            self.least_seconds = self.least_seconds.max(STEADY_SECONDS - steady);
            let line = format!("{name} has been steady for {steady:.0}s of {STEADY_SECONDS}s");
            self.lines.push(line);
        }
    }
}

/// The least that any node has seen. But in a cluster that scales, some node is always new. So a
/// proxy that has seen no trouble since its start counts only for what it can vouch for.
fn seconds_steady(fleet: &Fleet, row: &MasterRow) -> f64 {
    let (mut longest_watched, mut since_trouble) = (0.0, f64::INFINITY);
    for proxy in fleet.nodes.iter().flat_map(|node| node.proxies()) {
        let is_it = |it: &&SeenBackend| it.address == row.address && it.usable;
        for backend in proxy.backends.iter().filter(is_it) {
            let (steady, is_from_start) = steadiness(proxy, backend);
            longest_watched = steady.max(longest_watched);
            if !is_from_start {
                since_trouble = steady.min(since_trouble);
            }
        }
    }
    since_trouble.min(longest_watched).max(0.0)
}

fn steadiness(proxy: &ProxyAnswer, backend: &SeenBackend) -> (f64, bool) {
    let since = backend.steady_since.unwrap_or(backend.since);
    (
        proxy.now - since,
        since - proxy.started_at < FIRST_LOOK_SECONDS,
    )
}

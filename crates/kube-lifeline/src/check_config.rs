//! `check-config`: whether the proxy would take a config. It changes nothing.

use std::net::{SocketAddr, TcpListener};

use lifeline_node::port::{self, Holder, Program};
use lifeline_problem::{Problem, plain};
use lifeline_terminal::exit::Error;
use lifeline_terminal::screen;

use crate::config::{Config, Flags};

pub(crate) async fn check(flags: &Flags, is_offline: bool) -> Result<(), Error> {
    let config = flags.load()?;
    for address in config.listen() {
        port::check_unclaimed(address, &config.host())?;
        check_can_listen(address)?;
    }
    if !is_offline {
        warn_of_names(&config).await;
    }
    let path = plain(&flags.path().to_string_lossy());
    screen::print(&if flags.path().exists() {
        format!("{path} is valid.\n")
    } else {
        format!("There is no {path}, so the defaults hold.\n")
    });
    Ok(())
}

async fn warn_of_names(config: &Config) {
    let upstreams = config.upstreams();
    let resolver = config.resolver(config.listen()).read(&upstreams);
    for upstream in &upstreams {
        // No error, since DNS may be down just now.
        if let Some(problem) = resolver.lookup(upstream).await.problem {
            eprintln!("warning: {}", problem.about(upstream));
        }
    }
}

fn check_can_listen(address: SocketAddr) -> Result<(), Problem> {
    if let Some(holder) = Holder::of(address) {
        return match holder.program() {
            Program::Proxy | Program::Systemd | Program::Unknown => Ok(()),
            Program::Apiserver | Program::Other => Err(holder.complaint(address)),
        };
    }
    // On another port, since the proxy may be binding that one just now.
    let trial = TcpListener::bind((address.ip(), 0));
    trial
        .map(drop)
        .map_err(|error| port::explain(address, &error))
}

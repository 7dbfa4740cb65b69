//! Which config is in force: the file's, or the last that worked if the file's is refused.

use std::fs::File;
use std::io::ErrorKind;

use lifeline_files::place_in;
use lifeline_node::mirror::BETWEEN_CHECKS;
use lifeline_policy::Source;
use lifeline_problem::Problem;
use lifeline_proxy::status::Status;
use lifeline_terminal::exit::Error;
use tracing::warn;

use super::blocking::off_thread;
use super::listeners::{Bound, OnClaim, WantedAddresses};
use crate::config::{Config, Flags};
use crate::last_good::LastGood;

/// A config with its sockets, ready to be put in force.
pub(super) struct Candidate {
    pub(super) config: Config,
    pub(super) bound: Bound,
    /// Why it is not the file's.
    pub(super) problem: Option<Problem>,
}

pub(super) struct ConfigInForce {
    flags: Flags,
    /// Of the config in force.
    text: String,
    last_good: Option<LastGood>,
}

impl ConfigInForce {
    /// This blocks.
    pub(super) fn at_start(
        flags: Flags,
        held: &WantedAddresses,
    ) -> Result<(ConfigInForce, Candidate), Error> {
        let last_good = LastGood::of_this_service();
        let on_claim = match last_good {
            Some(_) => OnClaim::MoveAside,
            None => OnClaim::FailUnlessDialled,
        };
        let fallback = last_good.as_ref().and_then(|kept| kept.text.clone());
        let try_out = |text| prepare(&flags, text, held, on_claim);
        let (text, candidate) = match flags.read().and_then(try_out) {
            Ok(prepared) => prepared,
            Err(error) => {
                let Some(Ok((text, mut candidate))) = fallback.map(try_out) else {
                    return Err(error);
                };
                candidate.problem = Some(refused(&error.problem));
                (text, candidate)
            }
        };
        let settings = ConfigInForce {
            flags,
            text,
            last_good,
        };
        Ok((settings, candidate))
    }

    /// It binds nothing, since the last binary has handed over the sockets for this very text.
    pub(super) fn resume(
        flags: Flags,
        text: String,
        held: &WantedAddresses,
    ) -> Result<(ConfigInForce, Candidate), Error> {
        let (text, candidate) = prepare(&flags, text, held, OnClaim::MoveAside)?;
        let last_good = LastGood::of_this_service();
        Ok((
            ConfigInForce {
                flags,
                text,
                last_good,
            },
            candidate,
        ))
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) async fn reload(&mut self, held: WantedAddresses) -> Result<Candidate, Problem> {
        let flags = self.flags.clone();
        let prepared = off_thread(move || {
            // A config that only root may read comes by way of the mirror, which lags.
            let path = flags.path();
            if let Some(folder) = flags.given.host().mirror
                && (place_in(&folder, path).exists()
                    || File::open(path).is_err_and(|error| error.kind() != ErrorKind::NotFound))
            {
                std::thread::sleep(2 * BETWEEN_CHECKS);
            }
            prepare(&flags, flags.read()?, &held, OnClaim::Fail)
        });
        let (text, candidate) = prepared.await.map_err(|error| refused(&error.problem))?;
        self.text = text;
        Ok(candidate)
    }

    /// Saves the config as the one to fall back on, once it has been seen to work.
    pub(super) async fn keep_if_it_works(&mut self, status: &Status) {
        let Some(last_good) = &mut self.last_good else {
            return;
        };
        let is_kept = last_good.text.as_ref() == Some(&self.text);
        if !is_kept && (leads_to_a_master(status) || last_good.text.is_none()) {
            last_good.text = Some(self.text.clone());
            let copy = last_good.clone();
            if let Err(error) = off_thread(move || copy.save()).await {
                warn!(%error, "cannot keep a copy of the config, so a later typo in it may stop a start");
            }
        }
    }
}

fn prepare(
    flags: &Flags,
    text: String,
    held: &WantedAddresses,
    on_claim: OnClaim,
) -> Result<(String, Candidate), Error> {
    let config = flags.over_text(&text)?;
    let bound = held.bind(&config, on_claim)?;
    let problem = None;
    Ok((
        text,
        Candidate {
            config,
            bound,
            problem,
        },
    ))
}

fn refused(problem: &Problem) -> Problem {
    problem
        .clone()
        .about("running on the last config that worked")
}

/// Backends that an earlier config found are kept while a lookup fails, and so prove nothing.
fn leads_to_a_master(status: &Status) -> bool {
    let sources = status.sources.iter();
    let upstreams = sources.filter(|each| matches!(each.source, Source::Upstream(_)));
    let listed: Vec<_> = upstreams.flat_map(|each| &each.history.addresses).collect();
    let mut backends = status.backends.iter().map(|backend| &backend.view);
    backends.any(|backend| backend.usable && listed.contains(&&backend.address))
}

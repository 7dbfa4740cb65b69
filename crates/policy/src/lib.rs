//! Every decision that kube-lifeline makes, with no sockets, clock or global randomness.
//!
//! [`Pool`] takes [`Event`]s and the time, and returns [`Action`]s and its next deadline. What a
//! single connection decides for itself is in [`Dial`], [`Greeting`] and [`Drain`].
//!
//! A verdict is never stored. `recorder` alone writes a backend's `observations`, `assess` derives
//! the verdict from them, and `rules` says what that verdict does. To add one, name it in
//! `verdict`, find it in `assess`, and give it a row in `rules`.

mod action;
mod announcements;
mod assess;
mod backend;
mod budget;
mod client;
mod connections;
mod drain;
mod drain_list;
mod event;
mod evictions;
mod excuses;
mod failure;
mod fence;
mod gauges;
mod loss;
mod membership;
mod monitor;
mod nearness;
mod observations;
mod planner;
mod pool;
mod probation;
mod probe;
mod reachability;
mod recorder;
mod retention;
mod roster;
mod round_trip;
mod routes;
mod rules;
mod schedule;
mod settings;
mod source;
mod time;
mod traffic;
mod verdict;
mod withdrawals;
mod witness;

pub use action::{Action, Cut, Draining, FenceOrders, Manner, Moved, Note, Rejection};
pub use backend::BackendView;
pub use client::{
    Dial, DialStep, Greeting, GreetingStep, Hello, MOST_QUEUED, Queue, Shares, Tenant,
    counted_bytes, queues_to_shed,
};
pub use drain::Drain;
pub use drain_list::{DrainList, DrainListError};
pub use event::{ConnectionId, Event, HandshakeEnd, ProbeCredentials};
pub use failure::{CertificateFault, Check, ConnectFailure, ProbeFailure};
pub use gauges::{Gauges, Outstanding, Protocol, ServingCertificate, SocketState};
pub use membership::BackendKind;
pub use pool::{Known, Pool};
pub use probe::{Outcome, Probe, SynOutcome};
pub use routes::{Route, Routes};
pub use settings::{Keepalive, MAX_BACKENDS, Prefer, Settings, Switch, Timings};
pub use source::{Answer, Source, is_placeholder};
pub use time::Time;
pub use traffic::{Exchanges, Traffic};
pub use verdict::{Cause, Evidence, Verdict};

/// The address of a numbered backend, for the unit tests.
#[cfg(test)]
fn test_address(number: u16) -> std::net::SocketAddr {
    ([192, 0, 2, 1], number).into()
}

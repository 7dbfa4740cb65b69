//! Every decision that kube-lifeline makes, with no sockets, clock or global randomness.
//!
//! [`Pool`] takes [`Event`]s and the time, and returns [`Action`]s and its next deadline. What a single connection
//! decides for itself is in [`Dial`], [`Routes`] and [`Handshakes`].

mod dial;
mod flow;
mod handshake;
mod health;
mod hunt;
mod listing;
mod message;
mod pool;
mod routes;
mod settings;
mod time;
mod verdict;

pub use dial::{Dial, DialStep, PATIENCE};
pub use handshake::{Handshakes, Hello};
pub use listing::{Answer, Source, is_placeholder};
pub use message::{Action, ConnectionId, Cut, Event, Gauges, Knock, Note, Outcome, Outstanding, Socket};
pub use pool::{BackendView, Pool};
pub use routes::{Route, Routes};
pub use settings::{KEEPALIVE, Keepalive, MAX_BACKENDS, PATIENT_KEEPALIVE, Prefer, Settings, Timings};
pub use time::Time;
pub use verdict::{Cause, Verdict};

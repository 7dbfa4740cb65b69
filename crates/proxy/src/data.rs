//! The path of a client's bytes: accept, dial, greet, relay.
//!
//! It knows the control loop only as a channel for [`Notice`]s, and a [`Snapshot`] to read.

mod accept;
mod adopt;
mod clients;
mod connection;
mod dial;
mod flow;
mod greeting;
mod path;
mod queues;
mod relay;
mod resources;
mod snapshot;

pub(crate) use accept::accept;
pub(crate) use adopt::adopt;
pub(crate) use flow::{Flow, Notice};
pub(crate) use path::DataPath;
pub(crate) use snapshot::Snapshot;

//! The path of a client's bytes: accept, dial, greet, relay.

mod accept;
mod budget;
mod connection;
mod dial;
mod flow;
mod greeting;
mod relay;

pub(crate) use accept::accept;
pub(crate) use budget::Budget;
pub(crate) use connection::Closed;
pub(crate) use flow::Flow;

//! Carries out the policy's decisions: resolves, probes, dials, relays and cuts.
//!
//! `control` owns the policy, and `data` moves the clients' bytes. Both run on one thread, inside
//! a [`tokio::runtime::LocalRuntime`]. That thread never touches a disk: `files` and `saved` do.

mod carried;
mod clock;
mod closed;
mod control;
mod data;
mod files;
mod metrics;
mod options;
mod peer;
mod saved;
pub mod status;
mod sys;
pub mod task;

pub use carried::Carried;
pub use control::{Beginning, Control, Handle};
pub use options::Options;
pub use sys::{exec, inherit, unblock_signals};

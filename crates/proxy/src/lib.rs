//! Carries out the policy's decisions: resolves, probes, dials, relays and cuts.
//!
//! Everything runs on one thread, inside a [`tokio::runtime::LocalRuntime`].

pub mod api;
mod control;
mod data;
pub mod discovery;
pub mod input;
mod meters;
mod shared;
pub mod status;
mod sys;
mod task;

pub use control::{Control, Handle, Options};
pub use sys::inherit_listener;
pub use task::Task;

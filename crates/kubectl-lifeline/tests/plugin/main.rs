//! The real plugin against a stand-in apiserver and stand-in nodes.
#![expect(
    clippy::unwrap_used,
    reason = "a helper that fails should fail its test"
)]

mod drain;
mod kubeconfig;
mod stand_in;
mod status;
mod wait;

//! Reads and writes a host's files as people save them, and within limits. All of it blocks.

pub mod file;
mod host;
mod stamps;
pub mod yaml;

pub use host::{Host, MIRROR_VARIABLE, place_in};
pub use stamps::Stamps;

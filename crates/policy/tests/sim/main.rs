//! The real policy on simulated time, against simulated masters, packets and clients.

mod balance;
mod cases;
mod client;
mod discovery;
mod fleet;
mod node;
mod promises;
mod properties;
mod wire;
mod world;

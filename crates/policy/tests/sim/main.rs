//! The real policy on simulated time, against simulated masters, packets and clients.

mod announcements;
mod balance;
mod blame;
mod cases;
mod client;
mod discovery;
mod drains;
mod fence;
mod fleet;
mod gray;
mod invariants;
mod links;
mod loss;
mod master;
mod node;
mod pods;
mod probes;
mod promises;
mod properties;
mod set_ups;
mod twins;
mod upgrade;
mod wire;
mod world;

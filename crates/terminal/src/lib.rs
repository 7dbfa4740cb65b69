//! What the node's command and the operator's have in common at a terminal.

pub mod exit;
pub mod manual;
pub mod screen;

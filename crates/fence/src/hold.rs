//! Makes clients of a port on loopback wait while one listener gives way to another. A client whose
//! SYN gets no answer sends it again, where one that is refused fails.

use std::io;

use netlink_bindings::nftables::MetaKeys;
use netlink_socket2::NetlinkSocket;

use crate::batch::{Batch, Ending};
use crate::expression::Expression;
use crate::rules::{
    Chain, DESTINATION_PORT, FIRST, FLAGS, Hook, Kind, SEQUENCE, SOURCE_PORT, is_tcp, tcp_has,
};
use crate::segment::{ACK, RST, SYN};

/// The same in every network namespace.
const LOOPBACK_INDEX: u32 = 1;

/// It lasts until it is dropped, or its process dies.
pub struct Hold {
    _owner: NetlinkSocket,
}

impl Hold {
    /// No new connection reaches the port.
    pub fn all(port: u16) -> io::Result<Hold> {
        let is_syn = [
            tcp_has(DESTINATION_PORT, &port.to_be_bytes()),
            tcp_has(FLAGS, &[SYN]),
        ];
        Hold::dropping(c"kube-lifeline-hold-all", is_syn.concat())
    }

    /// Only the connections that find no listener wait.
    pub fn refused(port: u16) -> io::Result<Hold> {
        let is_refusal = [
            tcp_has(SOURCE_PORT, &port.to_be_bytes()),
            tcp_has(FLAGS, &[RST | ACK]),
            tcp_has(SEQUENCE, &[0; 4]),
        ];
        Hold::dropping(c"kube-lifeline-hold-refused", is_refusal.concat())
    }

    fn dropping(table: &'static std::ffi::CStr, segments: Vec<Expression>) -> io::Result<Hold> {
        let is_on_loopback = vec![
            Expression::Meta(MetaKeys::Oif),
            Expression::Equals(LOOPBACK_INDEX.to_ne_bytes().into()),
        ];
        let mut socket = NetlinkSocket::new();
        let mut batch = Batch::begin(&mut socket, table);
        batch.add_table();
        batch.add_chain(&Chain {
            name: c"hold",
            hook: Some(Hook {
                kind: Kind::Filter,
                number: libc::NF_INET_LOCAL_OUT,
                priority: FIRST,
            }),
            rules: vec![[is_on_loopback, is_tcp(), segments, vec![Expression::Drop]].concat()],
        });
        batch.send(Ending::Commit)?;
        Ok(Hold { _owner: socket })
    }
}

//! The messages of one nftables transaction.

use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;

use netlink_bindings::nftables::{Chained, Nfgenmsg, SetFlags, TableFlags};
use netlink_socket2::NetlinkSocket;

use crate::attribute::{self, SET_TIMEOUT};
use crate::elements::in_registers;
use crate::rules::{Chain, Kind, Set, Shape};

/// More than any one transaction has.
const MOST_MESSAGES: u32 = 256;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Commit,
    /// The kernel checks every message, and then takes them all back.
    Abort,
}

pub(crate) struct Batch<'a> {
    socket: &'a mut NetlinkSocket,
    messages: Chained<'static>,
    table: &'static CStr,
    /// Each new set needs a number of its own.
    sets: u32,
}

impl<'a> Batch<'a> {
    pub(crate) fn begin(socket: &'a mut NetlinkSocket, table: &'static CStr) -> Batch<'a> {
        let mut messages = Chained::new(socket.reserve_seq(MOST_MESSAGES));
        messages.request().op_batch_begin_do(&subsystem());
        Batch {
            socket,
            messages,
            table,
            sets: 0,
        }
    }

    pub(crate) fn send(mut self, ending: Ending) -> io::Result<()> {
        if ending == Ending::Commit {
            self.messages.request().op_batch_end_do(&subsystem());
        }
        let messages = self.messages.finalize();
        Ok(self.socket.request_chained(&messages)?.recv_all()?)
    }

    /// It belongs to the socket, and goes when that closes.
    pub(crate) fn add_table(&mut self) {
        self.messages
            .request()
            .set_create()
            .set_excl()
            .op_newtable_do(&inet())
            .encode()
            .push_name(self.table)
            .push_flags(TableFlags::Owner as u32);
    }

    pub(crate) fn add_set(&mut self, set: &Set) {
        self.sets += 1;
        let mut request = self.messages.request().set_create().op_newset_do(&inet());
        let head = request
            .encode()
            .push_table(self.table)
            .push_name(set.name)
            .push_id(self.sets)
            .push_key_type(set.key_type)
            .push_key_len(set.key_length);
        match set.shape {
            Shape::Plain => head,
            Shape::Map => head
                .push_flags(SetFlags::Map as u32)
                .push_data_type(set.key_type)
                .push_data_len(set.key_length),
            Shape::Dynamic { timeout, most } => {
                let milliseconds = timeout.as_millis() as u64;
                attribute::push(head, SET_TIMEOUT, &milliseconds.to_be_bytes())
                    .push_flags(SetFlags::Timeout as u32 | SetFlags::Eval as u32)
                    .nested_desc()
                    .push_size(most)
                    .end_nested()
            }
        };
    }

    pub(crate) fn add_chain(&mut self, chain: &Chain) {
        {
            let mut request = self.messages.request().set_create().op_newchain_do(&inet());
            let head = request.encode().push_table(self.table);
            let head = head.push_name(chain.name);
            if let Some(hook) = chain.hook {
                let kind = match hook.kind {
                    Kind::Filter => c"filter",
                    Kind::Nat => c"nat",
                };
                head.push_type(kind)
                    .nested_hook()
                    .push_num(hook.number as u32)
                    .push_priority(hook.priority);
            }
        }
        for rule in &chain.rules {
            let request = self.messages.request().set_create().set_append();
            let mut request = request.op_newrule_do(&inet());
            let head = request.encode().push_table(self.table);
            let mut list = head.push_chain(chain.name).nested_expressions();
            for expression in rule {
                list = expression.encode(list.nested_elem());
            }
        }
    }

    pub(crate) fn flush(&mut self, set: &CStr) {
        let mut request = self.messages.request().op_delsetelem_do(&inet());
        request.encode().push_table(self.table).push_set(set);
    }

    pub(crate) fn add_element(&mut self, set: &CStr, key: SocketAddr, value: Option<SocketAddr>) {
        let request = self.messages.request().set_create();
        let mut request = request.op_newsetelem_do(&inet());
        let element = request
            .encode()
            .push_table(self.table)
            .push_set(set)
            .nested_elements()
            .nested_elem()
            .nested_key()
            .push_value(&in_registers(key))
            .end_nested();
        if let Some(value) = value {
            element.nested_data().push_value(&in_registers(value));
        }
    }
}

pub(crate) fn inet() -> Nfgenmsg {
    Nfgenmsg {
        nfgen_family: libc::NFPROTO_INET as u8,
        ..Nfgenmsg::new()
    }
}

fn subsystem() -> Nfgenmsg {
    let mut header = Nfgenmsg::new();
    header.set_res_id(libc::NFNL_SUBSYS_NFTABLES as u16);
    header
}

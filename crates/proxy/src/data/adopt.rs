//! Takes up the connections that the last binary has handed over.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::RawFd;
use std::rc::Rc;

use tokio::net::TcpStream;
use tracing::warn;

use super::connection::ClientConnection;
use super::flow::{Dialled, Flow};
use super::path::DataPath;
use crate::carried::{Bytes, CarriedConnection, CarriedFlow, Held};
use crate::sys;

pub(crate) fn adopt(path: &Rc<DataPath>, connections: Vec<CarriedConnection>) {
    for connection in connections {
        if let Err(error) = adopt_one(path, connection) {
            warn!(%error, "a connection is lost in the upgrade");
        }
    }
}

fn adopt_one(path: &Rc<DataPath>, carried: CarriedConnection) -> io::Result<()> {
    let client = Rc::new(stream(carried.client)?);
    let flow = carried.flow.map(|flow| adopt_flow(path, &client, flow));
    let hello = carried.hello.map(|bytes| bytes.0);
    ClientConnection::resume(path.clone(), client, hello, flow.transpose()?);
    Ok(())
}

fn adopt_flow(
    path: &DataPath,
    client: &Rc<TcpStream>,
    carried: CarriedFlow,
) -> io::Result<Rc<Flow>> {
    let dialled = Dialled {
        address: carried.address,
        stream: stream(carried.socket)?,
        link: path.snapshot.borrow().join(carried.address),
    };
    let flow = Flow::open(client.clone(), dialled, &path.notices);
    *flow.to_backend.borrow_mut() = carried.to_backend.map(in_memory).transpose()?;
    *flow.to_client.borrow_mut() = carried.to_client.map(in_memory).transpose()?;
    path.queues.list(&flow);
    Ok(flow)
}

/// It keeps its options, and still does not block.
fn stream(descriptor: RawFd) -> io::Result<TcpStream> {
    TcpStream::from_std(sys::inherit(descriptor)?.into())
}

fn in_memory(held: Held) -> io::Result<Box<Held>> {
    let Held::Pipe(pipe) = held else {
        return Ok(held.into());
    };
    // Its other end was closed by the `exec`.
    let mut bytes = Vec::new();
    File::from(sys::inherit(pipe)?).read_to_end(&mut bytes)?;
    Ok(Held::Bytes(Bytes(bytes)).into())
}

//! Moves bytes both ways, with half-close and backpressure. An idle connection holds no buffer.
//!
//! Bytes pass through one buffer that the whole thread shares, and only what a slow peer cannot
//! take yet is copied out of it. A flow that fills the buffer changes to `splice` until it slows
//! down.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use rustix::pipe::{SpliceFlags, splice};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::flow::Flow;
use super::path::DataPath;
use super::resources::Pipe;
use crate::carried::{Bytes, Held};
use crate::closed::Closed;

const BUFFER_SIZE: usize = 64 << 10;
/// The most that bulk flows move, all together, before the others are served again.
const TURN: usize = 1 << 20;
/// Below this, a copy is cheaper than two splices.
const TRICKLE: usize = 16 << 10;

thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; BUFFER_SIZE]));

pub(super) async fn relay(path: &DataPath, flow: &Rc<Flow>) -> Result<(), Closed> {
    let one_has_ended = Cell::new(false);
    // The backend's last words go out before a failed write to it ends the connection.
    tokio::select! {
        biased;
        result = Pump::new(path, flow, Direction::ToClient).run(&one_has_ended) => result,
        result = Pump::new(path, flow, Direction::ToBackend).run(&one_has_ended) => result,
    }
}

/// Waits for bytes, and lends them to `take` in the shared buffer. None is the end of the stream.
pub(super) fn read_with<T>(
    from: &TcpStream,
    mut take: impl FnMut(&[u8]) -> T,
) -> impl Future<Output = io::Result<T>> {
    poll_fn(move |cx| {
        loop {
            std::task::ready!(from.poll_read_ready(cx))?;
            let mut taken = None;
            let result = from.try_io(Interest::READABLE, || {
                BUFFER.with_borrow_mut(|buffer| {
                    let count = (&*SockRef::from(from)).read(buffer)?;
                    taken = Some(take(&buffer[..count]));
                    // A short read has emptied the socket. Saying so saves the call that would find
                    // that out.
                    if (1..buffer.len()).contains(&count) {
                        Err(ErrorKind::WouldBlock.into())
                    } else {
                        Ok(())
                    }
                })
            });
            match (taken, result) {
                (Some(taken), _) => return Ok(taken).into(),
                (None, Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                    return Err(error).into();
                }
                _ => {}
            }
        }
    })
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    ToBackend,
    ToClient,
}

#[derive(Clone, Copy, PartialEq)]
enum Pace {
    Bulk,
    Trickle,
}

/// One direction of a connection.
#[derive(Clone, Copy)]
pub(super) struct Pump<'a> {
    path: &'a DataPath,
    flow: &'a Rc<Flow>,
    direction: Direction,
}

impl<'a> Pump<'a> {
    pub(super) fn new(path: &'a DataPath, flow: &'a Rc<Flow>, direction: Direction) -> Pump<'a> {
        Pump {
            path,
            flow,
            direction,
        }
    }

    fn source(self) -> &'a TcpStream {
        match self.direction {
            Direction::ToBackend => &self.flow.client,
            Direction::ToClient => &self.flow.backend,
        }
    }

    fn sink(self) -> &'a TcpStream {
        match self.direction {
            Direction::ToBackend => &self.flow.backend,
            Direction::ToClient => &self.flow.client,
        }
    }

    fn held(self) -> &'a RefCell<Option<Box<Held>>> {
        match self.direction {
            Direction::ToBackend => &self.flow.to_backend,
            Direction::ToClient => &self.flow.to_client,
        }
    }

    fn read_failed(self, error: io::Error) -> Closed {
        match self.direction {
            Direction::ToBackend => Closed::ClientReset,
            Direction::ToClient => Closed::by_backend(&error),
        }
    }

    fn write_failed(self, error: io::Error) -> Closed {
        match self.direction {
            Direction::ToBackend => Closed::by_backend(&error),
            Direction::ToClient => Closed::ClientReset,
        }
    }

    pub(super) fn count(self, bytes: usize) {
        self.path.queues.note_relayed(self.flow, bytes);
        match self.direction {
            Direction::ToBackend => {
                self.path.metrics.bytes_to_backend.inc_by(bytes as u64);
                self.flow.note_sent(bytes);
            }
            Direction::ToClient => {
                self.path.metrics.bytes_to_client.inc_by(bytes as u64);
                self.flow.note_received(bytes);
            }
        }
    }

    /// Returns once both directions have ended, or on an error.
    async fn run(self, one_has_ended: &Cell<bool>) -> Result<(), Closed> {
        // Only after an upgrade.
        if self.held().borrow().is_some() {
            Box::pin(self.flush()).await?;
        }
        loop {
            let read = read_with(self.source(), move |chunk| (chunk.len(), self.offer(chunk)));
            let (count, rest) = read.await.map_err(|error| self.read_failed(error))?;
            if count == 0 {
                break;
            }
            self.count(count);
            let rest = rest?;
            let pace = if count == BUFFER_SIZE {
                Pace::Bulk
            } else {
                Pace::Trickle
            };
            if !rest.is_empty() || pace == Pace::Bulk {
                // Boxed, like the wait below, to keep an idle connection's future small.
                Box::pin(self.catch_up(rest, pace)).await?;
            }
        }
        if one_has_ended.replace(true) {
            return Ok(());
        }
        // If this fails the sink is dead, which the other direction is about to find.
        _ = SockRef::from(self.sink()).shutdown(Shutdown::Write);
        if self.direction == Direction::ToBackend {
            // The FIN must be acknowledged like any write.
            self.flow.note_sent(0);
        }
        Err(Box::pin(self.source_fails()).await)
    }

    /// Writes what the sink takes at once, and gives a copy of the rest.
    fn offer(self, chunk: &[u8]) -> Result<Vec<u8>, Closed> {
        if chunk.is_empty() {
            return Ok(Vec::new());
        }
        match self.sink().try_write(chunk) {
            Ok(written) => Ok(chunk[written..].to_vec()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(chunk.to_vec()),
            Err(error) => Err(self.write_failed(error)),
        }
    }

    /// The slow paths: a peer that is not reading, and bulk.
    async fn catch_up(self, rest: Vec<u8>, mut pace: Pace) -> Result<(), Closed> {
        self.write_all(rest).await?;
        let resources = &self.path.resources;
        while pace == Pace::Bulk {
            self.source()
                .readable()
                .await
                .map_err(|error| self.read_failed(error))?;
            resources.next_turn().await;
            let Some(pipe) = resources.take_pipe(TURN) else {
                break;
            };
            pace = self.splice_through(&pipe).await?;
            resources.return_pipe(pipe);
        }
        Ok(())
    }

    /// Takes one turn and leaves the pipe empty. The end of the stream counts as a trickle.
    async fn splice_through(self, pipe: &Pipe) -> Result<Pace, Closed> {
        let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
        let fill = || Ok(splice(self.source(), None, &pipe.write, None, TURN, flags)?);
        let count = match self.source().try_io(Interest::READABLE, fill) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Pace::Bulk),
            Err(error) => return Err(self.read_failed(error)),
        };
        self.count(count);
        let drain = |left| Ok(splice(&pipe.read, None, self.sink(), None, left, flags)?);
        self.held()
            .replace(Some(Held::Pipe(pipe.read.as_raw_fd()).into()));
        self.push(count, |left| {
            self.sink().try_io(Interest::WRITABLE, || drain(left))
        })
        .await?;
        self.held().take();
        Ok(if count >= TRICKLE {
            Pace::Bulk
        } else {
            Pace::Trickle
        })
    }

    pub(super) async fn write_all(self, bytes: Vec<u8>) -> Result<(), Closed> {
        if !bytes.is_empty() {
            self.held().replace(Some(Held::Bytes(Bytes(bytes)).into()));
        }
        self.flush().await
    }

    /// Writes the bytes that are held.
    pub(super) async fn flush(self) -> Result<(), Closed> {
        let length = self.with_held_bytes(|bytes| bytes.len());
        let write = |bytes: &mut Vec<u8>| {
            let written = self.sink().try_write(bytes)?;
            bytes.drain(..written);
            Ok(written)
        };
        self.push(length, |_| self.with_held_bytes(write)).await?;
        self.held().take();
        Ok(())
    }

    fn with_held_bytes<T>(self, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        match self.held().borrow_mut().as_deref_mut() {
            Some(Held::Bytes(Bytes(bytes))) => work(bytes),
            _ => work(&mut Vec::new()),
        }
    }

    /// Calls `write` with the number of bytes left, until there are none.
    async fn push(
        self,
        mut left: usize,
        write: impl Fn(usize) -> io::Result<usize>,
    ) -> Result<(), Closed> {
        while left > 0 {
            match write(left) {
                Ok(written) => left -= written,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.until_writable().await?
                }
                Err(error) => return Err(self.write_failed(error)),
            }
        }
        Ok(())
    }

    async fn until_writable(self) -> Result<(), Closed> {
        let waits_for_client = self.direction == Direction::ToClient;
        if waits_for_client {
            self.flow.backlog.set(true);
        }
        tokio::select! {
            biased;
            ready = self.sink().writable() => ready.map_err(|error| self.write_failed(error))?,
            closed = self.source_fails() => return Err(closed),
        }
        if waits_for_client {
            self.flow.backlog.set(false);
        }
        Ok(())
    }

    /// Notices a reset of the source while nothing is reading from it.
    async fn source_fails(self) -> Closed {
        _ = self.source().ready(Interest::ERROR).await;
        let error = self.source().take_error().ok().flatten();
        self.read_failed(error.unwrap_or(ErrorKind::ConnectionReset.into()))
    }
}

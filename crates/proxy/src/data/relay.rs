//! Moves bytes both ways, with half-close and backpressure. An idle connection holds no buffer.
//!
//! Bytes pass through one buffer that the whole thread shares, and only what a slow peer cannot take yet is copied out
//! of it. A flow that fills the buffer changes to `splice` until it slows down.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;

use rustix::pipe::{SpliceFlags, splice};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::Closed;
use super::budget::Pipe;
use super::flow::Lease;

const BUFFER_SIZE: usize = 64 << 10;
/// The most that bulk flows move, all together, before the others are served again.
const TURN: usize = 1 << 20;
/// Below this, a copy is cheaper than two splices.
const TRICKLE: usize = 16 << 10;

thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; BUFFER_SIZE]));

pub(super) async fn relay(lease: &Lease) -> Result<(), Closed> {
    let one_has_ended = Cell::new(false);
    // The backend's last words go out before a failed write to it ends the connection.
    tokio::select! {
        biased;
        result = Pump { lease, upward: false }.run(&one_has_ended) => result,
        result = Pump::upward(lease).run(&one_has_ended) => result,
    }
}

/// Waits for bytes and adds them to `bytes`. Zero is the end of the stream.
pub(super) async fn read_into(from: &TcpStream, bytes: &mut Vec<u8>) -> io::Result<usize> {
    read_with(from, |chunk| {
        bytes.extend_from_slice(chunk);
        chunk.len()
    })
    .await
}

/// Waits for bytes, and lends them to `take` in the shared buffer.
fn read_with<T>(from: &TcpStream, mut take: impl FnMut(&[u8]) -> T) -> impl Future<Output = io::Result<T>> {
    poll_fn(move |cx| {
        loop {
            std::task::ready!(from.poll_read_ready(cx))?;
            let mut taken = None;
            let result = from.try_io(Interest::READABLE, || {
                BUFFER.with_borrow_mut(|buffer| {
                    let count = (&*SockRef::from(from)).read(buffer)?;
                    taken = Some(take(&buffer[..count]));
                    // A short read has emptied the socket. Saying so saves the call that would find that out.
                    if (1..buffer.len()).contains(&count) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
                })
            });
            match (taken, result) {
                (Some(taken), _) => return Ok(taken).into(),
                (None, Err(error)) if error.kind() != ErrorKind::WouldBlock => return Err(error).into(),
                _ => {}
            }
        }
    })
}

/// One direction of a connection.
#[derive(Clone, Copy)]
pub(super) struct Pump<'a> {
    lease: &'a Lease,
    upward: bool,
}

impl<'a> Pump<'a> {
    pub(super) fn upward(lease: &'a Lease) -> Pump<'a> {
        Pump { lease, upward: true }
    }

    fn source(self) -> &'a TcpStream {
        if self.upward { &self.lease.client } else { &self.lease.backend }
    }

    fn sink(self) -> &'a TcpStream {
        if self.upward { &self.lease.backend } else { &self.lease.client }
    }

    fn read_failed(self, error: io::Error) -> Closed {
        if self.upward { Closed::ClientReset } else { Closed::by_backend(&error) }
    }

    fn write_failed(self, error: io::Error) -> Closed {
        Pump { upward: !self.upward, ..self }.read_failed(error)
    }

    fn note(self, bytes: usize) {
        if self.upward { self.lease.note_sent(bytes) } else { self.lease.note_received(bytes) }
    }

    /// Returns once both directions have ended, or on an error.
    async fn run(self, one_has_ended: &Cell<bool>) -> Result<(), Closed> {
        loop {
            let forward = move |chunk: &[u8]| match chunk {
                [] => (0, Ok(Vec::new())),
                _ => match self.sink().try_write(chunk) {
                    Ok(written) => (chunk.len(), Ok(chunk[written..].to_vec())),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => (chunk.len(), Ok(chunk.to_vec())),
                    Err(error) => (chunk.len(), Err(self.write_failed(error))),
                },
            };
            let (count, rest) = read_with(self.source(), forward).await.map_err(|error| self.read_failed(error))?;
            if count == 0 {
                break;
            }
            self.note(count);
            let rest = rest?;
            if !rest.is_empty() || count == BUFFER_SIZE {
                Box::pin(self.catch_up(rest, count == BUFFER_SIZE)).await?;
            }
        }
        if one_has_ended.replace(true) {
            return Ok(());
        }
        // If this fails the sink is dead, which the other direction is about to find.
        _ = SockRef::from(self.sink()).shutdown(Shutdown::Write);
        if self.upward {
            self.note(0);
        }
        Err(Box::pin(self.source_fails()).await)
    }

    /// The slow paths: a peer that is not reading, and bulk.
    async fn catch_up(self, rest: Vec<u8>, mut bulk: bool) -> Result<(), Closed> {
        self.write_all(&rest).await?;
        drop(rest);
        let budget = &self.lease.shared.budget;
        while bulk {
            self.source().readable().await.map_err(|error| self.read_failed(error))?;
            budget.next_turn().await;
            let Some(pipe) = budget.take_pipe(TURN) else { break };
            bulk = self.splice_through(&pipe).await?;
            budget.return_pipe(pipe);
        }
        Ok(())
    }

    /// Takes one turn and leaves the pipe empty. False once the flow has slowed to a trickle, or ended.
    async fn splice_through(self, pipe: &Pipe) -> Result<bool, Closed> {
        let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
        let fill = || Ok(splice(self.source(), None, &pipe.write, None, TURN, flags)?);
        let count = match self.source().try_io(Interest::READABLE, fill) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
            Err(error) => return Err(self.read_failed(error)),
        };
        self.note(count);
        let drain = |left| Ok(splice(&pipe.read, None, self.sink(), None, left, flags)?);
        self.push(count, |left| self.sink().try_io(Interest::WRITABLE, || drain(left))).await?;
        Ok(count >= TRICKLE)
    }

    pub(super) async fn write_all(self, bytes: &[u8]) -> Result<(), Closed> {
        self.push(bytes.len(), |left| self.sink().try_write(&bytes[bytes.len() - left..])).await
    }

    /// Calls `write` with the number of bytes left, until there are none.
    async fn push(self, mut left: usize, write: impl Fn(usize) -> io::Result<usize>) -> Result<(), Closed> {
        while left > 0 {
            match write(left) {
                Ok(written) => left -= written,
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.until_writable().await?,
                Err(error) => return Err(self.write_failed(error)),
            }
        }
        Ok(())
    }

    async fn until_writable(self) -> Result<(), Closed> {
        let backlog = |waiting| self.lease.backlog.update(|was| if self.upward { was } else { waiting });
        backlog(true);
        tokio::select! {
            biased;
            ready = self.sink().writable() => ready.map_err(|error| self.write_failed(error))?,
            closed = self.source_fails() => return Err(closed),
        }
        backlog(false);
        Ok(())
    }

    /// Notices a reset of the source while nothing is reading from it.
    async fn source_fails(self) -> Closed {
        _ = self.source().ready(Interest::ERROR).await;
        self.read_failed(self.source().take_error().ok().flatten().unwrap_or(ErrorKind::ConnectionReset.into()))
    }
}

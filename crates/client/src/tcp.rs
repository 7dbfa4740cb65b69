//! How a socket to an apiserver is opened, and the options that it gets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use lifeline_policy::Keepalive;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};

/// A fence lets a packet pass that has both of these, as one of any kube-lifeline on its node.
///
/// A packet mark would need the very capabilities that the proxy gives up. A process that copies
/// both gains nothing but the loss of its own protection.
pub const OWN_TTL: u8 = 99;
/// The kernel's queues treat it like the default, and a host's default TTL cannot bring it about.
pub const OWN_PRIORITY: u32 = 4;

pub async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    socket_for(address)?.connect(address).await
}

/// Sends a SYN, and answers the SYN-ACK with a reset when the stream is dropped. The peer's kernel
/// never completes the handshake, so its process has nothing to accept or to log.
pub async fn half_open(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = socket_for(address)?;
    // This holds the last ACK back. A kernel that lacks the option, such as a sandbox's, sends it.
    _ = SockRef::from(&socket).set_tcp_quickack(false);
    reset_on_close(&socket);
    socket.connect(address).await
}

fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket;
    if address.is_ipv4() {
        socket = TcpSocket::new_v4()?;
        SockRef::from(&socket).set_ttl_v4(OWN_TTL.into())?;
    } else {
        socket = TcpSocket::new_v6()?;
        SockRef::from(&socket).set_unicast_hops_v6(OWN_TTL.into())?;
    }
    // A kernel that lacks the option, such as a sandbox's, has no fence either.
    _ = SockRef::from(&socket).set_priority(OWN_PRIORITY);
    Ok(socket)
}

/// Sends small writes at once, and repeats a lost one at an even pace.
///
/// The 5 s of a dead flow then hold ten tries, where the usual doubling leaves five or six. The
/// kernel doubles all the same for a write of many packets, and for a light flow under BBR.
pub fn make_prompt(socket: &impl AsFd) -> io::Result<()> {
    let socket = SockRef::from(socket);
    // A kernel that lacks the option, such as a sandbox's, is only slower to retransmit.
    _ = socket.set_tcp_thin_linear_timeouts(true);
    socket.set_tcp_nodelay(true)
}

pub fn keep_alive(socket: &impl AsFd, keepalive: Keepalive) -> io::Result<()> {
    let keepalive = TcpKeepalive::new()
        .with_time(keepalive.idle)
        .with_interval(keepalive.interval)
        .with_retries(keepalive.count);
    SockRef::from(socket).set_tcp_keepalive(&keepalive)
}

/// Makes the close of this socket an RST.
pub fn reset_on_close(socket: &impl AsFd) {
    // This can only fail on a socket that is dead already.
    _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_half_open_connection_gives_the_listener_nothing_to_accept() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        drop(half_open(address).await.unwrap());
        let whole = connect(address).await.unwrap();
        let (_, first) = listener.accept().await.unwrap();
        assert_eq!(first, whole.local_addr().unwrap());
    }
}

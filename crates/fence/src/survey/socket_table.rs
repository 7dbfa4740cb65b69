//! The TCP sockets of a process's network namespace. Only `/proc` lists those of another one.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

const ESTABLISHED: &str = "01";
const SYN_SENT: &str = "02";
/// After its own FIN, a client may still be waiting for a reply.
const FIN_WAIT: [&str; 2] = ["04", "05"];
/// The kernel gives whole lines, up to a page. A shorter read is the last.
const FULL_READ: usize = 4096 - 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TableEntry {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    /// False while its SYN has had no answer.
    pub(crate) is_open: bool,
}

/// The two tables of one namespace.
pub(crate) struct SocketTables {
    pid: i32,
    /// Each name, with its number of sockets.
    sizes: [(&'static str, usize); 2],
}

impl SocketTables {
    pub(crate) fn beside(pid: i32) -> SocketTables {
        let size = |name| {
            let statistics = fs::read_to_string(format!("/proc/{pid}/net/{name}"));
            sockets_in_use(&statistics.unwrap_or_default()).unwrap_or(0)
        };
        let sizes = [("tcp", size("sockstat")), ("tcp6", size("sockstat6"))];
        SocketTables { pid, sizes }
    }

    pub(crate) fn size(&self) -> usize {
        self.sizes.iter().map(|(_, size)| size).sum()
    }

    /// Reads about `most` lines. Gives the number that it has read.
    pub(crate) fn visit(&self, most: usize, mut visit: impl FnMut(TableEntry)) -> usize {
        let mut lines = 0;
        // Reading even an empty table walks the whole machine's sockets, in 5 ms.
        for (name, _) in self.sizes.iter().filter(|(_, size)| *size > 0) {
            // The process may have ended.
            _ = for_each_line(&format!("/proc/{}/net/{name}", self.pid), |line| {
                parse(line).map(&mut visit);
                lines += 1;
                lines < most
            });
        }
        lines
    }
}

/// Until `visit` gives false. A read at the end, as `BufReader` makes, would start a second walk.
fn for_each_line(path: &str, mut visit: impl FnMut(&str) -> bool) -> io::Result<()> {
    let mut file = File::open(path)?;
    // The largest page that any kernel has, so that no line is split.
    let mut page = vec![0; 64 << 10];
    loop {
        let length = file.read(&mut page)?;
        let text = String::from_utf8_lossy(&page[..length]);
        if !text.lines().all(&mut visit) || length < FULL_READ {
            return Ok(());
        }
    }
}

/// From the text of `sockstat` or `sockstat6`.
pub(crate) fn sockets_in_use(statistics: &str) -> Option<usize> {
    let line = statistics.lines().find(|line| line.starts_with("TCP"))?;
    let count: u32 = line.split_whitespace().nth(2)?.parse().ok()?;
    Some(count as usize)
}

/// `None` too for a socket that waits for no peer.
pub(crate) fn parse(line: &str) -> Option<TableEntry> {
    let mut words = line.split_ascii_whitespace().skip(1);
    let (local, remote, state) = (words.next()?, words.next()?, words.next()?);
    let is_open = state == ESTABLISHED || FIN_WAIT.contains(&state);
    if !is_open && state != SYN_SENT {
        return None;
    }
    Some(TableEntry {
        local: end(local)?,
        remote: end(remote)?,
        is_open,
    })
}

/// An address is printed as numbers of 32 bits, each in this machine's byte order.
fn end(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let bits = u128::from_str_radix(ip, 16).ok()?;
    let words = [96, 64, 32, 0].map(|shift| ((bits >> shift) as u32).to_ne_bytes());
    let ip = match ip.len() {
        8 => IpAddr::from(words[3]),
        32 => IpAddr::from(<[u8; 16]>::try_from(words.as_flattened()).ok()?),
        _ => return None,
    };
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_line_gives_both_ends_for_ipv4_ipv6_and_ipv4_on_an_ipv6_socket() {
        let ends =
            |line| parse(line).map(|it| format!("{} {} {}", it.local, it.remote, it.is_open));
        assert_eq!(
            ends("   3: 0200F40A:9C40 0100600A:01BB 01 00000000:00000000").unwrap(),
            "10.244.0.2:40000 10.96.0.1:443 true"
        );
        let mapped =
            "0: 0000000000000000FFFF00000200F40A:9C40 0000000000000000FFFF00000100600A:01BB 02";
        assert_eq!(
            ends(mapped).unwrap(),
            "10.244.0.2:40000 10.96.0.1:443 false"
        );
        let six =
            "0: 440200FD000000000000000002000000:9C40 960000FD000000000000000001000000:01BB 05";
        assert_eq!(
            ends(six).unwrap(),
            "[fd00:244::2]:40000 [fd00:96::1]:443 true"
        );
        assert_eq!(ends("0: 0200F40A:9C40 0100600A:01BB 06"), None);
    }

    #[test]
    fn a_table_of_several_pages_is_read_to_its_end_or_to_the_limit() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let clients: Vec<_> = (0..100)
            .map(|_| TcpStream::connect(server).unwrap())
            .collect();
        let tables = SocketTables::beside(std::process::id() as i32);
        let mut found = std::collections::BTreeSet::new();
        tables.visit(usize::MAX, |each| {
            found.extend((each.remote == server).then_some(each.local))
        });
        assert_eq!(found.len(), clients.len());
        assert!(tables.visit(30, |_| {}) <= 31);
    }
}

//! The privileged process: it reads an order, carries it out, and reports.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read, Write};
use std::net::SocketAddr;

use rustix::process::{Signal, set_parent_process_death_signal};

use crate::message::{Counts, Fault, HelperReply, Order, code};
use crate::nudge::Nudger;
use crate::privileges::{Privileges, may_fence};
use crate::table::{Ending, Table};

/// Room for far more addresses than a control plane has.
const LONGEST_ORDER: u64 = 8 << 10;
/// One round with each of the first orders that name a backend. A nudge can be lost, and a kernel
/// answers only one in half a second.
const NUDGE_ROUNDS: u32 = 4;

/// Serves standard input until it ends. Packets sent with `exempt_ttl` are never rejected.
pub fn serve(exempt_ttl: u8) -> io::Result<()> {
    Privileges::Helper.keep_only()?;
    // The end of the input is not enough: this process may be stopped when the other is killed.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"lifeline-fence")?;

    let mut fence = None;
    let mut line = String::new();
    while io::stdin()
        .lock()
        .take(LONGEST_ORDER)
        .read_line(&mut line)?
        > 0
    {
        let order: Order = serde_json::from_str(&line)?;
        line.clear();
        let report = carry_out(&mut fence, &order, exempt_ttl);
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    }
    Ok(())
}

/// Whether this process could run a fence here. It changes nothing.
pub fn check(exempt_ttl: u8) -> Result<(), Fault> {
    if !may_fence() {
        return Err(Fault::NoCapability);
    }
    Fence::open(exempt_ttl, Ending::Abort).map(drop)
}

/// After a fault there is no table, and the next order makes a new one.
fn carry_out(slot: &mut Option<Fence>, order: &Order, exempt_ttl: u8) -> HelperReply {
    let mut fence = match slot.take() {
        Some(fence) => fence,
        None => Fence::open(exempt_ttl, Ending::Commit)?,
    };
    let counts = fence.follow(order).map_err(nftables)?;
    *slot = Some(fence);
    Ok(counts)
}

fn nftables(error: io::Error) -> Fault {
    Fault::Nftables(code(error))
}

struct Fence {
    table: Table,
    nudger: Nudger,
    /// For each backend that is dead now.
    rounds: BTreeMap<SocketAddr, u32>,
}

impl Fence {
    fn open(exempt_ttl: u8, ending: Ending) -> Result<Fence, Fault> {
        Ok(Fence {
            table: Table::create(exempt_ttl, ending).map_err(nftables)?,
            nudger: Nudger::start()?,
            rounds: BTreeMap::new(),
        })
    }

    fn follow(&mut self, order: &Order) -> io::Result<Counts> {
        let lifetime = order.time_left();
        if !lifetime.is_zero() {
            self.table.fill(&order.dead, order.detour, lifetime)?;
            self.nudge(&order.dead);
        }
        self.table.counts()
    }

    fn nudge(&mut self, dead: &[SocketAddr]) {
        self.rounds.retain(|backend, _| dead.contains(backend));
        let mut due = dead.to_vec();
        due.retain(|backend| self.rounds.get(backend) < Some(&NUDGE_ROUNDS));
        if !due.is_empty() && self.nudger.try_nudge(due.clone()) {
            for backend in due {
                *self.rounds.entry(backend).or_default() += 1;
            }
        }
    }
}

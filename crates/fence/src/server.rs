//! The privileged process: it reads an order, carries it out, and reports.

use std::io::{self, BufRead, Read, Write};

use netlink_socket2::NetlinkSocket;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::batch::Ending;
use crate::message::{Fault, HelperReply, HelperReport, Order, Signature, Targets, code};
use crate::privileges::{Privileges, may_fence};
use crate::raw::RawSockets;
use crate::table::{self, Table};
use crate::worker::Worker;

/// Room for far more addresses than a control plane has.
const LONGEST_ORDER: u64 = 32 << 10;

/// Serves standard input until it ends.
pub fn serve(own: Signature) -> io::Result<()> {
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
        let report = carry_out(&mut fence, &order, own);
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    }
    Ok(())
}

/// Whether this process could run a fence here. It changes nothing.
pub fn check(own: Signature) -> Result<(), Fault> {
    if !may_fence() {
        return Err(Fault::NoCapability);
    }
    Table::create(own, Ending::Abort).map_err(nftables)?;
    Fence::open(own).map(drop)
}

/// After a fault there is no table, and the next order makes a new one.
fn carry_out(slot: &mut Option<Fence>, order: &Order, own: Signature) -> HelperReply {
    let mut fence = match slot.take() {
        Some(fence) => fence,
        None => Fence::open(own)?,
    };
    let mut report = fence.follow(order).map_err(nftables)?;
    report.flows = fence.worker.count(&order.targets.counted);
    *slot = Some(fence);
    Ok(report)
}

fn nftables(error: io::Error) -> Fault {
    Fault::Nftables(code(error))
}

struct Fence {
    own: Signature,
    /// `None` while it stands by.
    table: Option<Table>,
    /// For reading the leases.
    netlink: NetlinkSocket,
    raw: RawSockets,
    worker: Worker,
}

impl Fence {
    fn open(own: Signature) -> Result<Fence, Fault> {
        let mut netlink = NetlinkSocket::new();
        // A kernel without nftables lacks the rest too, and that is the cause to name.
        table::leased(&mut netlink).map_err(nftables)?;
        Ok(Fence {
            own,
            table: None,
            netlink,
            raw: RawSockets::open().map_err(|error| Fault::RawSocket(code(error)))?,
            worker: Worker::start(own)?,
        })
    }

    fn follow(&mut self, order: &Order) -> io::Result<HelperReport> {
        let targets = &order.targets;
        let mut report = HelperReport::default();
        if self.must_stand_by()? {
            self.table = None;
            self.worker.follow(&Targets::default());
            report.stands_by = true;
            return Ok(report);
        }

        let table = match &mut self.table {
            Some(table) => table,
            none => none.insert(Table::create(self.own, Ending::Commit)?),
        };
        if !table.is_empty() {
            report.counts = table.counts()?;
            report.freed = table.freed()?;
        }
        // The sets come first, or the lease would revive what they held when it ran out.
        if !order.has_expired() {
            table.fill(targets)?;
        }
        // A commit can wait for seconds behind another program's, so the order's age is read now.
        if order.covers_a_lease() {
            if !targets.yields {
                self.raw.renew_lease(table.lease_port());
            }
            self.worker.follow(targets);
        }
        Ok(report)
    }

    /// Two fences could between them reject every master, so only the holder of a lease works. If
    /// two have taken one at the same moment, the first table wins.
    fn must_stand_by(&mut self) -> io::Result<bool> {
        let leased = table::leased(&mut self.netlink)?;
        let own = self.table.as_ref().map(Table::number);
        Ok(leased.first().is_some_and(|&first| Some(first) != own))
    }
}

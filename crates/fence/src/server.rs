//! The privileged process: it reads an order, carries it out, and reports.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use netlink_socket2::NetlinkSocket;
use rustix::process::set_parent_process_death_signal;

use crate::batch::Ending;
use crate::connect::ConnectProgram;
use crate::forger::Forger;
use crate::helper;
use crate::message::{
    DetourFault, Fault, HelperReply, HelperReport, Order, PodCover, Signature, Targets, code,
};
use crate::privileges::{self, may_fence};
use crate::raw::RawSockets;
use crate::survey::{self, Conventions, PodSurvey};
use crate::surveyor::Surveyor;
use crate::table::{self, Table};
use crate::tap::Tap;
use crate::worker::Worker;

/// Room for far more addresses than a control plane has.
const LONGEST_ORDER: u64 = 32 << 10;

/// Serves standard input until it ends.
pub fn serve(own: Signature, conventions: Conventions) -> io::Result<()> {
    privileges::become_helper()?;
    // A change of user would clear it.
    set_parent_process_death_signal(Some(helper::WAKE))?;
    rustix::thread::set_name(helper::NAME)?;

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
        let report = carry_out(&mut fence, &order, own, conventions);
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    }
    Ok(())
}

/// Whether this process could run a fence here. It changes nothing.
pub fn check(own: Signature, conventions: Conventions) -> Result<(), Fault> {
    if !may_fence() {
        return Err(Fault::NoCapability);
    }
    Table::create(own, Ending::Abort).map_err(nftables)?;
    Fence::open(own, conventions).map(drop)
}

/// What a fence could do for the pods that are here now. It changes nothing.
pub fn check_pods(
    service: SocketAddr,
    masters: &BTreeSet<SocketAddr>,
    conventions: Conventions,
) -> io::Result<PodCover> {
    Ok(survey::take(service, masters, None, conventions)?.cover)
}

/// After a fault there is no table, and the next order makes a new one.
fn carry_out(
    slot: &mut Option<Fence>,
    order: &Order,
    own: Signature,
    conventions: Conventions,
) -> HelperReply {
    let mut fence = match slot.take() {
        Some(fence) => fence,
        None => Fence::open(own, conventions)?,
    };
    let mut report = fence.follow(order).map_err(nftables)?;
    report.flows = fence.worker.count(&order.targets);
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
    /// For renewing the lease. Nudges can fill the forger's buffers.
    raw: RawSockets,
    worker: Worker,
    surveyor: Surveyor,
    tap: Tap,
    connect: Option<ConnectProgram>,
}

impl Fence {
    fn open(own: Signature, conventions: Conventions) -> Result<Fence, Fault> {
        let mut netlink = NetlinkSocket::new();
        // A kernel without nftables lacks the rest too, and that is the cause to name.
        table::leased(&mut netlink).map_err(nftables)?;
        let raw_socket = |error| Fault::RawSocket(code(error));
        let forger = Arc::new(Forger::open().map_err(raw_socket)?);
        let tap = Tap::new(forger.clone(), own);
        Ok(Fence {
            own,
            table: None,
            netlink,
            raw: RawSockets::open().map_err(raw_socket)?,
            worker: Worker::start(own, forger, tap.clone())?,
            surveyor: Surveyor::start(conventions)
                .map_err(|error| Fault::NotStarted(code(error)))?,
            tap,
            connect: None,
        })
    }

    fn follow(&mut self, order: &Order) -> io::Result<HelperReport> {
        let targets = &order.targets;
        let mut report = HelperReport::default();
        if self.must_stand_by()? {
            self.table = None;
            self.put_in_force(&Targets::default(), &mut PodSurvey::default());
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
            self.worker.redirect_misled(table.misled()?, targets);
        }
        self.tap.report(&mut report);
        report.counts.detoured += self.connect.as_mut().map_or(0, ConnectProgram::detoured);
        // The sets come first, or the lease would revive what they held when it ran out.
        if !order.has_expired() {
            table.fill(targets)?;
        }
        // A commit can wait for seconds behind another program's, so the order's age is read now.
        if order.covers_a_lease() {
            if !targets.yields {
                self.raw.renew_lease(table.lease_port());
            }
            self.surveyor.follow(targets);
            let latest = self.surveyor.latest.clone();
            let is_surveyed = latest.is_some();
            let mut survey = latest.unwrap_or_default();
            self.put_in_force(targets, &mut survey);
            report.cover = is_surveyed.then_some(survey.cover);
        }
        Ok(report)
    }

    /// All but the table. What fails is added to the survey, and the rest goes on.
    fn put_in_force(&mut self, targets: &Targets, survey: &mut PodSurvey) {
        if let Err(fault) = self.detour_connects(targets, survey) {
            survey.cover.detour_fault = Some(fault);
        }
        if let Err(error) = self.tap.follow(targets, &survey.hidden) {
            survey.cover.tap_fault = Some(code(error));
        }
        self.worker
            .follow(targets, &survey.hidden, self.surveyor.is_behind());
    }

    fn detour_connects(
        &mut self,
        targets: &Targets,
        survey: &PodSurvey,
    ) -> Result<(), DetourFault> {
        // It stays attached until the next one is, so that no `connect` slips between the two.
        let former = self.connect.take();
        let (Some(detour), Some(cgroup)) = (targets.detour, &survey.cgroup) else {
            return Ok(());
        };
        let program = match former {
            Some(program) if program.is_for(detour, cgroup) => program,
            _ => ConnectProgram::attach(detour, cgroup)?,
        };
        self.connect.insert(program).renew()
    }

    /// Two fences could between them reject every master, so only the holder of a lease works. If
    /// two have taken one at the same moment, the first table wins.
    fn must_stand_by(&mut self) -> io::Result<bool> {
        let leased = table::leased(&mut self.netlink)?;
        let own = self.table.as_ref().map(Table::number);
        Ok(leased.first().is_some_and(|&first| Some(first) != own))
    }
}

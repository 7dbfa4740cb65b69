//! The table's sets, chains and rules. Each rule's comment gives it as `nft` would, for IPv4.
//!
//! The rules never change. Only the sets do, and while all is well only the lease is in them.
//!
//! The lease also keeps a node to one fence: a helper stands by while another table's lease runs. Any
//! local user could hold a lock file, and a stopped process would keep it.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::time::Duration;

use netlink_bindings::nftables::{CtDirection, CtKeys, MetaKeys, PayloadBase};

use crate::expression::{Expression, Register};
use crate::message::{LEASE, Signature};
use crate::segment::{ACK, RST, SYN};

/// It holds `tcp` while the helper renews it. No rule acts on a flow without that.
pub(crate) const LEASE_SET: &CStr = c"lease";
pub(crate) const RESET_CHAIN: &CStr = c"reset-flow";

/// Before any rule of the host's can have changed the packet.
pub(crate) const FIRST: i32 = i32::MIN;
/// After conntrack has found the flow, and before NAT changes the packet.
const BEFORE_NAT: i32 = -140;
/// The first chain to translate a flow wins, and kube-proxy's are at -100 and 100.
const BEFORE_OTHER_DNAT: i32 = -110;
const BEFORE_OTHER_SNAT: i32 = 90;

/// It need only last from one chain to the next, and its port may soon be another process's.
const OWN_LASTS: Duration = Duration::from_millis(500);
/// The helper reads a set at least twice in that time.
const NOTE_LASTS: Duration = Duration::from_secs(3);

/// The numbers by which the `nft` program knows these types.
const PROTOCOL_TYPE: u32 = 12;
const PORT_TYPE: u32 = 13;

/// Offsets in a TCP header.
pub(crate) const SOURCE_PORT: u32 = 0;
pub(crate) const DESTINATION_PORT: u32 = 2;
pub(crate) const SEQUENCE: u32 = 4;
pub(crate) const FLAGS: u32 = 13;
const WINDOW: u32 = 14;

/// Of `ct state` and of `ct status`.
const ESTABLISHED: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;

/// All that differs between IPv4 and IPv6.
pub(crate) struct Family {
    pub(crate) number: u8,
    /// Of addresses and ports: those that flows are addressed to, and those that NAT leads to.
    pub(crate) rejected: &'static CStr,
    pub(crate) dead: &'static CStr,
    /// A map from one address and port to another.
    pub(crate) detour: &'static CStr,
    /// That map's keys. Only since Linux 6.5 can a rule use a map as a set.
    pub(crate) detoured: &'static CStr,
    /// The rules fill these three: with the flows of kube-lifeline's own, with the clients that they
    /// have reset, and with those whose SYN conntrack would send to a dead master.
    own: &'static CStr,
    pub(crate) freed: &'static CStr,
    pub(crate) misled: &'static CStr,
    address_length: u32,
    /// The number by which the `nft` program knows the address's type.
    address_type: u32,
    ttl_offset: u32,
    destination_offset: u32,
    source_key: CtKeys,
    destination_key: CtKeys,
}

pub(crate) const FAMILIES: [Family; 2] = [
    Family {
        number: libc::NFPROTO_IPV4 as u8,
        rejected: c"rejected4",
        dead: c"dead4",
        detour: c"detour4",
        detoured: c"detoured4",
        own: c"own4",
        freed: c"freed4",
        misled: c"misled4",
        address_length: 4,
        address_type: 7,
        ttl_offset: 8,
        destination_offset: 16,
        source_key: CtKeys::SrcIp,
        destination_key: CtKeys::DstIp,
    },
    Family {
        number: libc::NFPROTO_IPV6 as u8,
        rejected: c"rejected6",
        dead: c"dead6",
        detour: c"detour6",
        detoured: c"detoured6",
        own: c"own6",
        freed: c"freed6",
        misled: c"misled6",
        address_length: 16,
        address_type: 8,
        ttl_offset: 7,
        destination_offset: 24,
        source_key: CtKeys::SrcIp6,
        destination_key: CtKeys::DstIp6,
    },
];

pub(crate) struct Set {
    pub(crate) name: &'static CStr,
    /// The kernel only keeps this for `nft list`, which packs each part's type into six bits.
    pub(crate) key_type: u32,
    /// Each part is padded to a whole register.
    pub(crate) key_length: u32,
    pub(crate) shape: Shape,
}

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Plain,
    /// Its values are like its keys.
    Map,
    /// Packets add its elements, each of which lasts this long.
    Dynamic {
        timeout: Duration,
        most: u32,
    },
}

pub(crate) fn sets() -> Vec<Set> {
    let dynamic = |timeout, most| Shape::Dynamic { timeout, most };
    let mut sets = vec![Set {
        name: LEASE_SET,
        key_type: PROTOCOL_TYPE,
        key_length: 1,
        // One that has run out counts towards the limit until the kernel has swept it up.
        shape: dynamic(LEASE, 16),
    }];
    for family in &FAMILIES {
        let (address_type, address_length) = (family.address_type, family.address_length);
        let of_endpoints = |name, shape| Set {
            name,
            key_type: address_type << 6 | PORT_TYPE,
            key_length: address_length + 4,
            shape,
        };
        sets.extend([
            of_endpoints(family.rejected, Shape::Plain),
            of_endpoints(family.dead, Shape::Plain),
            of_endpoints(family.detoured, Shape::Plain),
            of_endpoints(family.detour, Shape::Map),
            of_endpoints(family.own, dynamic(OWN_LASTS, 65_535)),
            Set {
                name: family.freed,
                key_type: (address_type << 6 | address_type) << 6 | PORT_TYPE,
                key_length: 2 * address_length + 4,
                shape: dynamic(NOTE_LASTS, 1024),
            },
            of_endpoints(family.misled, dynamic(NOTE_LASTS, 1024)),
        ]);
    }
    sets
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Filter,
    /// It sees only a flow's first packet.
    Nat,
}

pub(crate) struct Chain {
    pub(crate) name: &'static CStr,
    /// `None` for one that only other chains lead to.
    pub(crate) hook: Option<Hook>,
    pub(crate) rules: Vec<Rule>,
}

#[derive(Clone, Copy)]
pub(crate) struct Hook {
    pub(crate) kind: Kind,
    pub(crate) number: i32,
    pub(crate) priority: i32,
}

type Rule = Vec<Expression>;

/// A packet from port 0 to `lease_port` renews the lease.
pub(crate) fn chains(own: Signature, lease_port: u16) -> Vec<Chain> {
    use libc::{NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING};

    let each = |rule: &dyn Fn(&Family) -> Rule| FAMILIES.iter().map(rule).collect::<Vec<_>>();
    let hooked = |name, kind, number, priority, rules| Chain {
        name,
        hook: Some(Hook {
            kind,
            number,
            priority,
        }),
        rules,
    };
    let ours = [
        vec![renew_lease(lease_port), hide_nudges()],
        each(&|family| family.note_own(own)),
    ];
    let rejects = [
        each(&Family::reject_addressed),
        each(&Family::hold_misled),
        each(&Family::reject_translated),
        each(&Family::drop_refusal),
    ];
    let (ours, rejects) = (ours.concat(), rejects.concat());
    let host_rejects = [each(&Family::spare_own), rejects.clone()].concat();
    let reset = vec![Expression::Count, Expression::Reset];

    #[rustfmt::skip]
    let chains = vec![
        Chain { name: RESET_CHAIN, hook: None, rules: [each(&Family::note_freed), vec![reset]].concat() },
        hooked(c"own-packets",       Kind::Filter, NF_INET_LOCAL_OUT,    FIRST,             ours),
        hooked(c"reject-pods",       Kind::Filter, NF_INET_PRE_ROUTING,  BEFORE_NAT,        rejects),
        hooked(c"reject-host",       Kind::Filter, NF_INET_LOCAL_OUT,    BEFORE_NAT,        host_rejects),
        hooked(c"detour-pods",       Kind::Nat,    NF_INET_PRE_ROUTING,  BEFORE_OTHER_DNAT, each(&Family::detour)),
        hooked(c"detour-host",       Kind::Nat,    NF_INET_LOCAL_OUT,    BEFORE_OTHER_DNAT, each(&Family::detour)),
        hooked(c"masquerade-detour", Kind::Nat,    NF_INET_POST_ROUTING, BEFORE_OTHER_SNAT, each(&Family::masquerade)),
    ];
    chains
}

/// `meta l4proto tcp`.
pub(crate) fn is_tcp() -> Rule {
    vec![
        Expression::Meta(MetaKeys::L4Proto),
        Expression::Equals(vec![libc::IPPROTO_TCP as u8]),
    ]
}

/// `meta l4proto @lease`.
fn is_leased() -> Rule {
    vec![
        Expression::Meta(MetaKeys::L4Proto),
        Expression::InSet(LEASE_SET),
    ]
}

fn tcp_field(offset: u32, length: u32, into: Register) -> Expression {
    Expression::Payload {
        header: PayloadBase::TransportHeader,
        offset,
        length,
        into,
    }
}

pub(crate) fn tcp_has(offset: u32, value: &[u8]) -> Rule {
    vec![
        tcp_field(offset, value.len() as u32, Register::FIRST),
        Expression::Equals(value.into()),
    ]
}

fn flow_has(key: CtKeys, bits: u32, value: u32) -> Rule {
    vec![
        Expression::Conntrack(key, None, Register::FIRST),
        Expression::Mask(bits.to_ne_bytes().into()),
        Expression::Equals(value.to_ne_bytes().into()),
    ]
}

fn goes(direction: CtDirection) -> Rule {
    vec![
        Expression::Conntrack(CtKeys::Direction, None, Register::FIRST),
        Expression::Equals(vec![direction as u8]),
    ]
}

/// `tcp sport 0 tcp dport PORT update @lease { meta l4proto } drop`. Only a raw socket can send from
/// port 0.
fn renew_lease(port: u16) -> Rule {
    let renew = vec![
        Expression::Meta(MetaKeys::L4Proto),
        Expression::Update(LEASE_SET),
        Expression::Drop,
    ];
    let to_port = tcp_has(DESTINATION_PORT, &port.to_be_bytes());
    [is_tcp(), tcp_has(SOURCE_PORT, &[0; 2]), to_port, renew].concat()
}

/// `tcp sequence 0 tcp flags == ack tcp window 0 notrack`, which no real segment
/// matches. Conntrack would take a nudge for a flow of its own, or for invalid.
fn hide_nudges() -> Rule {
    [
        is_tcp(),
        tcp_has(SEQUENCE, &[0; 4]),
        tcp_has(FLAGS, &[ACK]),
        tcp_has(WINDOW, &[0; 2]),
        vec![Expression::NoTrack],
    ]
    .concat()
}

impl Family {
    pub(crate) fn has(&self, address: SocketAddr) -> bool {
        address.is_ipv4() == (self.address_length == 4)
    }

    fn port(&self) -> Register {
        Register::after(self.address_length)
    }

    /// `meta nfproto ipv4 meta l4proto tcp`, and then `rest`.
    fn for_tcp<const PARTS: usize>(&self, rest: [Rule; PARTS]) -> Rule {
        let is_family = vec![
            Expression::Meta(MetaKeys::Nfproto),
            Expression::Equals(vec![self.number]),
        ];
        [is_family, is_tcp(), rest.concat()].concat()
    }

    /// `ip daddr . tcp dport`, or `ip daddr . tcp sport`, and then what is done with that key.
    fn destination_and(&self, port_offset: u32, then: Expression) -> Rule {
        let address = Expression::Payload {
            header: PayloadBase::NetworkHeader,
            offset: self.destination_offset,
            length: self.address_length,
            into: Register::FIRST,
        };
        vec![address, tcp_field(port_offset, 2, self.port()), then]
    }

    /// `ip daddr . tcp dport @SET`.
    fn is_addressed_to(&self, set: &'static CStr) -> Rule {
        self.destination_and(DESTINATION_PORT, Expression::InSet(set))
    }

    /// `ct reply ip saddr . ct reply proto-src @SET`: where the flow really leads, after any NAT.
    fn leads_to(&self, set: &'static CStr) -> Rule {
        let reply = Some(CtDirection::Reply);
        vec![
            Expression::Conntrack(self.source_key, reply, Register::FIRST),
            Expression::Conntrack(CtKeys::ProtoSrc, reply, self.port()),
            Expression::InSet(set),
        ]
    }

    /// `ct original ip daddr . ct original proto-dst @detoured4`.
    fn is_detoured(&self) -> Rule {
        let original = Some(CtDirection::Original);
        vec![
            Expression::Conntrack(self.destination_key, original, Register::FIRST),
            Expression::Conntrack(CtKeys::ProtoDst, original, self.port()),
            Expression::InSet(self.detoured),
        ]
    }

    /// `meta priority PRIORITY ip ttl TTL ip daddr . tcp dport @rejected4
    /// update @own4 { ip daddr . tcp sport }`.
    ///
    /// The host's rules may rewrite either field, so they are read first, and the set remembers.
    fn note_own(&self, own: Signature) -> Rule {
        let has_priority = vec![
            Expression::Meta(MetaKeys::Priority),
            Expression::Equals(own.priority.to_ne_bytes().into()),
        ];
        let has_ttl = vec![
            Expression::Payload {
                header: PayloadBase::NetworkHeader,
                offset: self.ttl_offset,
                length: 1,
                into: Register::FIRST,
            },
            Expression::Equals(vec![own.ttl]),
        ];
        self.for_tcp([
            has_priority,
            has_ttl,
            self.is_addressed_to(self.rejected),
            self.destination_and(SOURCE_PORT, Expression::Update(self.own)),
        ])
    }

    /// `ip daddr . tcp sport @own4 accept`. Probes must reach a dead backend, to find it alive again.
    fn spare_own(&self) -> Rule {
        self.for_tcp([
            self.destination_and(SOURCE_PORT, Expression::InSet(self.own)),
            vec![Expression::Accept],
        ])
    }

    /// `ip daddr . tcp dport @rejected4 ct reply ip saddr . ct reply proto-src @rejected4
    /// meta l4proto @lease goto reset-flow`.
    fn reject_addressed(&self) -> Rule {
        self.for_tcp([
            self.is_addressed_to(self.rejected),
            self.leads_to(self.rejected),
            is_leased(),
            vec![Expression::Goto(RESET_CHAIN)],
        ])
    }

    /// `ip daddr . tcp dport @detoured4 tcp flags & (syn | ack) == syn ct reply ip saddr .
    /// ct reply proto-src @dead4 meta l4proto @lease update @misled4 { ct original ip saddr . tcp sport }
    /// drop`.
    ///
    /// Conntrack sends a SYN where the last connection from its port went. The helper has it forget
    /// that, and the client's next SYN takes the detour.
    fn hold_misled(&self) -> Rule {
        let is_syn = vec![
            tcp_field(FLAGS, 1, Register::FIRST),
            Expression::Mask(vec![SYN | ACK]),
            Expression::Equals(vec![SYN]),
        ];
        let original = Some(CtDirection::Original);
        let hold = vec![
            Expression::Conntrack(self.source_key, original, Register::FIRST),
            tcp_field(SOURCE_PORT, 2, self.port()),
            Expression::Update(self.misled),
            Expression::Drop,
        ];
        self.for_tcp([
            self.is_addressed_to(self.detoured),
            is_syn,
            self.leads_to(self.dead),
            is_leased(),
            hold,
        ])
    }

    /// `ct reply ip saddr . ct reply proto-src @dead4 ct direction original meta l4proto @lease
    /// goto reset-flow`.
    fn reject_translated(&self) -> Rule {
        self.for_tcp([
            self.leads_to(self.dead),
            goes(CtDirection::Original),
            is_leased(),
            vec![Expression::Goto(RESET_CHAIN)],
        ])
    }

    /// `ct state established update @freed4 { ct original ip saddr . ct reply ip saddr .
    /// ct reply proto-src }`.
    fn note_freed(&self) -> Rule {
        let (original, reply) = (Some(CtDirection::Original), Some(CtDirection::Reply));
        let port = Register::after(2 * self.address_length);
        let note = vec![
            Expression::Conntrack(self.source_key, original, Register::FIRST),
            Expression::Conntrack(self.source_key, reply, Register::after(self.address_length)),
            Expression::Conntrack(CtKeys::ProtoSrc, reply, port),
            Expression::Update(self.freed),
        ];
        self.for_tcp([flow_has(CtKeys::State, ESTABLISHED, ESTABLISHED), note])
    }

    /// `tcp flags == rst,ack ct direction reply ct state established ct status ! assured
    /// ct original ip daddr . ct original proto-dst @detoured4 meta l4proto @lease drop`.
    ///
    /// The detour's target may stop listening before a probe has seen that. Conntrack forgets a
    /// connection that is refused, so its next SYN goes where the detour leads by then.
    fn drop_refusal(&self) -> Rule {
        self.for_tcp([
            tcp_has(FLAGS, &[RST | ACK]),
            goes(CtDirection::Reply),
            flow_has(CtKeys::State, ESTABLISHED, ESTABLISHED),
            flow_has(CtKeys::Status, ASSURED, 0),
            self.is_detoured(),
            is_leased(),
            vec![Expression::Drop],
        ])
    }

    /// `ip daddr . tcp dport @detoured4 meta l4proto @lease counter
    /// dnat ip to ip daddr . tcp dport map @detour4`.
    fn detour(&self) -> Rule {
        let translate = Expression::Dnat {
            family: self.number,
            port: self.port(),
        };
        self.for_tcp([
            // `nft` can list no statement between a map and its use, so the count has a test of
            // its own.
            self.is_addressed_to(self.detoured),
            is_leased(),
            vec![Expression::Count],
            self.destination_and(DESTINATION_PORT, Expression::Map(self.detour)),
            vec![translate],
        ])
    }

    /// `ct original ip daddr . ct original proto-dst @detoured4 meta l4proto @lease masquerade`.
    ///
    /// The probes show only that the master can answer this node. It may have no way back to a pod,
    /// and a detoured flow never meets the rule of kube-proxy's that would see to that.
    fn masquerade(&self) -> Rule {
        self.for_tcp([
            self.is_detoured(),
            is_leased(),
            vec![Expression::Masquerade],
        ])
    }
}

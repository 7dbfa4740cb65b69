//! The few expressions of nftables that the rules are made of, and their encoding.

use std::ffi::CStr;

use netlink_bindings::nftables::{
    CmpOps, CtDirection, CtKeys, MetaKeys, PayloadBase, PushExprAttrs, Registers, RejectTypes,
    VerdictCode,
};
use netlink_bindings::traits::Pusher;

use crate::attribute::{
    self, DYNSET_KEY_REGISTER, DYNSET_NAME, DYNSET_OPERATION, EXPRESSION_DATA,
    LOOKUP_DESTINATION_REGISTER, LOOKUP_SOURCE_REGISTER,
};

/// Every expression starts at the first register. An address and a port lie side by side there,
/// and together make a set's key.
#[derive(Clone, Copy)]
pub(crate) struct Register(u32);

impl Register {
    pub(crate) const FIRST: Register = Register(Registers::Reg3200 as u32);

    /// The one that follows a value of this many bytes. Each register holds four.
    pub(crate) fn after(bytes: u32) -> Register {
        Register(Register::FIRST.0 + bytes / 4)
    }
}

#[derive(Clone)]
pub(crate) enum Expression {
    Meta(MetaKeys),
    Conntrack(CtKeys, Option<CtDirection>, Register),
    Payload {
        header: PayloadBase,
        offset: u32,
        length: u32,
        into: Register,
    },
    /// Clears every other bit of the value just loaded.
    Mask(Vec<u8>),
    /// The rule goes on only if the value just loaded is this.
    Equals(Vec<u8>),
    /// The rule goes on only if the key just loaded is in the set.
    InSet(&'static CStr),
    /// The same for a map, whose value then takes the key's place.
    Map(&'static CStr),
    /// Adds the key just loaded to the set, or starts its timeout afresh. That takes no commit.
    Update(&'static CStr),
    Count,
    /// It ends only this chain. Other tables still have their say.
    Accept,
    Drop,
    Goto(&'static CStr),
    NoTrack,
    Reset,
    /// To the address and the port just loaded.
    Dnat {
        family: u8,
        port: Register,
    },
    Masquerade,
}

impl Expression {
    pub(crate) fn encode<List: Pusher>(&self, element: PushExprAttrs<List>) -> List {
        let first = Register::FIRST.0;
        let element = match *self {
            Expression::Meta(key) => {
                let meta = element.nested_data_meta();
                meta.push_key(key as u32).push_dreg(first).end_nested()
            }
            Expression::Conntrack(key, direction, into) => {
                let mut ct = element.nested_data_ct();
                if let Some(direction) = direction {
                    ct = ct.push_direction(direction as u8);
                }
                ct.push_key(key as u32).push_dreg(into.0).end_nested()
            }
            Expression::Payload {
                header,
                offset,
                length,
                into,
            } => element
                .nested_data_payload()
                .push_base(header as u32)
                .push_offset(offset)
                .push_len(length)
                .push_dreg(into.0)
                .end_nested(),
            Expression::Mask(ref bits) => element
                .nested_data_bitwise()
                .push_sreg(first)
                .push_dreg(first)
                .push_len(bits.len() as u32)
                .nested_mask()
                .push_value(bits)
                .end_nested()
                .nested_xor()
                .push_value(&vec![0; bits.len()])
                .end_nested()
                .end_nested(),
            Expression::Equals(ref value) => element
                .nested_data_cmp()
                .push_sreg(first)
                .push_op(CmpOps::Eq as u32)
                .nested_data()
                .push_value(value)
                .end_nested()
                .end_nested(),
            Expression::InSet(set) => {
                let lookup = element.nested_data_lookup().push_set(set);
                attribute::push(lookup, LOOKUP_SOURCE_REGISTER, &first.to_be_bytes()).end_nested()
            }
            Expression::Map(map) => {
                let lookup = element.nested_data_lookup().push_set(map);
                let register = first.to_be_bytes();
                let lookup = attribute::push(lookup, LOOKUP_SOURCE_REGISTER, &register);
                attribute::push(lookup, LOOKUP_DESTINATION_REGISTER, &register).end_nested()
            }
            Expression::Update(set) => {
                let update = libc::NFT_DYNSET_OP_UPDATE.to_be_bytes();
                let data = attribute::push(Vec::new(), DYNSET_NAME, set.to_bytes_with_nul());
                let data = attribute::push(data, DYNSET_OPERATION, &update);
                let data = attribute::push(data, DYNSET_KEY_REGISTER, &first.to_be_bytes());
                let element = element.push_name(c"dynset");
                return attribute::push(element, EXPRESSION_DATA, &data).end_nested();
            }
            Expression::Count => element.nested_data_counter().end_nested(),
            Expression::Accept => return verdict(element, VerdictCode::Accept, None),
            Expression::Drop => return verdict(element, VerdictCode::Drop, None),
            Expression::Goto(chain) => return verdict(element, VerdictCode::Goto, Some(chain)),
            Expression::NoTrack => return element.push_name(c"notrack").end_nested(),
            Expression::Reset => {
                let reject = element.nested_data_reject();
                reject.push_type(RejectTypes::TcpRst as u32).end_nested()
            }
            Expression::Dnat { family, port } => element
                .nested_data_nat()
                .push_type(libc::NFT_NAT_DNAT as u32)
                .push_family(family.into())
                .push_reg_addr_min(first)
                .push_reg_proto_min(port.0)
                .end_nested(),
            Expression::Masquerade => return element.push_name(c"masq").end_nested(),
        };
        element.end_nested()
    }
}

fn verdict<List: Pusher>(
    element: PushExprAttrs<List>,
    code: VerdictCode,
    chain: Option<&CStr>,
) -> List {
    let mut verdict = element
        .nested_data_immediate()
        .push_dreg(Registers::RegVerdict as u32)
        .nested_data()
        .nested_verdict()
        .push_code(code as u32);
    if let Some(chain) = chain {
        verdict = verdict.push_chain(chain);
    }
    verdict.end_nested().end_nested().end_nested().end_nested()
}

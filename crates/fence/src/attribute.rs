//! The attributes that netlink-bindings 0.3.5 lacks or encodes wrongly, as `nf_tables.h` has them.
//!
//! It gives a lookup's registers the numbers of their neighbours, gives a set's timeout the host's
//! byte order, and has no `dynset`. Each number in a value here is big-endian.

use netlink_bindings::traits::Pusher;
use netlink_bindings::utils::{align, push_header};

pub(crate) const SET_TIMEOUT: u16 = 11;
pub(crate) const EXPRESSION_DATA: u16 = 2;
pub(crate) const LOOKUP_SOURCE_REGISTER: u16 = 2;
pub(crate) const LOOKUP_DESTINATION_REGISTER: u16 = 3;
pub(crate) const DYNSET_NAME: u16 = 1;
pub(crate) const DYNSET_OPERATION: u16 = 3;
pub(crate) const DYNSET_KEY_REGISTER: u16 = 4;

pub(crate) fn push<Attributes: Pusher>(mut to: Attributes, kind: u16, value: &[u8]) -> Attributes {
    push_header(to.as_vec_mut(), kind, value.len() as u16);
    to.as_vec_mut().extend(value);
    align(to.as_vec_mut());
    to
}

//! Whether the proxy listens on an address that this host's apiserver may claim.
//!
//! An apiserver that finds its port taken exits, so the proxy gives way. A kubelet that dials the
//! address then reaches that apiserver. If none comes up, the proxy lets the kubelet in for a
//! moment.

/// Each counts looks, which are two seconds apart.
const STRANDED_FOR: u32 = 3;
/// Longer than the kubelet waits between two tries.
const BORROWED_FOR: u32 = 5;

/// What one look at an address has found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClaimCheck {
    Unclaimed,
    Claimed,
    /// Claimed, while the kubelet dials it, is not connected, and could be served by another
    /// master.
    Stranding,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PortState {
    Ours,
    /// One look is not believed, since a manifest that is half written can seem to claim anything.
    Challenged,
    GivenUp {
        stranded: u32,
    },
    Borrowed {
        looks: u32,
    },
}

impl PortState {
    pub(super) const GIVEN_UP: PortState = PortState::GivenUp { stranded: 0 };

    pub(super) fn after(self, look: ClaimCheck) -> PortState {
        match (self, look) {
            (_, ClaimCheck::Unclaimed) => PortState::Ours,
            (PortState::Ours, _) => PortState::Challenged,
            (PortState::GivenUp { stranded }, ClaimCheck::Stranding)
                if stranded + 1 < STRANDED_FOR =>
            {
                PortState::GivenUp {
                    stranded: stranded + 1,
                }
            }
            (PortState::GivenUp { .. }, ClaimCheck::Stranding) => PortState::Borrowed { looks: 0 },
            (PortState::Borrowed { looks }, _) if looks + 1 < BORROWED_FOR => {
                PortState::Borrowed { looks: looks + 1 }
            }
            (PortState::Borrowed { .. }, ClaimCheck::Stranding) => self,
            _ => PortState::GIVEN_UP,
        }
    }

    pub(super) fn listens(self) -> bool {
        !matches!(self, PortState::GivenUp { .. })
    }

    pub(super) fn is_lost(self) -> bool {
        !matches!(self, PortState::Ours | PortState::Challenged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each look, and in the result a `+` for each after which the proxy listens.
    fn listening(looks: &str) -> String {
        let mut state = PortState::Ours;
        let step = |letter| {
            state = state.after(match letter {
                'u' => ClaimCheck::Unclaimed,
                'c' => ClaimCheck::Claimed,
                _ => ClaimCheck::Stranding,
            });
            if state.listens() { '+' } else { '-' }
        };
        looks.chars().map(step).collect()
    }

    #[test]
    fn it_gives_way_to_a_claim_that_lasts_and_for_as_long_as_that_does() {
        assert_eq!(listening("cucucccu"), "+++++--+");
    }

    #[test]
    fn a_stranded_kubelet_is_let_in_and_then_the_port_is_free_again() {
        assert_eq!(listening("ccsscsssccccc"), "+------+++++-");
        assert_eq!(listening("ccssssssssssc"), "+---++++++++-");
    }
}

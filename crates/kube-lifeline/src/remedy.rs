//! What to do about faults that are no one master's, in the words that `status` and `doctor` share.

pub(crate) const CHECK_THE_NETWORK: &str =
    "check this node's link, routes and firewall, then that the addresses are current";
pub(crate) const ETCD_IS_STALLED: &str =
    "etcd is stalled: no master is ready, and their etcd check fails";
pub(crate) const CHECK_ETCD: &str =
    "check etcd's quorum and disks: `etcdctl endpoint status --cluster` on a master";
pub(crate) const SET_SERVER_NAME: &str =
    "add `tls-server-name: kubernetes.default.svc` beside the server in the client's kubeconfig";
pub(crate) const GIVE_CREDENTIALS: &str =
    "give --kubeconfig a file with a valid client certificate or token";

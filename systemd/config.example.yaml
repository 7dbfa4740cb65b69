# /etc/kube-lifeline/config.yaml. Every key is optional, and all but the timings are also flags of `kube-lifeline run`.
# After a change: systemctl reload kube-lifeline

upstream:
  - api.cluster.example:6443
listen: 127.0.0.1:6443
kubeconfig: /etc/kubernetes/kubelet.conf
admin: 127.0.0.1:7446
discover-endpoints: true
# true, false or auto. It takes a restart, and the capabilities of fence.conf. `kube-lifeline install --fence` sees to both.
fence: false
events: true
rebalance: off
observe-only: false
log-format: text
max-connections: 10000

# These are the defaults, and are not flags.
timings:
  probe-interval: 500ms
  unreachable-after: 725ms
  frozen-after: 2250ms
  fence-after: 3500ms
  retire-after: 30s
  drain: 30s

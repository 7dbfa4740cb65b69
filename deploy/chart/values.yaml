# For a chart that has this one as a dependency.
enabled: true

# The masters' DNS name, or their addresses. If empty, a new pod asks the kubernetes Service for them.
upstream: []
# A name in the apiservers' certificate, if they lack kubernetes.default.svc.
serverName: ""

global:
  # It takes the place of the registry in image.repository.
  imageRegistry: ""
image:
  # packaging/publish sets this and the digest. Otherwise, load the OCI archive of packaging/build on each node.
  repository: localhost/kube-lifeline
  # The chart's appVersion, if empty.
  tag: ""
  # It wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Log what would be fenced, and fence nothing.
observeOnly: false
# On SIGTERM, how long the pod may take to drain the clients of its relay, if you have pointed any there.
shutdownDelaySeconds: 0
# Any other keys of the config file, such as log-format or timings.
config: {}

# On the node's own network. They differ from those of a proxy that `kube-lifeline install` has put there.
ports:
  relay: 7444
  admin: 7447

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
podLabels: {}
# No client goes through the pod, so replacing it cuts nothing.
updateStrategy:
  rollingUpdate: {maxUnavailable: 10%}
# There is no limit: a proxy that is throttled is late with its verdicts.
resources:
  requests: {cpu: 10m, memory: 24Mi}

# For the Prometheus Operator. It opens the read-only admin port on all of the node's addresses.
podMonitor:
  enabled: false
  # For nodes whose first address is IPv6. The port is open on one family only.
  ipv6: false
  labels: {}
# A PrometheusRule.
alerts:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

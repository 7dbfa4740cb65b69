# Prometheus alert rules. They expect the scrape job to be named kube-lifeline. Each has an entry in runbook.md.
groups:
  - name: kube-lifeline
    rules:
      - alert: KubeLifelineDown
        expr: up{job="kube-lifeline"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The proxy on {{ $labels.instance }} does not answer.
          runbook: runbook.md#kubelifelinedown
      - alert: KubeLifelineNoUsableBackend
        expr: kube_lifeline_backends_usable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No master is usable from {{ $labels.instance }}.
          runbook: runbook.md#kubelifelinenousablebackend
      - alert: KubeLifelineMasterBad
        # One alert for each master, however many nodes see it. A roll replaces a master sooner than this.
        expr: |
          sum by (backend) (max by (backend, instance) (
            kube_lifeline_backend_verdict{verdict!~"ready|unknown|retired|unroutable|drained"} or kube_lifeline_master_missing
          )) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes cannot use master {{ $labels.backend }}."
          runbook: runbook.md#kubelifelinemasterbad
      - alert: KubeLifelineMasterFailsQuietly
        # No roll causes these, and the master's own health checks pass all the while.
        expr: sum by (backend, verdict) (kube_lifeline_backend_verdict{verdict=~"not accepting|mtu blackhole|rejects node|odd answer|foreign|queue full"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes find master {{ $labels.backend }} to be: {{ $labels.verdict }}."
          runbook: runbook.md#kubelifelinemasterfailsquietly
      - alert: KubeLifelineCutsKeepComing
        # One failover shows in at most two of the three windows.
        expr: |
          sum by (instance) (increase(kube_lifeline_time_to_cut_seconds_count[10m])) > 0
          and sum by (instance) (increase(kube_lifeline_time_to_cut_seconds_count[10m] offset 10m)) > 0
          and sum by (instance) (increase(kube_lifeline_time_to_cut_seconds_count[10m] offset 20m)) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The proxy on {{ $labels.instance }} has been cutting connections for over half an hour.
          runbook: runbook.md#kubelifelinecutskeepcoming
      - alert: KubeLifelineDiscoveryStale
        expr: max by (upstream) (kube_lifeline_upstream_answer_age_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: Some node has had no address for {{ $labels.upstream }} for 15 minutes.
          runbook: runbook.md#kubelifelinediscoverystale
      - alert: KubeLifelineProbesBlind
        expr: kube_lifeline_probes_verified == 0 or ignoring (result) rate(kube_lifeline_probes_total{result="denied"}[5m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Probes from {{ $labels.instance }} are unverified or not authorised.
          runbook: runbook.md#kubelifelineprobesblind
      - alert: KubeLifelineCredentialExpiring
        expr: kube_lifeline_credential_expiry_timestamp_seconds - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The client certificate on {{ $labels.instance }} has less than a week left.
          runbook: runbook.md#kubelifelinecredentialexpiring
      - alert: KubeLifelineHandshakesAbandoned
        expr: kube_lifeline_handshakes_abandoned == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A client on {{ $labels.instance }} keeps rejecting the apiserver's certificate.
          runbook: runbook.md#kubelifelinehandshakesabandoned
      - alert: KubeLifelineNearConnectionLimit
        expr: kube_lifeline_connections / kube_lifeline_connections_limit > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The proxy on {{ $labels.instance }} is near its connection limit.
          runbook: runbook.md#kubelifelinenearconnectionlimit
      - alert: KubeLifelineFenceBroken
        expr: kube_lifeline_fence_working == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The fence on {{ $labels.instance }} does not protect that node's pods.
          runbook: runbook.md#kubelifelinefencebroken
      - alert: KubeLifelineFenceIncomplete
        expr: kube_lifeline_fence_detour_working == 0 or kube_lifeline_fence_pods_out_of_reach > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The fence on {{ $labels.instance }} cannot detour that node's pods, or cannot reach some of them.
          runbook: runbook.md#kubelifelinefenceincomplete
      - alert: KubeLifelineKubeletUnprotected
        # The proxy has already waited out a restart of the kubelet.
        expr: kube_lifeline_kubelet_protected == 0
        labels: {severity: warning}
        annotations:
          summary: The kubelet on {{ $labels.instance }} does not go through the proxy.
          runbook: runbook.md#kubelifelinekubeletunprotected
      - alert: KubeLifelineClientUnprotected
        expr: kube_lifeline_client_unprotected == 1 unless ignoring (client) kube_lifeline_bypass_allowed == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.client }} on {{ $labels.instance }} reaches the masters by a way on which nothing can free it."
          runbook: runbook.md#kubelifelineclientunprotected
      - alert: KubeLifelineConfigRefused
        expr: kube_lifeline_config_in_force == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The proxy on {{ $labels.instance }} runs on an older config than the one on disk.
          runbook: runbook.md#kubelifelineconfigrefused
      - alert: KubeLifelineFilesStale
        expr: kube_lifeline_state_writable == 0 or kube_lifeline_mirror_working == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The proxy on {{ $labels.instance }} cannot save its addresses, or no longer gets the kubelet's files.
          runbook: runbook.md#kubelifelinefilesstale
      - alert: KubeLifelineDrainForgotten
        expr: max by (backend) (kube_lifeline_backend_verdict{verdict="drained"}) == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: Master {{ $labels.backend }} has been drained for a day.
          runbook: runbook.md#kubelifelinedrainforgotten

# promtool test rules alerts.test.yaml
# Each alert fires for the series named bad, and for none of its near misses.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kube-lifeline",instance="bad"}', values: 0x60}
      - {series: 'up{job="kube-lifeline",instance="blip"}', values: 1x58 0 0}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineDown", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_backends_usable{instance="bad"}', values: 0x60}
      - {series: 'kube_lifeline_backends_usable{instance="degraded"}', values: 1x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineNoUsableBackend", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_backend_verdict{instance="a",backend="bad",verdict="frozen"}', values: 1x60}
      - {series: 'kube_lifeline_backend_verdict{instance="b",backend="bad",verdict="unreachable"}', values: 1x60}
      - {series: 'kube_lifeline_backend_verdict{instance="a",backend="rolling",verdict="unreachable"}', values: 0x50 1x9}
      - {series: 'kube_lifeline_backend_verdict{instance="a",backend="good",verdict="ready"}', values: 1x60}
      - {series: 'kube_lifeline_backend_verdict{instance="a",backend="ipv6",verdict="unroutable"}', values: 1x60}
      - {series: 'kube_lifeline_backend_verdict{instance="a",backend="gone",verdict="unreachable"}', values: 0x39 1x9 stale}
      - {series: 'kube_lifeline_master_missing{instance="a",backend="gone"}', values: _x50 1x10}
    promql_expr_test:
      - expr: count by (backend) (ALERTS{alertname="KubeLifelineMasterBad", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{backend="bad"}', value: 1}, {labels: '{backend="gone"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_backend_verdict{backend="bad",verdict="not accepting"}', values: 0x56 1x3}
      - {series: 'kube_lifeline_backend_verdict{backend="blip",verdict="not accepting"}', values: 0x59 1}
      - {series: 'kube_lifeline_backend_verdict{backend="rolling",verdict="unreachable"}', values: 0x50 1x9}
    promql_expr_test:
      - expr: count by (backend) (ALERTS{alertname="KubeLifelineMasterFailsQuietly", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{backend="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_time_to_cut_seconds_count{instance="bad"}', values: 0+1x60}
      - {series: 'kube_lifeline_time_to_cut_seconds_count{instance="one-failover"}', values: 0x40 900x19}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineCutsKeepComing", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_upstream_answer_age_seconds{upstream="bad"}', values: 0+60x60}
      - {series: 'kube_lifeline_upstream_answer_age_seconds{upstream="good"}', values: 30x60}
    promql_expr_test:
      - expr: count by (upstream) (ALERTS{alertname="KubeLifelineDiscoveryStale", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{upstream="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_probes_verified{instance="bad"}', values: 1x60}
      - {series: 'kube_lifeline_probes_total{instance="bad",result="denied"}', values: 0+60x60}
      - {series: 'kube_lifeline_probes_verified{instance="joining"}', values: 0x5 1x54}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineProbesBlind", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_credential_expiry_timestamp_seconds{instance="bad"}', values: 86400x60}
      - {series: 'kube_lifeline_credential_expiry_timestamp_seconds{instance="good"}', values: 8640000x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineCredentialExpiring", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_handshakes_abandoned{instance="bad"}', values: 1x60}
      - {series: 'kube_lifeline_handshakes_abandoned{instance="once"}', values: 0x57 1 1 1}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineHandshakesAbandoned", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_connections{instance="bad"}', values: 90x60}
      - {series: 'kube_lifeline_connections_limit{instance="bad"}', values: 100x60}
      - {series: 'kube_lifeline_connections{instance="good"}', values: 5x60}
      - {series: 'kube_lifeline_connections_limit{instance="good"}', values: 100x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineNearConnectionLimit", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_fence_working{instance="bad"}', values: 0x60}
      - {series: 'kube_lifeline_fence_working{instance="blip"}', values: 1x55 0x4}
      - {series: 'kube_lifeline_fence_detour_working{instance="bad"}', values: 0x60}
      - {series: 'kube_lifeline_fence_detour_working{instance="blip"}', values: 1x55 0x4}
      - {series: 'kube_lifeline_fence_pods_out_of_reach{instance="macvlan"}', values: 2x60}
      - {series: 'kube_lifeline_fence_pods_out_of_reach{instance="blip"}', values: 0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineFenceIncomplete", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}, {labels: '{instance="macvlan"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineFenceBroken", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_kubelet_protected{instance="bad"}', values: 1x59 0}
      - {series: 'kube_lifeline_kubelet_protected{instance="good"}', values: 1x60}
      - {series: 'kube_lifeline_client_unprotected{instance="bad", client="kube-proxy"}', values: 1x60}
      - {series: 'kube_lifeline_bypass_allowed{instance="bad"}', values: 0x60}
      - {series: 'kube_lifeline_client_unprotected{instance="allowed", client="kube-proxy"}', values: 1x60}
      - {series: 'kube_lifeline_bypass_allowed{instance="allowed"}', values: 1x60}
      - {series: 'kube_lifeline_config_in_force{instance="bad"}', values: 0x60}
      - {series: 'kube_lifeline_config_in_force{instance="blip"}', values: 1x58 0x1}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineKubeletUnprotected", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineClientUnprotected", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineConfigRefused", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_state_writable{instance="bad"}', values: 0x60}
      - {series: 'kube_lifeline_state_writable{instance="blip"}', values: 1x55 0x4}
      - {series: 'kube_lifeline_mirror_working{instance="stopped"}', values: 0x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="KubeLifelineFilesStale", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="bad"}', value: 1}, {labels: '{instance="stopped"}', value: 1}]
  - interval: 1m
    input_series:
      - {series: 'kube_lifeline_backend_verdict{backend="bad",verdict="drained"}', values: 1x1500}
      - {series: 'kube_lifeline_backend_verdict{backend="rolling",verdict="drained"}', values: 0x1400 1x99}
    promql_expr_test:
      - expr: count by (backend, alertname) (ALERTS{alertstate="firing"})
        eval_time: 1500m
        exp_samples: [{labels: '{backend="bad",alertname="KubeLifelineDrainForgotten"}', value: 1}]

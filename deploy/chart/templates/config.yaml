{{- if include "lifeline.enabled" . }}
{{- $account := "/var/run/secrets/kubernetes.io/serviceaccount" }}
{{- $everywhere := .Values.podMonitor.ipv6 | ternary "[::]" "0.0.0.0" }}
{{- $adminHost := .Values.podMonitor.enabled | ternary $everywhere "127.0.0.1" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lifeline.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "lifeline.labels" . | nindent 4 }}
data:
  config.yaml: |
    fence: true
    {{- with .Values.upstream }}
    upstream: {{ toJson . }}
    {{- end }}
    observe-only: {{ .Values.observeOnly }}
    listen: "127.0.0.1:{{ .Values.ports.relay }}"
    admin: "{{ $adminHost }}:{{ .Values.ports.admin }}"
    shutdown-delay: {{ .Values.shutdownDelaySeconds }}s
    kubeconfig: kubeconfig.yaml
    state-dir: /state
    {{- with .Values.config }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  kubeconfig.yaml: |
    apiVersion: v1
    kind: Config
    current-context: pod
    contexts:
      - name: pod
        context: {cluster: pod, user: pod}
    clusters:
      - name: pod
        cluster:
          server: https://kubernetes.default.svc
          tls-server-name: {{ .Values.serverName | default "kubernetes.default.svc" | toJson }}
          certificate-authority: {{ $account }}/ca.crt
    users:
      - name: pod
        user:
          tokenFile: {{ $account }}/token
{{- end }}

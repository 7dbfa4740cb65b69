{{- if include "lifeline.enabled" . }}
{{- $labels := include "lifeline.labels" . | fromYaml }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "lifeline.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict $labels .Values.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "lifeline.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      relabelings:
        # The alerts expect this name.
        - {action: replace, targetLabel: job, replacement: kube-lifeline}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lifeline.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict $labels .Values.alerts.labels | toJson }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lifeline.name" . }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge dict $labels .Values.dashboard.labels | toJson }}
data:
  kube-lifeline.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}

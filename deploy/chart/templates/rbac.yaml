{{- if include "lifeline.enabled" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "lifeline.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "lifeline.labels" . | nindent 4 }}
---
# The kubernetes Service is in the default namespace, wherever the chart is.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "lifeline.name" . }}
  namespace: default
  labels: {{- include "lifeline.labels" . | nindent 4 }}
rules:
  # `list` gives its address. `get` is never cached, and so shows whether an apiserver reaches etcd.
  # `watch` tells of drains.
  - apiGroups: [""]
    resources: [services]
    resourceNames: [kubernetes]
    verbs: [get, list, watch]
  # EndpointSlices are found by a label, to which RBAC cannot be limited.
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [kubernetes]
    verbs: [get]
  # A Node's Events are in this namespace too.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "lifeline.name" . }}
  namespace: default
  labels: {{- include "lifeline.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "lifeline.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "lifeline.name" . }}
    namespace: {{ .Release.Namespace }}
{{- end }}

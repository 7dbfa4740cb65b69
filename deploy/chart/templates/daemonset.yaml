{{- if include "lifeline.enabled" . }}
{{- $loopback := and .Values.podMonitor.enabled .Values.podMonitor.ipv6 | ternary "::1" "127.0.0.1" | quote }}
{{- $checksum := include (print .Template.BasePath "/config.yaml") . | sha256sum }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "lifeline.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "lifeline.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "lifeline.selector" . | nindent 6 }}
  {{- with .Values.updateStrategy }}
  updateStrategy: {{ toJson . }}
  {{- end }}
  template:
    metadata:
      labels: {{ merge (include "lifeline.labels" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
      annotations: {{ merge (dict "checksum/config" $checksum) (.Values.podAnnotations | default dict) | toJson }}
    spec:
      serviceAccountName: {{ include "lifeline.name" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      hostNetwork: true
      # The fence finds idle pods' sockets in /proc.
      hostPID: true
      # By this group the proxy reads its token, once it has left root.
      securityContext: {fsGroup: 65522}
      # The node's nameservers. The cluster's depend on the Service that this pod guards.
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds 5 }}
      containers:
        - name: kube-lifeline
          image: {{ include "lifeline.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            - {name: KUBE_LIFELINE_USER, value: "65522"}
            - name: KUBE_LIFELINE_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          {{- if .Values.podMonitor.enabled }}
          ports:
            - {name: admin, containerPort: {{ .Values.ports.admin }}}
          {{- end }}
          resources: {{ toJson .Values.resources }}
          livenessProbe:
            httpGet: {host: {{ $loopback }}, port: {{ .Values.ports.admin }}, path: /livez/fence}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: {{ $loopback }}, port: {{ .Values.ports.admin }}, path: /readyz/fence}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            # Kubernetes gives capabilities only to root. Each process becomes a user of its own at once.
            # The helper keeps the first three capabilities, and the proxy none.
            runAsUser: 0
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW, BPF, SETUID, SETGID]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/kube-lifeline, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: pod-names, mountPath: /var/log/containers, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: {{ include "lifeline.name" . }}
        - name: state
          emptyDir: {}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup}
        # It holds only links, whose targets are not mounted.
        - name: pod-names
          hostPath: {path: /var/log/containers, type: DirectoryOrCreate}
{{- end }}

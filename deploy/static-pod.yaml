# A sample. Print one that fits your host with: kube-lifeline manifest --upstream api.cluster.example --listen 127.0.0.1:7443
# The proxy listens on 127.0.0.1:7443: --listen says so.
apiVersion: v1
kind: Pod
metadata:
  name: kube-lifeline
  namespace: kube-system
  labels: {app.kubernetes.io/name: kube-lifeline}
spec:
  # A static pod's class name is not resolved to a number before the kubelet needs one.
  priority: 2000001000
  priorityClassName: system-node-critical
  hostNetwork: true
  dnsPolicy: Default
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: 5
  containers:
  - name: kube-lifeline
    image: "localhost/kube-lifeline:0.1.0"
    imagePullPolicy: Never
    args:
    - run
    - "--host-root=/host"
    - "--listen=127.0.0.1:7443"
    - "--prefer=local"
    - "--state-dir=/var/lib/kube-lifeline-pod"
    - "--upstream=api.cluster.example:6443"
    resources:
      requests: {cpu: 10m, memory: 16Mi}
    livenessProbe:
      httpGet: {host: "127.0.0.1", port: 7446, path: /livez}
      timeoutSeconds: 5
    securityContext:
      # Root owns the kubelet's key. With no capabilities, it reads only what it owns.
      runAsUser: 0
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      readOnlyRootFilesystem: true
      seccompProfile: {type: RuntimeDefault}
    volumeMounts:
    - {name: host-0, mountPath: "/host/etc", readOnly: true}
    - {name: host-1, mountPath: "/host/run/systemd/resolve", readOnly: true}
    - {name: host-2, mountPath: "/etc/kubernetes", readOnly: true}
    - {name: host-3, mountPath: "/var/lib/kubelet/pki", readOnly: true}
    - {name: host-4, mountPath: "/var/lib/kube-lifeline-pod", readOnly: false}
  volumes:
  - name: host-0
    hostPath: {path: "/etc", type: DirectoryOrCreate}
  - name: host-1
    hostPath: {path: "/run/systemd/resolve", type: DirectoryOrCreate}
  - name: host-2
    hostPath: {path: "/etc/kubernetes", type: DirectoryOrCreate}
  - name: host-3
    hostPath: {path: "/var/lib/kubelet/pki", type: DirectoryOrCreate}
  - name: host-4
    hostPath: {path: "/var/lib/kube-lifeline-pod", type: DirectoryOrCreate}

# A sample. Print one that fits your host with: kube-lifeline manifest --daemonset --upstream api.cluster.example
# The proxy listens on 127.0.0.1:7443: a DaemonSet runs on masters too, where the apiserver has 6443.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-lifeline
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kube-lifeline-daemonset}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kube-lifeline-daemonset}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
      - operator: Exists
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

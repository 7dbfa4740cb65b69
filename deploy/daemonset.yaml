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
        image: "localhost/kube-lifeline:0.3.0"
        imagePullPolicy: Never
        args:
        - run
        - "--host-root=/host"
        - "--listen=127.0.0.1:7443"
        - "--state-dir=/var/lib/kube-lifeline-pod"
        - "--upstream=api.cluster.example:6443"
        env:
        - {name: KUBE_LIFELINE_MIRROR, value: /mirror}
        resources:
          requests: {cpu: 10m, memory: 16Mi}
        livenessProbe:
          httpGet: {host: "127.0.0.1", port: 7446, path: /livez}
          timeoutSeconds: 5
        securityContext:
          # Root owns the copies and the state folder.
          runAsUser: 0
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
        - {name: mirror, mountPath: /mirror, readOnly: true}
        - {name: state-0, mountPath: "/var/lib/kube-lifeline-pod", readOnly: false}
      # It copies the few files that the proxy needs, so that the proxy cannot read those beside them.
      - name: mirror
        image: "localhost/kube-lifeline:0.3.0"
        imagePullPolicy: Never
        args:
        - mirror
        - /mirror
        - "--host-root=/host"
        resources:
          requests: {cpu: 1m, memory: 4Mi}
        securityContext:
          # Root owns the kubelet's key.
          runAsUser: 0
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          readOnlyRootFilesystem: true
          seccompProfile: {type: RuntimeDefault}
        volumeMounts:
        - {name: mirror, mountPath: /mirror}
        - {name: host-0, mountPath: "/host/etc", readOnly: true}
        - {name: host-1, mountPath: "/host/run/systemd/resolve", readOnly: true}
        - {name: host-2, mountPath: "/etc/kubernetes", readOnly: true}
        - {name: host-3, mountPath: "/var/lib/kubelet/pki", readOnly: true}
      volumes:
      - name: mirror
        emptyDir: {medium: Memory}
      - name: state-0
        hostPath: {path: "/var/lib/kube-lifeline-pod", type: DirectoryOrCreate}
      - name: host-0
        hostPath: {path: "/etc", type: DirectoryOrCreate}
      - name: host-1
        hostPath: {path: "/run/systemd/resolve", type: DirectoryOrCreate}
      - name: host-2
        hostPath: {path: "/etc/kubernetes", type: DirectoryOrCreate}
      - name: host-3
        hostPath: {path: "/var/lib/kubelet/pki", type: DirectoryOrCreate}

# Goes under `spec` in `kops edit cluster`. The image must have the program at /usr/bin, or another hook must put it there.
hooks:
  - name: install-kube-lifeline.service
    useRawManifest: true
    manifest: |
      [Unit]
      Description=Puts the kubelet behind kube-lifeline at each boot

      [Service]
      Type=oneshot
      # kops writes the kubeconfig at each boot, and waits for this unit meanwhile. So a second unit waits for kops.
      ExecStart=systemd-run --no-block --collect --unit=install-kube-lifeline-after-kops \
        --property=After=kops-configuration.service --property=Restart=on-failure --property=RestartSec=15s \
        /usr/bin/kube-lifeline install --yes

      [Install]
      WantedBy=multi-user.target

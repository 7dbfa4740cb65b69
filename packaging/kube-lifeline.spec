# packaging/build defines crate_version, staged and scripts. The binaries are built and stripped already.
%global __os_install_post %{nil}
%global _build_id_links none

Name: kube-lifeline
Version: %{crate_version}
Release: 1
Summary: Node-local proxy to the Kubernetes apiservers
License: Apache-2.0
AutoReqProv: no

%description
Keeps the kubelet and kube-proxy off dead masters. Installing the package
starts nothing; `kube-lifeline install` puts the kubelet behind the proxy.
It also has the kubectl plugin, `kubectl lifeline`.

%install
cp -a %{staged}/. %{buildroot}/

%post -f %{scripts}/after-install

%preun -f %{scripts}/before-remove

%files
/usr/bin/kube*lifeline
/usr/lib/systemd/system/kube-lifeline*
/usr/share/bash-completion/completions/kube*-lifeline
/usr/share/fish/vendor_completions.d/kube*-lifeline.fish
/usr/share/zsh/site-functions/_kube*-lifeline
%doc /usr/share/doc/kube-lifeline
%doc /usr/share/man/man1/kube*-lifeline*.1.gz

# For a node that has joined, and has the package. Run them again after each `kubeadm join` and `kubeadm upgrade`.
- name: Put the kubelet behind kube-lifeline
  become: true
  ansible.builtin.command: kube-lifeline install --yes
  register: lifeline
  changed_when: lifeline.stdout_lines | last | default('') is match('changed')

- name: Wait until the node is protected
  ansible.builtin.command: kube-lifeline status
  register: lifeline_status
  until: lifeline_status.rc == 0
  retries: 10
  delay: 2
  changed_when: false

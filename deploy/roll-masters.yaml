# Reboots the masters one at a time, with no request lost: ansible-playbook -i INVENTORY roll-masters.yaml
# The control machine needs kubectl, the plugin and a kubeconfig. Each host's name in the inventory must be its Node's.
- name: Roll the masters
  hosts: masters
  serial: 1
  any_errors_fatal: true
  gather_facts: false
  vars:
    until_safe: [kubectl, lifeline, wait, "--masters={{ groups['masters'] | length }}"]
  tasks:
    - name: Wait until it is safe to take a master down
      ansible.builtin.command: {argv: "{{ until_safe }}"}
      delegate_to: localhost
      changed_when: false

    # Exit code 3 says that some clients remain. To go on all the same, add `failed_when: drain.rc not in [0, 3]`.
    - name: Move its clients away
      ansible.builtin.command: {argv: [kubectl, lifeline, drain, "{{ inventory_hostname }}"]}
      delegate_to: localhost
      register: drain

    - name: Reboot it
      ansible.builtin.reboot:
      become: true

    - name: Let its clients come back
      ansible.builtin.command: {argv: [kubectl, lifeline, undrain, "{{ inventory_hostname }}"]}
      delegate_to: localhost
      register: undrain
      # The kubeconfig may lead to the master that is still starting.
      until: undrain.rc == 0
      retries: 30

    - name: Wait until it is steady
      ansible.builtin.command: {argv: "{{ until_safe }}"}
      delegate_to: localhost
      changed_when: false

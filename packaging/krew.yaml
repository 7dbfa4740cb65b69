apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: lifeline
spec:
  version: v@VERSION@
  shortDescription: Drain a master, and see kube-lifeline on every node
  description: |
    Shows which nodes kube-lifeline protects, moves their clients off a master
    before it goes down, and waits until the next one can follow.
  platforms:

apiVersion: v2
name: kube-lifeline
description: Frees every node's pods and kube-proxy from a dead Kubernetes master
type: application
version: 0.3.0
appVersion: 0.3.0

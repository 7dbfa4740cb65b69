"""Real Kubernetes in network namespaces, for the cluster suite and the benchmarks."""

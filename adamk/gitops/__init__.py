"""From a reviewed commit to running hosts: diffs for reviewers, and Kubernetes manifests."""

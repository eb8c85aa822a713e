"""The kubelet's protocols and files, and the API server."""

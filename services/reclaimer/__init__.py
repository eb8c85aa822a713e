"""Makes the ledger agree with the kubelet and the API server."""

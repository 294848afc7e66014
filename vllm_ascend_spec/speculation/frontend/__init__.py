"""What acts on requests and publishes metrics, in the process of the API server."""

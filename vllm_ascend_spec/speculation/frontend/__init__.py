"""The code that checks requests and publishes metrics, in the API server's process."""

"""The backend for S3, and its cache on the local disk."""

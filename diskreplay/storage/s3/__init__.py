"""The backend for S3 and compatible servers. Only this package imports botocore."""

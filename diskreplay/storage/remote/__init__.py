"""What every remote backend needs: a cache on the local disk, and few large requests."""

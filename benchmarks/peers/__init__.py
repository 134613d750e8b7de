"""What gpujobs is measured beside."""

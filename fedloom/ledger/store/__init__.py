"""Each organisation's blobs, addressed by SHA-256 and served over mutual TLS. No transaction contains one."""

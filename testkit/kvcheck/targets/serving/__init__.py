"""What the servers' adapters share. Reproducers quote `client` and `streams`, so those need only Python itself."""

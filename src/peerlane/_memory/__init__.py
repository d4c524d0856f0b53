"""Buffers, pools, array interchange, and waiting on the ledger."""

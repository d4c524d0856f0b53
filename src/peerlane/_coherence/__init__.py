"""Replicas in one process: which copy has which bytes, and how the others get them."""

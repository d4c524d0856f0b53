"""Buffers, queues and versions across hosts. Each has a client, and services at its owner."""

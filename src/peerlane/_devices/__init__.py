"""Devices: how each kind reserves memory, and how its links are probed."""

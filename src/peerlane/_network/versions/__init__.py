"""Versions between hosts: ranks on several, and a mirror on each host that has subscribers."""

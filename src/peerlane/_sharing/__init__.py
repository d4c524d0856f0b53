"""Hands memory to other processes of the same user."""

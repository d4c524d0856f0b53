"""The links between devices."""

"""Whole versions of a pytree of arrays, from one process to any number of others."""

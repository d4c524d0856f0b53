"""Whole versions of a nest of arrays, from one process to any number of others."""

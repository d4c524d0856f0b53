"""Allocation: the pools, the memory behind them, and memory-mapped files."""

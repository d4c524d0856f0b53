"""Routes and rates, as plain values."""

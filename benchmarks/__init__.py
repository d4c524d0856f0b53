"""Peerlane beside its peers. Run it with `make bench`, while nothing else runs."""

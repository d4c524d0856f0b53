"""The `peerlane` command."""

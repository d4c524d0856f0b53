"""Peerlane for other libraries. Each subpackage imports the library that it is named after."""

"""`P2PBuffer`, and how arrays pass between Peerlane and other libraries."""

"""The factory, which allocates buffers and fills them."""

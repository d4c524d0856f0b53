"""Other hosts, through NIXL: calls to their processes, and their memory as a device."""

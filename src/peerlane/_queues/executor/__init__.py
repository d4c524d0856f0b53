"""A pool of processes with the standard interface, on queues in shared memory."""

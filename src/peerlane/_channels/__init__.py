"""Channels in shared memory, on which queues, streams and versions all stand."""

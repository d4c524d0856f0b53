"""Message queues between devices and processes."""

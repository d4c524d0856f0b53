"""`put_stream` and `get_stream`: many arrays through a bounded amount of a queue's memory."""

"""The scheduler: checks a request, picks its route and hands it to the native engine."""

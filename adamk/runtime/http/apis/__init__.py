"""Each API: how its requests translate to the one kind that the server works on, and how its answers look."""

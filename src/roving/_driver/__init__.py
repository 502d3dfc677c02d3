"""A live run: its processes, the streams between them, and the jobs that they run in."""

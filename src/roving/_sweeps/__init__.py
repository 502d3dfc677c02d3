"""Many independent runs of one command."""

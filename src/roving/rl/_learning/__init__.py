"""Former names, until their importers have switched."""

"""Jobs with roles: what a group is, the files that describe one, and the driver that runs it."""

"""`roving dashboard`: a server that reads runs as the other verbs do, and the page in `assets/`.

No run knows of it. Whatever it could not find out, or has only in part, it says so.
"""

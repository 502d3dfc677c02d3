"""`roving dashboard`: a server that reads runs as the other commands do, and the page in `assets/`.

A request passes the `guard` and reaches a route in `app`, which calls the `service` in a background
thread. The service finds runs and their state in the `catalog`, and reaches their folders through
`storage`. `curves` reads their metrics, and `files` shows their logs and the rest.

No run knows of the dashboard. Whatever it cannot find out, or has only in part, it says so.
"""

"""`roving dashboard`: a server that reads runs as the other commands do, and the page in `assets/`.

A request passes the `guard` and reaches a route in `app`, which calls the `service` in a background
thread (`futures`). The service finds runs in the `catalog`, their state through a `poller`, and
their files through `storage`.

No run knows of the dashboard. Whatever it cannot find out, or has only in part, it says so.
"""

"""What the policy server and the dashboard share: a port, a token and an HTTP server."""

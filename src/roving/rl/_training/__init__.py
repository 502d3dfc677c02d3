"""What surrounds every algorithm. It knows them only as a `Plan` and an `Algorithm`."""

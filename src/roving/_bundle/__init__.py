"""Getting code to jobs: an image that holds what seldom changes, and a parcel for the rest."""

"""Programs that run in a job before Roving is there, or where it never will be.

They use the standard library alone, and run on Python 3.8, since the image is the user's choice.
`starter` and `agent` travel as source text, so they import nothing of this package either.
"""

"""`python -m roving`, which is the same as the `roving` command."""

from roving._cli import main

if __name__ == "__main__":
    main()

"""Games of two sides: self-play, and matches.

self_play.py    training against the present policy and past ones
opponents.py    the past policies that are kept, and their ratings
matches.py      games from both sides, who won them, and their summary
against.py      `roving eval --against`
terminal.py     a person who plays at the terminal
"""

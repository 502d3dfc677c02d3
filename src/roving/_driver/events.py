"""`events.jsonl`: what a run's driver has had to say, with the time of each."""

import contextlib
import json
import os
import time

from roving._variables import RUN_DIR


def keep(level: str, text: str) -> None:
    line = json.dumps({"time": round(time.time(), 3), "level": level, "text": text})
    if folder := os.environ.get(RUN_DIR):
        with contextlib.suppress(OSError), open(f"{folder}/events.jsonl", "ab", 0) as file:
            file.write(f"{line}\n".encode())

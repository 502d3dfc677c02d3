"""Copies a run's checkpoints and metrics to an fsspec store. Its keeper runs this now and then."""

import json
import os
import sys
from pathlib import Path

from roving._errors import UsageError
from roving._variables import RUN_DIR, WORK_DIR

_MIRRORED = ("checkpoints/**/*", "best.safetensors", "metrics.jsonl", "run.json")


def check(url: str) -> str | None:
    """Returns the path, if the store is just a folder."""
    import fsspec

    protocol = fsspec.core.split_protocol(url.rpartition("::")[2])[0]
    if protocol and protocol not in fsspec.available_protocols():
        raise UsageError(f"Cannot mirror to {url}: fsspec knows no {protocol}://.")
    return url.removeprefix("file://") if protocol in (None, "file") else None


def mirror(folder: Path, url: str, copied: dict[str, list[int]]) -> None:
    """`copied` has the size and time of each file that is there, and is kept up to date."""
    import fsspec

    store, root = fsspec.core.url_to_fs(url)
    for path in (path for pattern in _MIRRORED for path in sorted(folder.glob(pattern))):
        name = path.relative_to(folder).as_posix()
        try:
            version = [path.stat().st_size, path.stat().st_mtime_ns]
            if path.is_file() and not path.name.startswith(".") and copied.get(name) != version:
                store.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
                store.put_file(str(path), f"{root}/{name}")
                copied[name] = version
        except FileNotFoundError:
            if path.exists():
                raise
    # Only now, so that the store is never without a checkpoint.
    for name in [name for name in copied if not (folder / name).exists()]:
        store.rm_file(f"{root}/{name}")
        del copied[name]


def main(url: str) -> None:
    memory = Path(os.environ[WORK_DIR], "mirrored.json")
    copied = json.loads(memory.read_text()) if memory.exists() else {}
    try:
        mirror(Path(os.environ[RUN_DIR]), url, copied)
    except Exception as error:
        sys.exit(f"Could not mirror the run, which goes on: {error}")
    finally:
        memory.write_text(json.dumps(copied))


if __name__ == "__main__":
    main(sys.argv[1])

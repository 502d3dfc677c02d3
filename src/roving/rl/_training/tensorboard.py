"""A run's metrics as a TensorBoard event file, in `tensorboard/` in its folder."""

import time
from pathlib import Path
from typing import Any

from roving._runs.record import Record


class TensorBoardSink:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensorboard"
        self._writer: Any = None
        self._origin = 0.0

    def erase(self) -> None:
        for path in self._folder.glob("events.out.tfevents.*.roving"):
            # A running TensorBoard may never get past a file that has been deleted.
            path.write_bytes(b"")

    def open(self, record: Record, seconds: float) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        # So that TensorBoard's relative axis shows training time, for earlier attempts too.
        self._origin = time.time() - seconds
        self._folder.mkdir(exist_ok=True)
        # TensorBoard's own writer has a thread, whose errors would be printed and not raised.
        path = self._folder / f"events.out.tfevents.{time.time():.6f}.roving"
        self._writer = RecordWriter(path.open("xb"))
        self._append(0.0, file_version="brain.Event:2")
        # This makes a TensorBoard that is already running forget the earlier attempt's points.
        self._append(0.0, step=0, session_log={"status": SessionLog.START})

    def write(self, steps: int, numbers: dict[str, float]) -> None:
        values = [{"tag": k, "simple_value": v} for k, v in numbers.items() if k != "steps"]
        self._append(numbers["seconds"], step=steps, summary={"value": values})

    def close(self, *, failed: bool) -> None:
        if self._writer:
            self._writer.close()

    def _append(self, seconds: float, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=self._origin + seconds, **fields).SerializeToString())
        self._writer.flush()

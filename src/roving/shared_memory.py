"""The standard library's named shared memory. Sent to another host, it raises and says why."""

from multiprocessing.shared_memory import ShareableList, SharedMemory

__all__ = ["ShareableList", "SharedMemory"]

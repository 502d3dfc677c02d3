"""Keep a worker's import of a module from changing an SQLite file again.

A statement that would change one is skipped. A transaction that was rolled back afterwards would
lock out the driver and the other workers for as long as the import took.
"""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

_SPACE = r"(?is)(?:\s|--[^\n]*\n|/\*.*?\*/)*+"
_BEGIN_OR_END = re.compile(rf"{_SPACE}(begin|commit|end|savepoint|release)\b")
# These lose nothing, and a machine that was not sent the file needs its tables.
_HARMLESS = re.compile(rf"{_SPACE}(create|begin|explain)\b")
_TRANSACTION = "Transaction", b"Transaction"  # Which it is depends on `text_factory`.


class DatabaseGuard:
    """Makes connections that change only the files that `may_change` allows, until `close`."""

    def __init__(self, may_change: Callable[[str], bool]) -> None:
        self._may_change = may_change
        self._is_open = True
        self._has_skipped = False

    def close(self) -> None:
        self._is_open = False

    def connect(self, real: Any, database: Any, *args: Any, **options: Any) -> Any:
        path = os.fsdecode(database)
        if path.startswith("file:"):
            path = unquote(urlsplit(path).path)
        # A database in memory is as good as a new file. The fifth of `args` would be the factory.
        if not self._may_change(os.path.realpath(path)) and len(args) < 5:
            options["factory"] = self._connection_class(options.get("factory", sqlite3.Connection))
        return real(database, *args, **options)

    def _connection_class(self, base: Any) -> type:
        def cursor(connection: Any, factory: Any = sqlite3.Cursor) -> Any:
            return base.cursor(connection, self._cursor_class(factory))

        def through_cursor(name: str) -> Callable[..., Any]:
            return lambda connection, *args: getattr(connection.cursor(), name)(*args)

        names = "execute", "executemany", "executescript"
        return self._subclass(base, cursor=cursor, **{name: through_cursor(name) for name in names})

    def _cursor_class(self, base: Any) -> type:
        def execute(cursor: Any, sql: str, values: Any = ()) -> Any:
            return self._run(base.execute, cursor, sql, values, values)

        def executemany(cursor: Any, sql: str, rows: Any) -> Any:
            rows = [*rows]
            return self._run(base.executemany, cursor, sql, rows, rows[0]) if rows else cursor

        def executescript(cursor: Any, script: str) -> Any:
            for sql in _statements(script):  # Each commits, so the script's `COMMIT` would fail.
                if not _BEGIN_OR_END.match(sql):
                    self._run(lambda cursor, sql, _: base.executescript(cursor, sql), cursor, sql)
            return cursor

        return self._subclass(
            base, execute=execute, executemany=executemany, executescript=executescript
        )

    def _subclass(self, base: Any, **methods: Callable[..., Any]) -> type:
        """Return a subclass that has these methods until the guard is closed."""
        if not isinstance(base, type):  # A factory may be a function.
            return base  # type: ignore[no-any-return]

        def while_open(name: str) -> property:
            return property(
                lambda own: (methods[name] if self._is_open else getattr(base, name)).__get__(own)
            )

        return type(base.__name__, (base,), {name: while_open(name) for name in methods})

    def _run(self, method: Any, cursor: Any, sql: str, values: Any = (), first: Any = ()) -> Any:
        try:
            if not self._would_change(cursor.connection, sql, first):
                return method(cursor, sql, values)
            self._has_skipped = True
        except sqlite3.OperationalError as error:
            # A table whose `DROP` was skipped cannot be made again.
            if not (self._has_skipped and error.sqlite_errorcode == sqlite3.SQLITE_ERROR):
                raise
        # SQLite ignores an unknown pragma. An empty statement may raise the last error again.
        return sqlite3.Cursor.execute(cursor, "pragma skipped")

    def _would_change(self, connection: sqlite3.Connection, sql: str, values: Any) -> bool:
        """Ask SQLite which files a statement would begin to write."""
        if _HARMLESS.match(sql):
            return False
        with contextlib.closing(sqlite3.Cursor(connection)) as cursor:
            try:
                steps = cursor.execute(f"explain {sql}", values).fetchall()
            except sqlite3.Error:  # It is empty, or will raise its own error.
                return False
            written = {db for _, op, db, is_write, *_ in steps if is_write and op in _TRANSACTION}
            files = cursor.execute("pragma database_list").fetchall()
        paths = (os.fsdecode(path) for db, _, path in files if path and db in written)
        return not all(map(self._may_change, paths))


def _statements(script: str) -> Iterator[str]:
    start = 0
    for end in re.finditer(";", script):
        if sqlite3.complete_statement(sql := script[start : end.end()]):
            yield sql
            start = end.end()
    yield script[start:]

"""The Markdown that the generated pages share."""

from collections.abc import Iterable, Sequence

NOTE = "Made by tools/generate.py from the source. Change that, and run it again."


def page(title: str, *parts: str) -> str:
    """Join a page's parts, leaving out the empty ones."""
    blocks = [f"# {title}", f"<!-- {NOTE} -->", *(part.strip() for part in parts)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Write a table, or nothing if it has no rows."""
    body = [[one_line(cell).replace("|", r"\|") for cell in row] for row in rows]
    lines = [heads, ["---"] * len(heads), *body] if body else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def one_line(text: str) -> str:
    return " ".join(text.split())


def code(text: str, language: str) -> str:
    return f"```{language}\n{text.strip()}\n```"

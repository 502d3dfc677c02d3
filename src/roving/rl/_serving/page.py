"""An OpenAPI description as one page that loads nothing, since clusters are often offline."""

import json
import shlex
from collections.abc import Iterable, Iterator
from html import escape

from roving.rl._serving.calls import Json

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem }
pre { background: #8882; padding: .75rem; overflow: auto; max-height: 24rem }
table { border-collapse: collapse; width: 100% }
td, th { border-bottom: 1px solid #8884; padding: .3rem 1rem .3rem 0; text-align: left }
</style>"""


def render(description: Json) -> str:
    info, components = description["info"], description["components"]
    parts = [_HEAD, _tag("title", info["title"]), _tag("h1", info["title"])]
    parts += _tag("p", info["description"]), '<p><a href="openapi.json">openapi.json</a></p>'
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            parts += _operation(method.upper(), path, operation)
    for name, schema in components["schemas"].items():
        parts += _tag("h2", name), _tag("pre", json.dumps(schema, indent=2, ensure_ascii=False))
    refusals = [(status, each["description"]) for status, each in components["responses"].items()]
    return "\n".join([*parts, _tag("h2", "Refusals"), _table(("Status", "Code"), refusals)])


def _operation(method: str, path: str, operation: Json) -> Iterator[str]:
    yield _tag("h2", f"{method} {path}")
    yield _tag("p", operation["summary"])
    command = f'curl "$URL{path}" -H "Authorization: Bearer $ROVING_TOKEN"'
    if body := operation.get("requestBody"):
        content = body["content"]["application/json"]
        required = content["schema"]["required"]
        fields = [
            (name, _kind(field), "yes" if name in required else "no", field["description"])
            for name, field in content["schema"]["properties"].items()
        ]
        yield _table(("Field", "Type", "Required", "Meaning"), fields)
        data = shlex.quote(json.dumps(content["example"])) if "example" in content else "@body.json"
        command += f" \\\n  -d {data}"
    yield _tag("pre", command)
    reply = operation["responses"]["200"]["content"]["application/json"]["schema"]
    if fields_of_reply := reply.get("properties"):
        listed = ", ".join(f"{name} ({_kind(field)})" for name, field in fields_of_reply.items())
        yield _tag("p", f"The reply has {listed}.")


def _kind(schema: Json) -> str:
    schema = schema.get("anyOf", [schema])[0]
    return str(schema.get("type") or schema["$ref"].rpartition("/")[2])


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [[_tag("th", head) for head in heads]]
    lines += [[_tag("td", cell) for cell in row] for row in rows]
    return f"<table>{''.join('<tr>' + ''.join(line) + '</tr>' for line in lines)}</table>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"

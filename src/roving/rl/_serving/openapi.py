"""The server's OpenAPI description, with the spaces that it really has."""

import msgspec

import roving
from roving.rl._serving.calls import CALLS, LARGEST, Call, Json
from roving.rl._serving.forms import Forms

_MEANINGS = {
    "episode_id": "Names the episode. If /start_episode is given none, it makes one.",
    "training_enabled": "If false, the policy takes its best action and learns nothing.",
    "observation": "What the simulator shows now.",
    "action": "The action for that observation.",
    "reward": "Added to the reward for the action before this call.",
    "truncated": "True if the episode was cut short, as by a time limit, and could have gone on.",
    "sequence": "Higher with each call of an episode. Its last call, sent again unchanged, "
    "counts once and gets the same reply. A start needs an episode_id for that.",
}
_REFUSALS = {
    "400": "not_json: the body is not JSON, which has no NaN or infinity.",
    "401": "unauthorized: the token is missing or wrong.",
    "404": "unknown_episode: it was never started, or the server has restarted since.",
    "408": "incomplete: the body stopped arriving.",
    "409": "episode_open, episode_ended or out_of_sequence.",
    "410": "episode_abandoned: it was silent for too long.",
    "413": "too_large: the body is over the limit.",
    "422": "invalid: a field is missing or unknown, or has the wrong type, shape or range.",
    "429": "too_many_episodes: as many are open as may be.",
}
_LARGEST_EXAMPLE_BYTES = 2000


def describe(forms: Forms, title: str) -> Json:
    text, error = {"type": "string"}, _reference("schemas", "Error")
    replies = {
        "/start_episode": _object(episode_id=text, training_enabled={"type": "boolean"}),
        "/get_action": _object(action=_reference("schemas", "Action")),
        "/end_episode": _object(**{"return": {"type": "number"}}, steps={"type": "integer"}),
    }
    refusals = {status: _reference("responses", status) for status in _REFUSALS}
    paths = {
        path: {
            "post": {
                "operationId": path[1:],
                "summary": call.__doc__,
                "requestBody": {"required": True, **_request(call, forms)},
                "responses": {"200": _response("Done.", replies.get(path, _object())), **refusals},
            }
        }
        for path, call in CALLS.items()
    }
    status = {
        "operationId": "status",
        "summary": "Counts of episodes, actions and steps since the server started.",
        "responses": {"200": _response("Done.", {"type": "object"}), "401": refusals["401"]},
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": title,
            "version": roving.__version__,
            "description": "Start an episode, ask for an action at each observation, report "
            "rewards, and end it. Send the header `Authorization: Bearer TOKEN` with each call. "
            f"A body may have up to {forms.body_limit:,} bytes, and a number may be up to "
            f"{LARGEST:g} either way. A call that is refused changes nothing.",
        },
        "security": [{"token": []}],
        "paths": paths | {"/status": {"get": status}},
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {
                "Observation": forms.observation.schema(),
                "Action": forms.action.schema(),
                "Error": _object(error=text, code=text),
            },
            "responses": {key: _response(meaning, error) for key, meaning in _REFUSALS.items()},
        },
    }


def _request(call: type[Call], forms: Forms) -> Json:
    schema = msgspec.json.schema(call)["$defs"][call.__name__]
    examples = {"episode_id": "first", "reward": 1.0}
    for name, form in (("observation", forms.observation), ("action", forms.action)):
        if name in schema["properties"]:
            schema["properties"][name] = _reference("schemas", name.title())
            examples[name] = form.example()
    fields = schema["properties"]
    schema["properties"] = {
        name: fields[name] | {"description": meaning}
        for name, meaning in _MEANINGS.items()
        if name in fields
    }
    example = {name: examples[name] for name in ("episode_id", *schema["required"])}
    is_short = len(msgspec.json.encode(example)) <= _LARGEST_EXAMPLE_BYTES
    content = {"schema": schema, **({"example": example} if is_short else {})}
    return {"content": {"application/json": content}}


def _response(meaning: str, schema: Json) -> Json:
    return {"description": meaning, "content": {"application/json": {"schema": schema}}}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _reference(section: str, name: str) -> Json:
    return {"$ref": f"#/components/{section}/{name}"}

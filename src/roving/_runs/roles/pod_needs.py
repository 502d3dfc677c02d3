"""A container's requests and limits, as the resources of a role."""

import math
import re

from roving._resources import Resources
from roving._runs.roles.fields import Field, nearest
from roving._runs.roles.target import Target

_GPU = "nvidia.com/gpu"
_EXAMPLES = {"cpu": "2 or 500m", "memory": "4Gi or 512Mi", _GPU: "1"}
_UNITS: dict[str, float] = {
    **{unit: 1000.0**power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", 1)},
}
_QUANTITY = rf"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)({'|'.join(_UNITS)})"
_MOST = {"cpu": 1e6, "memory": 2.0**49, _GPU: 1e6}

_Amounts = dict[str, float]


def needs_of(resources: Field, target: Target) -> Resources:
    requests, limits = (
        _amounts(resources["requests"], target),
        _amounts(resources["limits"], target),
    )
    for key in requests.keys() & limits.keys():
        if requests[key] > limits[key]:
            resources["requests"][key].must_be(
                f"at most its limit, {resources['limits'][key].text()}"
            )
    if resources["claims"] and not target.has_pods:
        target.cannot_honour(resources["claims"], "it has no pods")
    amounts = _as_the_engine_takes_them(requests, limits, resources, target)
    cpu, gpu, memory = (amounts.get(key) for key in ("cpu", _GPU, "memory"))
    return Resources(
        round(cpu, 6) if cpu else None,
        None if gpu is None else int(gpu),
        math.ceil(memory / 2**20) if memory else None,
    )


def _as_the_engine_takes_them(
    requests: _Amounts, limits: _Amounts, resources: Field, target: Target
) -> _Amounts:
    """A role has one number for each, which some engines reserve and some enforce."""
    amounts, asked = limits | requests, resources["requests"]
    if target.has_pods:
        return amounts
    enforced = ["memory"] if target.has_apptainer else ["cpu", "memory"] * target.takes_images
    for key in ("cpu", "memory"):
        if key in limits and key in enforced:
            amounts[key] = limits[key]
        elif key in limits and not (target.has_apptainer and amounts[key] == limits[key]):
            target.cannot_honour(resources["limits"][key], "nothing holds a replica to it")
        elif key in requests and key in enforced and target.has_apptainer:
            asked[key].note(f"is a limit too on {target.name}. To allow more, add a limit.")
        elif key in requests and key in enforced:
            target.cannot_honour(asked[key], "it reserves nothing, and a request is no limit")
            del amounts[key]
    return amounts


def _amounts(table: Field, target: Target) -> _Amounts:
    amounts = {}
    for key, field in table.table().items():
        if key in _EXAMPLES:
            if (amount := _amount(key, field)) is not None:
                amounts[key] = amount
        elif not re.fullmatch(r".+/.+|ephemeral-storage|hugepages-.+", key):
            advice = nearest(
                _GPU if "gpu" in key.lower() else key, [*_EXAMPLES, "ephemeral-storage"]
            )
            field.wrong(f"is not a known resource. {advice}")
        elif _amount(key, field) is not None and not target.has_pods:
            target.cannot_honour(field, f"it knows only cpu, memory and {_GPU}")
    return amounts


def _amount(key: str, field: Field) -> float | None:
    found = re.fullmatch(_QUANTITY, field.text().strip())
    amount = float(found[1]) * _UNITS[found[2]] if found else math.inf
    if amount >= _MOST.get(key, math.inf) or (key == _GPU and amount % 1):
        field.must_be(f"a quantity such as {_EXAMPLES.get(key, '1 or 10Gi')}")
    elif found and key == "memory" and 0 < amount < 2**20:
        field.must_be("more than a few bytes", f"Did you mean {found[1]}Mi?")
    else:
        return amount
    return None

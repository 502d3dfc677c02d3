"""A container's requests and limits, within what its namespace demands.

Roving would set no CPU limit, since one only throttles. But a quota on limits refuses a pod that
has none, and a LimitRange gives it a default that may be less than its request.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from roving._config.resources import quantity
from roving._errors import UsageError
from roving.backends import Resources
from roving.backends._kubernetes.api import Object

GPU = "nvidia.com/gpu"
# Without a request, the scheduler sees no reason to use a second node.
_LEAST_CPU = 0.1
_MEGABYTE = 1 << 20
_SCOPES_OF_OUR_PODS = {"NotBestEffort", "NotTerminating"}


class Bounds(NamedTuple):
    """What a namespace demands of a container's CPUs, or of its megabytes."""

    least: float = 0
    most: float = math.inf
    ratio: float = math.inf
    """How many times its request its limit may be."""
    default_request: float = 0
    default_limit: float = 0
    needs_request: bool = False
    needs_limit: bool = False


def bounds_of(limit_ranges: Iterable[Object], quotas: Iterable[Object]) -> dict[str, Bounds]:
    """Gather a namespace's demands, for each of `cpu` and `memory` that it has any about."""
    ranges = [item for each in limit_ranges for item in each["spec"].get("limits") or ()]
    ranges = [item for item in ranges if item["type"] in ("Container", "Pod")]
    hard = [
        spec.get("hard", {})
        for spec in (quota["spec"] for quota in quotas)
        if not spec.get("scopeSelector") and set(spec.get("scopes", ())) <= _SCOPES_OF_OUR_PODS
    ]
    found = {name: _bounds(name, ranges, hard) for name in ("cpu", "memory")}
    return {name: bounds for name, bounds in found.items() if bounds != Bounds()}


def _bounds(name: str, ranges: list[Object], quotas: list[Object]) -> Bounds:
    def given(key: str) -> list[str]:
        return [item[key][name] for item in ranges if name in item.get(key, ())]

    def amounts(key: str) -> list[float]:
        return [_amount(name, text) for text in given(key)]

    # Half of a quota, so that a driver leaves room for a worker.
    shares = [_amount(name, each[key]) / 2 for each in quotas if (key := f"limits.{name}") in each]
    ratios = [number(text) for text in given("maxLimitRequestRatio")]
    is_counted = any(each.keys() & {name, f"requests.{name}"} for each in quotas)
    return Bounds(
        least=max(amounts("min"), default=0),
        most=min(amounts("max") + shares, default=math.inf),
        ratio=min(ratios, default=math.inf),
        default_request=min(amounts("defaultRequest"), default=0),
        default_limit=min(amounts("default"), default=0),
        needs_request=bool(is_counted or given("min")),
        needs_limit=bool(shares or ratios or given("max") or given("default")),
    )


def resources(needs: Resources, cpu_limit: float = 0) -> Object:
    """Describe a container's resources as the user asked for them."""
    if cpu_limit and (needs.cpu or 0) > cpu_limit:
        raise UsageError(
            f"A pod asks for {needs.cpu:g} CPUs, but `cpu_limit` is {cpu_limit:g}. "
            "Raise --cpu-limit, or leave it out."
        )
    whole: Object = {}
    if needs.memory:
        whole["memory"] = _text("memory", needs.memory)
    if needs.gpu:
        whole[GPU] = str(needs.gpu)
    request = _text("cpu", needs.cpu or min(_LEAST_CPU, cpu_limit or math.inf))
    limit = {"cpu": _text("cpu", cpu_limit)} if cpu_limit else {}
    return {"requests": {"cpu": request, **whole}, "limits": limit | whole}


def usual(needs: Resources, workers: int = 1) -> dict[str, float]:
    """Return the limits of a container that must have some, where nothing else gives them."""
    return {"cpu": needs.cpu or workers, "memory": needs.memory or 2048 * workers}


def fitted(given: Object, bounds: Mapping[str, Bounds], usual: Mapping[str, float]) -> Object:
    """Add to a container's resources what its namespace demands. Nothing that is set is lowered."""
    requests, limits = dict(given.get("requests", {})), dict(given.get("limits", {}))
    for name, demand in bounds.items():
        limit = _amount(name, limits.get(name, 0))
        request = _amount(name, requests.get(name, 0)) or limit  # As Kubernetes would have it.
        if not request and (demand.needs_request or demand.needs_limit):
            request = min(demand.default_request or usual[name] / 8, demand.most)
        request = max(request, demand.least)
        if limit:
            limit = max(limit, demand.least)
        elif demand.needs_limit:
            wanted = min(demand.default_limit or usual[name], demand.most)
            limit = max(request, min(wanted, max(request * demand.ratio, usual[name])))
        if limit:
            limits[name] = _text(name, limit)
            request = max(request, _amount(name, limits[name]) / demand.ratio)
        if request:
            requests[name] = _text(name, request)
    return {**given, "requests": requests, "limits": limits}


def advice(bounds: Mapping[str, Bounds], cpu_limit: float) -> str:
    """Tell the user which limits Roving chooses. It is empty if the namespace has its own."""
    most = {
        name: min(usual(Resources())[name], demand.most)
        for name, demand in bounds.items()
        if demand.needs_limit and not demand.default_limit
    }
    chosen = []
    if "cpu" in most and not cpu_limit:
        chosen.append(f"{most['cpu']:g} CPU (--cpu-limit)")
    if "memory" in most:
        chosen.append(f"{most['memory']:.0f} MB (--memory, --worker-memory)")
    if not chosen:
        return ""
    return (
        "The namespace demands limits, so a driver or a worker that asks for no amount may use "
        f"{' and '.join(chosen)}."
    )


def held_by(pod: Object) -> Resources:
    """Return the CPUs and GPUs that a pod's containers request together."""
    asked = [each.get("resources", {}).get("requests", {}) for each in pod.get("containers", ())]
    cpu, gpu = (sum(number(each.get(name, 0)) for each in asked) for name in ("cpu", GPU))
    return Resources(round(cpu, 3), int(gpu))


def has_one_job_left(quota: Object) -> bool:
    """Whether other Jobs have left room for just one more in a quota."""
    status = quota.get("status", {})
    hard, used = (
        number(status.get(key, {}).get("count/jobs.batch", 0)) for key in ("hard", "used")
    )
    return used > 0 and hard - used == 1


def amounts_in(refusal: str) -> list[dict[str, float]]:
    """Read what a pod that has exceeded a quota asks for, what is in use, and the limits."""
    match = re.search(r"requested: (\S+), used: (\S+), limited: (\S*[^\s.])", refusal)
    lists = (
        re.findall(r"([^,=]+)=([^,]+)", text) for text in (match.groups() if match else [""] * 3)
    )
    return [{key: number(amount) for key, amount in pairs} for pairs in lists]


def could_fit(refusal: str) -> bool:
    """Whether a pod that has exceeded a quota would fit in it if no other pod were there."""
    asked, _, hard = amounts_in(refusal)
    return all(asked[key] <= hard[key] for key in asked.keys() & hard.keys())


def number(given: object) -> float:
    """Read a quantity, or raise `UsageError`."""
    if (amount := quantity(str(given))) is None:
        raise UsageError(f'{given!r} in pod_template is not a quantity, as "500m" or "2Gi" is.')
    return amount


def _amount(name: str, given: object) -> float:
    return number(given) / (_MEGABYTE if name == "memory" else 1)


def _text(name: str, amount: float) -> str:
    if name == "cpu":
        return f"{math.ceil(round(amount * 1000, 6))}m"
    # A bound such as 1G is no whole number of megabytes, and rounding up would pass it.
    return (
        f"{amount:.0f}Mi" if amount == int(amount) else str(math.ceil(round(amount * _MEGABYTE, 3)))
    )

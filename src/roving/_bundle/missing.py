"""Why a job could not import a module, as seen from the machine that shipped its code."""

import os
import re
import sys
from importlib import metadata, util

from roving._bundle.requirements import of_roving


def explain(
    module: str,
    this_side: str,
    image: str,
    shipped: str | None,
    remedy: str,
    runs_roving: bool = True,
) -> str:
    """Explain why a job lacks `module`, by where this machine has it, and say what to do."""
    top = module.partition(".")[0]
    for package in metadata.packages_distributions().get(top, ()):
        place = f"the image {image}" if image else "the job's machine"
        facts = f"{this_side} has {package} {metadata.version(package)}; {place} has none."
        if image and runs_roving and package.lower() in _needed_by_drivers():
            return (
                f"{facts} A driver needs Roving's own dependencies. Roving adds them if "
                "that image is not `image`, but `base_image` or a Dockerfile's FROM."
            )
        return f"{facts} {remedy}"
    origin = getattr(sys.modules.get(top), "__file__", None)
    if not (origin := origin or getattr(util.find_spec(top), "origin", None)):
        return f"{this_side} has no {top} either. Add it to requirements.txt or pyproject.toml."
    if shipped and os.path.realpath(origin).startswith(f"{shipped}/"):
        return f"{this_side} has it at {origin}, which was not shipped. Add it with --include."
    return f"{this_side} has it at {origin}, outside the folder that is shipped."


def _needed_by_drivers() -> set[str]:
    try:
        return {re.split(r"[^\w-]", line)[0] for line in of_roving({"kubernetes"}, pinned=False)}
    except metadata.PackageNotFoundError:  # This is a shipped copy.
        return set()

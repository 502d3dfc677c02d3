"""Building and pushing, with the `docker` command: it has the user's logins, and BuildKit."""

import os
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from roving._errors import RovingError, UsageError
from roving._notices import inform
from roving._settings import Settings
from roving._shipping.context import fill
from roving._shipping.dockerfile import SECRET
from roving._shipping.environment import slug_of
from roving._shipping.logins import hidden
from roving._shipping.recipe import Recipe, for_project, for_roving

_LOG_LINES = 40


def provide(
    settings: Settings,
    extras: Collection[str],
    *,
    push: bool = False,
    platform: str = "",
    volumes: Collection[str] = (),
    host: str = "",
    bare: bool = False,
) -> str:
    """The name of the working folder's image, which exists unless this is a dry run.

    A `bare` one has only what Roving itself needs.
    """
    root, engine = os.getcwd(), ["--host", host] if host else []
    try:
        if bare:
            recipe = for_roving(settings, extras, platform)
        else:
            recipe = for_project(root, settings, extras, platform, volumes)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    # The repository is left out of a local image's name, so that like projects share one.
    local = f"roving-environment:{recipe.digest}"
    image = f"{settings.registry.rstrip('/')}/{slug_of(root)}:{recipe.digest}" if push else local
    if settings.dry_run or (push and _docker("manifest", "inspect", image).returncode == 0):
        return image
    if _docker(*engine, "image", "inspect", local).returncode:
        inform(f"Building {image} from {recipe.origin}. A code edit will not need this again.")
        if recipe.context and recipe.context.credentials:
            inform(f"Credentials are left out of it: {', '.join(recipe.context.credentials)}.")
        _build(recipe, local, engine)
    if push:
        _check(_docker("tag", local, image), f"Could not name the image {image}", "")
        advice = f"Log in with `docker login {settings.registry.partition('/')[0]}`."
        _check(_docker("push", image), f"Could not push {image}", advice)
    return image


def _build(recipe: Recipe, image: str, engine: list[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        dockerfile, context = Path(scratch, "Dockerfile"), Path(scratch, "context")
        dockerfile.write_text(recipe.dockerfile)
        context.mkdir()
        if recipe.context:
            fill(context, os.getcwd(), recipe.context)
        else:
            for name, content in recipe.files.items():
                (context / name).parent.mkdir(parents=True, exist_ok=True)
                (context / name).write_bytes(content)
                (context / name).chmod(0o755)  # A package's build may run a script.
        options = ["--platform", recipe.platform] if recipe.platform else []
        options += ["--force-rm", "--tag", image, "--file", str(dockerfile)]
        variables = {}
        if recipe.logins.hosts:
            (netrc := Path(scratch, "netrc")).write_bytes(recipe.logins.as_netrc().encode())
            options += ["--secret", f"id={SECRET},src={netrc}"]
            variables["DOCKER_BUILDKIT"] = "1"  # Before Docker 23 it is not the default.
        done = _docker(*engine, "build", *options, str(context), **variables)
    advice = "Mend it, or give --image."
    if recipe.context:
        advice += " If it needs a file that was left out, name that with --include."
    if recipe.logins.hosts:
        hosts = ", ".join(recipe.logins.hosts)
        advice += f" The login for {hosts} is lent as a build secret, which needs BuildKit."
    _check(done, f"Could not build an image from {recipe.origin}", advice)


def _docker(*arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            ["docker", *arguments],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except FileNotFoundError:
        raise RovingError(
            "Building an image needs the `docker` command. Install Docker, or give --image."
        ) from None


def _check(done: subprocess.CompletedProcess[str], failure: str, advice: str) -> None:
    if done.returncode:
        log = hidden("\n".join(done.stdout.strip().splitlines()[-_LOG_LINES:]))
        raise RovingError(f"{failure}:\n\n{log}\n\n{advice}".strip())

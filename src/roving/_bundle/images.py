"""Building and pushing images, and looking up what an image runs by itself.

Building uses the `docker` command, which has the user's logins and BuildKit. A look-up asks the
engine or the registry, and does not pull the image.
"""

import base64
import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from roving._bundle.bundle import project_folder
from roving._bundle.credentials import hidden
from roving._bundle.dockerfile import SECRET
from roving._bundle.environment import slug_of
from roving._bundle.recipe import Recipe, fill, for_project, for_roving
from roving._config import Settings
from roving._errors import RovingError, UsageError
from roving._messages import inform

_LOG_LINES = 40

_SECONDS = 15
_MOST_BYTES = 4 << 20
_HUB, _HUB_LOGIN = "registry-1.docker.io", "https://index.docker.io/v1/"
_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_IDENTITY_TOKEN = "<token>"
"""A user name that means that the secret is to be traded for a token."""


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
    """Return the name of the working folder's image. Build it if need be, unless this is a dry run.

    A `bare` image has only what Roving itself needs.
    """
    root, engine = project_folder(), ["--host", host] if host else []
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
        _build(recipe, root, local, engine)
    if push:
        _check(_docker("tag", local, image), f"Could not name the image {image}", "")
        advice = f"Log in with `docker login {settings.registry.partition('/')[0]}`."
        _check(_docker("push", image), f"Could not push {image}", advice)
    return image


def _build(recipe: Recipe, root: str, image: str, engine: list[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        dockerfile, context = Path(scratch, "Dockerfile"), Path(scratch, "context")
        dockerfile.write_text(recipe.dockerfile, "utf-8")
        context.mkdir()
        if recipe.context:
            fill(context, root, recipe.context)
        else:
            for name, content in recipe.files.items():
                (context / name).parent.mkdir(parents=True, exist_ok=True)
                (context / name).write_bytes(content)
                (context / name).chmod(0o755)  # A package's build may run a script.
        options = ["--platform", recipe.platform] if recipe.platform else []
        options += ["--force-rm", "--tag", image, "--file", str(dockerfile)]
        if recipe.logins.hosts:
            (netrc := Path(scratch, "netrc")).write_bytes(recipe.logins.as_netrc().encode())
            options += ["--secret", f"id={SECRET},src={netrc}"]
        # Before Docker 23, BuildKit is not the default.
        variables = {"DOCKER_BUILDKIT": "1"} if "--mount=" in recipe.dockerfile else {}
        done = _docker(*engine, "build", *options, str(context), **variables)
    advice = "Mend it, or give --image."
    if recipe.context:
        advice += " If it needs a file that was left out, name that with --include."
    if recipe.logins.hosts:
        hosts = ", ".join(recipe.logins.hosts)
        advice += f" The login for {hosts} is lent as a build secret, which needs BuildKit."
    elif variables and not recipe.context:
        advice += " An address seems to hold a token, and to keep that out of it needs BuildKit."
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


class Entrypoint(NamedTuple):
    """What an image runs when it is given no command."""

    program: list[str]
    default_arguments: list[str]
    workdir: str


def look_up(image: str, engine: str = "", platform: str = "") -> Entrypoint:
    """Return an image's entry point, from the Docker engine if it has it, or else its registry."""
    inspect = ["image", "inspect", "--format", "{{json .Config}}", "--", image]
    config = _answer_of(["docker", *(["--host", engine] if engine else []), *inspect])
    registry = _Registry(image)
    try:
        config = config or registry.config(platform or "linux/amd64")
        program, arguments = (list(config.get(key) or ()) for key in ("Entrypoint", "Cmd"))
        return Entrypoint(program, arguments, config.get("WorkingDir") or "")
    except urllib.error.HTTPError as error:
        error.close()
        advice = f" (try `docker login {registry.host}`)" if error.code in (401, 403) else ""
        raise RovingError(f"{registry.host} answers {error.code} {error.reason}{advice}") from None
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise RovingError(f"{registry.host} cannot be reached ({reason})") from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise RovingError(f"{registry.host} does not answer as a registry does") from None


class _Registry:
    """A client for the few calls that read one image's configuration from its registry."""

    def __init__(self, image: str) -> None:
        name, _, digest = image.partition("@")
        first, slash, rest = name.partition("/")
        has_host = slash and (re.search("[.:]", first) or first == "localhost")
        self.host, name = (first, rest) if has_host else ("docker.io", name)
        repository, _, tag = name.partition(":")
        self._is_hub = self.host in ("docker.io", "index.docker.io", _HUB)
        if self._is_hub and "/" not in repository:
            repository = f"library/{repository}"
        scheme = "http" if _is_loopback(f"//{self.host}") else "https"
        self._url = f"{scheme}://{_HUB if self._is_hub else self.host}/v2/{repository}"
        self._scope, self._version = f"repository:{repository}:pull", digest or tag or "latest"
        self._authorization = ""

    def config(self, platform: str) -> Any:
        manifest = self._get(f"manifests/{self._version}")
        if listed := manifest.get("manifests"):
            # Any platform's will do, rather than none. Attestations are listed as "unknown".
            ranks = {"/".join(platform.split("/")[:2]): 0, "unknown/unknown": 2}
            best = min(listed, key=lambda each: ranks.get(_platform_of(each), 1))
            manifest = self._get(f"manifests/{best['digest']}")
        return self._get(f"blobs/{manifest['config']['digest']}").get("config") or {}

    def _get(self, path: str) -> Any:
        try:
            return _fetch(f"{self._url}/{path}", self._authorization)
        except urllib.error.HTTPError as error:
            if error.code != 401 or self._authorization:
                raise
            error.close()
            self._authorization = self._authorize(error.headers.get("WWW-Authenticate", ""))
        return _fetch(f"{self._url}/{path}", self._authorization)

    def _authorize(self, challenge: str) -> str:
        """Answer a registry's challenge, and return the Authorization header to use."""
        user, secret = _login(_HUB_LOGIN if self._is_hub else self.host)
        basic = f"Basic {base64.b64encode(f'{user}:{secret}'.encode()).decode()}" if secret else ""
        if not challenge.lower().startswith("bearer"):
            return basic
        terms = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm, query = terms["realm"], {"service": terms.get("service", ""), "scope": self._scope}
        is_local = realm.startswith("http://") and _is_loopback(realm) and _is_loopback(self._url)
        if not (realm.startswith("https://") or is_local):
            raise RovingError(f"{self.host} asks for a login at {realm}, which is not HTTPS")
        if user == _IDENTITY_TOKEN:
            query |= {"grant_type": "refresh_token", "refresh_token": secret, "client_id": "roving"}
            granted = _fetch(realm, form=urlencode(query).encode())
        else:
            granted = _fetch(f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}", basic)
        return f"Bearer {granted.get('token') or granted['access_token']}"


def _platform_of(entry: Any) -> str:
    return "/".join(entry.get("platform", {}).get(key, "") for key in ("os", "architecture"))


def _is_loopback(url: str) -> bool:
    return bool(re.match(r"(https?:)?//(localhost|127(\.\d+){3})(:\d+)?(/|$)", url))


def _fetch(url: str, authorization: str = "", form: bytes | None = None) -> Any:
    request = urllib.request.Request(url, form, {"Accept": ", ".join(_MANIFESTS) + ", */*"})
    if authorization:  # Blobs are redirected to a store, which must not see it.
        request.add_unredirected_header("Authorization", authorization)
    proxies = urllib.request.ProxyHandler({} if _is_loopback(url) else None)
    with urllib.request.build_opener(proxies).open(request, timeout=_SECONDS) as response:
        return json.loads(response.read(_MOST_BYTES))


def _login(server: str) -> tuple[str, str]:
    """The user and secret that `docker login` has kept, if any."""
    folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    with contextlib.suppress(OSError, AttributeError, LookupError, TypeError, ValueError):
        with open(os.path.join(folder, "config.json"), "rb") as file:
            config = json.load(file)
        helper = config.get("credHelpers", {}).get(server) or config.get("credsStore")
        if kept := helper and _answer_of([f"docker-credential-{helper}", "get"], server):
            return kept["Username"], kept["Secret"]
        auths = {_host_of(key): value for key, value in config["auths"].items()}
        if token := auths[_host_of(server)].get("identitytoken"):
            return _IDENTITY_TOKEN, token
        user, _, secret = base64.b64decode(auths[_host_of(server)]["auth"]).decode().partition(":")
        return user, secret
    return "", ""


def _host_of(server: str) -> str:
    return urlsplit(server if "//" in server else f"//{server}").netloc


def _answer_of(command: list[str], question: str = "") -> Any:
    """The JSON that a program prints, or None if it is missing or fails."""
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        done = subprocess.run(
            command, input=question, capture_output=True, text=True, timeout=_SECONDS, check=True
        )
        return json.loads(done.stdout)
    return None

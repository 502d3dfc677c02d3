"""Made-up packages, and an index that serves them to those who log in."""

import base64
import contextlib
import hashlib
import http.server
import os
import threading
import zipfile
from importlib import metadata
from pathlib import Path

# A build tool that needs no package, and learns the dependencies only by running.
BUILD_TOOL = """
import pathlib, tomllib, zipfile
def build_wheel(folder, *settings, **more):
    name = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]["name"]
    needs = "".join(f"Requires-Dist: {x}\\n" for x in pathlib.Path("needs.txt").read_text().split())
    with zipfile.ZipFile(f"{folder}/{name}-1-py3-none-any.whl", "w") as wheel:
        head = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\n"
        wheel.writestr(f"{name}-1.dist-info/METADATA", head + needs)
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
        wheel.writestr(f"{name}.py", "MARK = 'built'")
    return f"{name}-1-py3-none-any.whl"
build_editable = build_wheel
"""


def source_tree(folder, name, needs=""):
    """The files of a package that must be built."""
    table = f'[project]\nname = "{name}"\nversion = "1"\ndynamic = ["dependencies"]\n'
    table += '[build-system]\nrequires = []\nbuild-backend = "tool"\nbackend-path = ["."]\n'
    files = {"pyproject.toml": table, "tool.py": BUILD_TOOL, "needs.txt": needs}
    return {f"{folder}/{name}": text for name, text in files.items()}


def make_wheel(folder, name, version, needs=(), mark=None):
    """Its one module has `MARK`, which is the version unless it is given."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    parts = {
        "METADATA": head + "".join(f"Requires-Dist: {need}\n" for need in needs),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    path = Path(folder, f"{name}-{version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for part, text in parts.items():
            wheel.writestr(zipfile.ZipInfo(f"{name}-{version}.dist-info/{part}"), text)
        wheel.writestr(zipfile.ZipInfo(f"{name}.py"), f"MARK = {mark or version!r}")
    return path


def copy_wheel(folder, name):
    """The wheel of a pure Python package that is installed here."""
    package = metadata.distribution(name)
    path = Path(folder, f"{name.replace('-', '_')}-{package.version}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for file in (file for file in package.files if file.suffix != ".pyc"):
            wheel.writestr(str(file), b"" if file.name == "RECORD" else file.read_binary())
    return path


def hash_of(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@contextlib.contextmanager
def index(folder, host="127.0.0.1", port=0, password=""):
    """Serve a folder of wheels, and give its address. With a password, the user is `me`."""
    login = f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def send_head(self):
            if password and self.headers["Authorization"] != login:
                return self.send_error(401)
            name = self.path.strip("/").replace("-", "_")
            if not (wheels := list(Path(folder).glob(f"{name}-*.whl"))):
                return super().send_head()
            links = (f'<a href="/{w.name}#sha256={hash_of(w)}">{w.name}</a>' for w in wheels)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f"<!DOCTYPE html>{''.join(links)}".encode())
            return None

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://{f'me:{password}@' if password else ''}{host}:{server.server_port}/"
        finally:
            server.shutdown()


def password():
    return f"made-up-{os.urandom(8).hex()}"

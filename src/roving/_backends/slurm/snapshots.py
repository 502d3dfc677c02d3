"""The copy of the code that a queued job will run, whatever is edited while it waits."""

import io
import os
import tarfile


def lay_out(parcel: bytes, folder: str, project: str) -> None:
    """What was not shipped, such as data, is linked, so that relative paths go on working."""
    os.makedirs(folder)
    with tarfile.open(fileobj=io.BytesIO(parcel)) as archive:
        archive.extraction_filter = lambda member, path: member  # It is the user's own.
        archive.extractall(folder)
    for name, content in (("parcel.tar.gz", parcel), (".rovingignore", b"*\n")):
        with open(os.path.join(folder, name), "wb") as file:
            file.write(content)
    code = os.path.join(folder, "code")
    for copy, _, _ in os.walk(code):
        original = os.path.normpath(os.path.join(project, os.path.relpath(copy, code)))
        for name in {*os.listdir(original)} - {*os.listdir(copy), "__pycache__"}:
            os.symlink(os.path.join(original, name), os.path.join(copy, name))

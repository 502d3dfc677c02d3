"""Write the files that are made from the source: the manual's reference, and keywords for editors.

Run `make generate` after changing a setting, a command's help or a public docstring. A test fails
while one of the files is stale.
"""

from api_page import api_page, backends_page, rl_page
from commands_page import commands_page
from keywords import PROJECT, launch_keywords, training_keywords
from settings_pages import algorithms_page, settings_page

FILES = {
    "src/roving/_config/keywords.py": launch_keywords,
    "src/roving/rl/_keywords.py": training_keywords,
    "docs/reference/settings.md": settings_page,
    "docs/reference/algorithms.md": algorithms_page,
    "docs/reference/commands.md": commands_page,
    "docs/reference/api.md": api_page,
    "docs/reference/rl-api.md": rl_page,
    "docs/reference/backend-api.md": backends_page,
}

if __name__ == "__main__":
    for path, write in FILES.items():
        (PROJECT / path).write_text(write())

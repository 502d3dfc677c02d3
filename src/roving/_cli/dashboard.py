"""`roving dashboard`"""

from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from typer import Option

from roving._cli.launch import is_inside_a_run
from roving._cli.output import show_result
from roving._errors import Stopped, require_extra
from roving._messages import say
from roving._variables import home


def dashboard(
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="P", min=0, max=65535, help="0 for any.")] = 9800,
) -> None:
    """Watch, compare, stop and submit runs in a browser.

    It prints a URL with its token, which is ROVING_TOKEN, or else one that is made.
    """
    from roving._web.listener import Address, Listener
    from roving._web.tokens import VARIABLE, token_for

    require_extra("web", "fastapi", "uvicorn", "httptools")
    from roving._dashboard import app

    token = token_for(Path(home(), "dashboard"))
    with (
        Listener(Address(host, port), offers_tls=False) as listener,
        app.dashboard(token.value, host, listener.ip) as served,
    ):
        listener.serve(served)
        url = f"{listener.url}/"
        if is_inside_a_run():  # Its output is kept in the run folder.
            say(f"The page asks for the token that is in {token.file or VARIABLE}.")
        else:
            say("Whoever has this URL can start programs as you. Ctrl-C ends only the dashboard.")
            url += f"#token={quote(token.value, safe='')}"
        try:
            show_result(url, url, as_json=False)
            while True:
                listener.check(wait_seconds=0.5)
        except Stopped:
            return

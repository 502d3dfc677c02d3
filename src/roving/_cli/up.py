"""`roving up`"""

from roving._cli.launch import Options, Target, registry_for_all, settings_in
from roving._cli.output import JsonFlag, show_result


def up(target: Target, options: Options = None, as_json: JsonFlag = False) -> None:
    """Ready a target for this project: a venv on each host, or an image."""
    from roving._runs import provision

    provision.up(target, registry_for_all | settings_in(options))
    show_result({"target": target}, f"{target} is ready.", as_json=as_json)

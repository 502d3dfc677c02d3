"""`roving down`"""

from roving._cli.launch import Options, Target, settings_in
from roving._cli.output import JsonFlag, show_result


def down(target: Target, options: Options = None, as_json: JsonFlag = False) -> None:
    """Remove what `up` put on a target's hosts. Run folders stay."""
    from roving._runs import provision

    removed = provision.down(target, settings_in(options))
    text = "\n".join(f"Removed {name}." for name in removed) or "There was nothing to remove."
    show_result({"removed": removed}, text, as_json=as_json)

"""`roving export`"""

from typing import Annotated

from typer import Option

from roving._cli.eval import PolicyArgument
from roving._cli.output import JsonFlag, show_result
from roving._errors import require_extra


def export(
    run: PolicyArgument,
    out: Annotated[
        str, Option("--to", "--out", metavar="FILE.onnx", help="The file to write.")
    ] = "policy.onnx",
    as_json: JsonFlag = False,
) -> None:
    """Write a trained policy as an ONNX model."""
    require_extra("onnx", "onnx", "onnxruntime")
    from roving.rl._viz.export import CHECKED_OBSERVATIONS, write_model

    path, saved, inputs, output = write_model(run, out)
    environment = saved.rules.environment
    lines = [f"Wrote {path}: the policy of iteration {saved.iteration:,} on {environment}"]
    for kind, port in (*(("Input", port) for port in inputs), ("Output", output)):
        shape = ", ".join(map(str, ("batch", *port.shape)))
        lines.append(f"{kind}: {port.name}, {port.dtype} [{shape}]")
    lines.append(f"Checked with onnxruntime on {CHECKED_OBSERVATIONS} observations.")
    facts = {
        "path": str(path),
        "environment": environment,
        "iteration": saved.iteration,
        "inputs": [port._asdict() for port in inputs],
        "output": output._asdict(),
    }
    show_result(facts, "\n".join(lines), as_json=as_json)

"""dondo export"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from dondo.cli import options
from dondo.cli.printing import print_json, print_table


def command(
    model: options.Model,
    output: Annotated[Path, Option("--output", "-o", help="A new or empty output directory.")],
    precision: Annotated[str, Option(help="int8 for dynamic quantization, or fp32 to match the checkpoint.")] = "int8",
    target: Annotated[str, Option(help="onnx for dondo itself, or sherpa-onnx for Android and iOS apps.")] = "onnx",
    language: Annotated[
        str | None, Option("--language", "-l", help="For sherpa-onnx, the language whose prefix is in the graph.")
    ] = None,
    prefix_frames: options.PrefixFrames = None,
    as_json: options.Json = False,
) -> None:
    """Export to ONNX, for fast transcription and streaming on a CPU without torch, or for sherpa-onnx."""
    from dondo.export.api import export_onnx

    result = export_onnx(model, output, precision, prefix_frames, target=target, language=language)
    if as_json:
        print_json(asdict(result))
        return
    print_table(
        ("check", "total variation distance"),
        ((name, f"{distance:.3%}") for name, distance in result.differences.items()),
    )
    print(f"The {precision} export passed its parity checks, and is in {output} ({result.megabytes:g} MB).")

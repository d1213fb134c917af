"""The options, each declared once for all commands. None means not given, so that `pyproject.toml` can speak."""

from pathlib import Path
from typing import Annotated

from typer import Option

Inputs = Annotated[list[Path] | None, Option(metavar="PATH", help="Your samples, in place of invented ones.")]
Expected = Annotated[list[Path] | None, Option(metavar="PATH", help="The source framework's outputs for them.")]
Shape = Annotated[list[str] | None, Option(metavar="NAME:DIMS", help="An input's shape, as x:1x3x224x224.")]
Dim = Annotated[list[str] | None, Option(metavar="NAME=N[,N]", help="Sizes for a named dimension.")]
Samples = Annotated[int | None, Option(metavar="N", help="How many ordinary samples to invent.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seed of the invented samples.")]
Atol = Annotated[float | None, Option(metavar="X", help="Accept this absolute error at the outputs.")]
Rtol = Annotated[float | None, Option(metavar="X", help="Accept this relative error at the outputs.")]
Python = Annotated[list[str] | None, Option(metavar="PATH", help="Test this interpreter's ONNX Runtime.")]
Ort = Annotated[list[str] | None, Option(metavar="V[,V]|A..B", help="Install and test these releases.")]
Provider = Annotated[str | None, Option(metavar="NAME[:K=V]", help="Execution provider (default CPU).")]
CustomOps = Annotated[Path | None, Option(metavar="LIBRARY", help="A library of custom operators.")]
Tool = Annotated[list[str] | None, Option(metavar="NAME", help="transformers, onnxruntime-tools, onnxsim or none.")]
ModelType = Annotated[str | None, Option(metavar="T", help="The transformer optimizer's model type.")]
Session = Annotated[Path | None, Option(metavar="FILE", help="Check exactly the options of this session.json.")]
Strict = Annotated[bool | None, Option("--strict", help="Warnings become errors.")]
NoFix = Annotated[bool | None, Option("--no-fix", help="Stop after blame.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="Always write the results, and here.")]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML, for CI.")]
Markdown = Annotated[Path | None, Option(metavar="FILE", help="Write Markdown, for a pull request.")]
Jobs = Annotated[int | None, Option(metavar="N", help="How many trials run at once.")]
Timeout = Annotated[float | None, Option(metavar="S", help="Seconds for one load or run (default 120).")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run the jobs on this Dask cluster.")]

"""`inferstream engine build`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from inferstream.cli import parsed_by

if TYPE_CHECKING:
    from inferstream.engines import Built

_FILE = click.Path(dir_okay=False, path_type=Path)


def _shapes(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in texts]
    shapes = {name.strip(): shape for name, _, shape in pairs}
    if "" in shapes or len(shapes) < len(texts):
        raise click.BadParameter("give each input once, as in images=3x640x640 or input_ids=1:512")
    return shapes


@parsed_by
def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


@click.group()
def command() -> None:
    """Turn ONNX files into models that Triton serves."""


@command.command()
@click.argument("model", type=_FILE)
@click.option(
    "--repository", required=True, type=click.Path(file_okay=False, path_type=Path), help="Triton's model repository."
)
@click.option("--name", help="The model's name.  [default: the file's]")
@click.option("--recipe", "recipe_path", type=_FILE, help="A TOML file of options. Flags override it.")
@click.option("--max-batch", type=int, metavar="N", help="The most rows in one call.")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_shapes,
    metavar="INPUT=3x640x640",
    help="An input's other axes, each a size, MIN:MAX or MIN:OPT:MAX.",
)
@click.option("--fp16/--no-fp16", default=None, help="Compute in half precision.")
@click.option("--image-input", is_flag=True, help="Take UINT8 pixels, and scale and normalise them in the engine.")
@click.option("--mean", type=_numbers, metavar="R,G,B", help="For --image-input: subtracted from values in 0..1.")
@click.option("--std", type=_numbers, metavar="R,G,B", help="For --image-input: what they are then divided by.")
@click.option("--verify/--no-verify", default=None, help="Check batching and rewrites.  [default: verify]")
@click.option("--optimization-level", type=int, metavar="0-5", help="How long to search for fast kernels.")
@click.option("--workspace", metavar="SIZE", help="The limit of the workspace memory pool, such as 2GiB.")
@click.option("--timing-cache", metavar="FILE", help="Kernel timings to load, add to and save.")
@click.option("--hardware-compatibility", metavar="LEVEL", help="ampere_plus or same_compute_capability.")
@click.option(
    "--flag", "flags", multiple=True, metavar="NAME", help="Turn on a builder flag, such as version_compatible."
)
@click.option("--instances", type=int, metavar="N", help="Copies of the model that Triton runs at once.")
@click.option("--keep", type=click.IntRange(1), metavar="N", help="Serve only the newest N versions.  [default: all]")
@click.option(
    "--rtx", is_flag=True, help="Build with TensorRT-RTX, which needs no GPU. Triton is not known to load its plans."
)
@click.option("--cpu", is_flag=True, help="Write the model for `inferstream dev` instead of building an engine.")
def build(
    model: Path,
    repository: Path,
    name: str | None,
    recipe_path: Path | None,
    keep: int | None,
    rtx: bool,
    cpu: bool,
    **flags: Any,
) -> None:
    """Build MODEL, an ONNX file, as the next version of a model in a Triton repository.

    Prints the table to add to inferstream.toml.
    """
    from inferstream import engines
    from inferstream.cli._progress import LiveProgress
    from inferstream.engines.recipe import amend

    if rtx and cpu:
        raise click.UsageError("choose one of --rtx and --cpu")
    recipe = engines.load_recipe(recipe_path) if recipe_path else engines.Recipe()
    if (flags["mean"] or flags["std"]) and not (flags["image_input"] or recipe.image_input):
        raise click.UsageError("--mean and --std belong to --image-input")
    profiles = recipe.tables().get("profiles", [{}])
    changes = {
        "max_batch": flags["max_batch"],
        "profiles": [p | {"shapes": p.get("shapes", {}) | flags["shapes"]} for p in profiles]
        if flags["shapes"]
        else None,
        "fp16": flags["fp16"],
        "verify": flags["verify"],
        "image_input": {} if flags["image_input"] else None,
        "image_input.mean": flags["mean"],
        "image_input.std": flags["std"],
        "triton.instances": flags["instances"],
        "builder.optimization_level": flags["optimization_level"],
        "builder.memory_pools.workspace": flags["workspace"],
        "builder.timing_cache": flags["timing_cache"],
        "builder.hardware_compatibility": flags["hardware_compatibility"],
        "builder.flags": {flag.lower(): True for flag in flags["flags"]},
    }
    recipe = amend(recipe, {key: value for key, value in changes.items() if value is not None})
    target: engines.Target = "cpu" if cpu else "rtx" if rtx else "tensorrt"
    try:
        with LiveProgress() as watcher:
            built = engines.build(model, repository, recipe, target=target, name=name, keep=keep, watcher=watcher)
    except KeyboardInterrupt:
        click.echo("Cancelled.", err=True)
        raise SystemExit(130) from None
    _summarise(built)
    click.echo(built.table(), nl=False)


def _summarise(built: "Built") -> None:
    own = built.manifest.interface
    lines = [
        f"{built.path} is up to date." if built.reused else f"Wrote {built.path} for {built.manifest.origin.builder}.",
        *(f"  input  {port}" for port in own.inputs),
        *(f"  output {port}" for port in own.outputs),
    ]
    if len(built.served) > 1:
        lines.append(f"Triton will keep versions {', '.join(map(str, built.served))} loaded; --keep N drops the older.")
    if built.shared.shortfall(own):
        lines.append(f"config.pbtxt keeps the narrower limits of version {built.served[0]} while that is served.")
    if "RTX" in built.manifest.origin.builder:
        lines.append("Triton is not known to load the plans of TensorRT-RTX.")
    else:
        lines.append(f"A running Triton takes it up on `inferstream models load {built.name}`.")
    lines.append("For inferstream.toml:")
    click.echo("\n".join(lines), err=True)

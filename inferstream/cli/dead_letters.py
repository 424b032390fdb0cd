"""`inferstream dead-letters`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, get_args

import click
from click.core import ParameterSource
from msgspec.structs import asdict, astuple, replace

from inferstream.cli import config_option
from inferstream.cli._text import print_table
from inferstream.errors import SetupError
from inferstream.schemas.messages import Code
from inferstream.schemas.plain import printable

if TYPE_CHECKING:
    from inferstream.tools.dead_letters.search import Search

_NONE = "There are no such dead letters."
_json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
_FILTERS = [
    click.option(
        "--code",
        "codes",
        multiple=True,
        type=click.Choice(get_args(Code), False),
        metavar="CODE",
        help="Only those with this error code.",
    ),
    click.option("--model", "models", multiple=True, metavar="NAME", help="Only those for this model."),
    click.option("--topic", "topics", multiple=True, metavar="TOPIC", help="Only those that came from this topic."),
    click.option("--since", metavar="WHEN", help="Only those that failed at or after this time, such as 2h."),
    click.option("--until", metavar="WHEN", help="Only those that failed before this time."),
    click.option("--retryable", is_flag=True, help="Only those that could succeed unchanged."),
]


def _filters(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_FILTERS):
        function = option(function)
    return function


def _reading(function: Callable[..., None]) -> Callable[..., None]:
    """Calls a command with its search and its other options. Any option may also precede the command's name."""

    @wraps(function)
    def subcommand(**options: Any) -> None:
        context = click.get_current_context()
        assert context.parent
        for name, value in context.parent.params.items():
            if context.parent.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                if name not in options:
                    flag = next(option.opts[0] for option in context.parent.command.params if option.name == name)
                    raise click.UsageError(f"`{context.info_name}` takes no {flag}")
                if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
                    raise click.UsageError(f"write the options after `{context.info_name}`")
                options[name] = value
        with _opened(options) as search:
            function(search, **options)

    return config_option(subcommand)


@contextmanager
def _opened(options: dict[str, Any]) -> Iterator["Search"]:
    """Takes the options that it uses out of `options`."""
    from inferstream.config.loading import load_config
    from inferstream.streams.log_reader import explained
    from inferstream.telemetry import logs
    from inferstream.tools.dead_letters.search import Filter, Search

    logs.set_up("error")
    config = load_config(options.pop("config_path"))
    filter = Filter(**{name: options.pop(name) for name in Filter.__struct_fields__ if name in options})
    with explained(config.kafka):
        search = Search(config, filter)
        yield search
    if search.strangers:
        click.echo(f"Passed over {search.strangers:,} records that are not dead letters.", err=True)


@click.group(invoke_without_command=True)
@config_option
@_filters
@_json_option
def command(as_json: bool, **options: Any) -> None:
    """Inspect the requests that failed, and send them back.

    Without a subcommand it counts them by error code and model.
    """
    if click.get_current_context().invoked_subcommand:
        return
    with _opened(options) as search:
        groups = search.summarise()
    if as_json:
        for group in groups:
            click.echo(json.dumps(asdict(group)))
    elif groups:
        titles = ["CODE", "MODEL", "WAITING", "FAILED AGAIN", "RE-DRIVEN", "NEWEST", "ITS MESSAGE"]
        rows = [astuple(replace(group, model=group.model or "-", message=group.message[:100])) for group in groups]
        print_table([titles, *rows], align="<<>>><<")
    else:
        click.echo(_NONE, err=True)


@command.command("list")
@_filters
@_json_option
@_reading
def list_letters(search: "Search", as_json: bool) -> None:
    """Print a line for each dead letter."""
    letter = None
    for letter, state in search:
        if as_json:
            click.echo(json.dumps(letter.describe(state)))
        else:
            line = "{letter}  {time}  {state:12}  {code}  {model}  id={id!s:.60}  {message}"
            click.echo(printable(line.format_map(letter.describe(state) | {"model": letter.model or "-"})))
    if letter is None:
        click.echo(_NONE, err=True)


@command.command()
@click.argument("places", metavar="LETTER", callback=lambda context, argument, place: (place,))
@click.option("--raw", is_flag=True, help="Write only the request's own bytes, for a file or a pipe.")
@_reading
def show(search: "Search", raw: bool) -> None:
    """Print one dead letter, with its request decoded.

    LETTER is TOPIC:PARTITION:OFFSET, as `list` prints it. The topic may be left out.
    """
    from inferstream.tools.dead_letters.letter import decoded

    output = click.get_binary_stream("stdout")
    if raw and output.isatty():
        raise click.UsageError("--raw writes bytes that a terminal would obey; send them to a file or a pipe")
    letter, state, request = search.only()
    if not raw:
        whole = letter.describe(state) | ({} if request is None else decoded(request))
        click.echo("\n".join(map(printable, json.dumps(whole, indent=2, ensure_ascii=False).split("\n"))))
    elif request is None:
        raise SetupError(f"the letter only points at {letter.source}, which is gone from its log")
    else:
        output.write(request.value() or b"")


@command.command()
@click.argument("places", metavar="[LETTER]...", nargs=-1)
@_filters
@click.option("--again", is_flag=True, help="Also send those that were re-driven and failed again.")
@click.option("--dry-run", is_flag=True, help="Only count them.")
@_reading
def redrive(search: "Search", again: bool, dry_run: bool) -> None:
    """Send dead letters back to their topics, each at most once.

    Exits with status 1 if one that was selected cannot be sent.
    """
    from inferstream.tools.dead_letters.redrive import Redrive

    work = Redrive(search, again=again)
    (work.rehearse if dry_run else work.run)()
    if not (work.sent or work.left):
        click.echo(_NONE, err=True)
    click.echo(f"{'Would re-drive' if dry_run else 'Re-drove'} {work.sent:,} dead letter{'s' * (work.sent != 1)}.")
    for reason, count in work.left.items():
        click.echo(printable(f"Left {count:,} that {reason}."))
    if work.has_failed:
        raise SystemExit(1)

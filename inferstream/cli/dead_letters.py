"""`inferstream dead-letters`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
from click.core import ParameterSource
from msgspec.structs import asdict, astuple, replace

from inferstream.cli import config_option
from inferstream.cli._text import print_table
from inferstream.errors import SetupError
from inferstream.formats.plain import printable
from inferstream.schemas.messages import Code

if TYPE_CHECKING:
    from inferstream.streams.dead_letters import DeadLetters, Filter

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
    """Calls a command with the letters, the filter and its other options, which may also precede its name."""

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
        with _opened(options) as (letters, filter):
            function(letters, filter, **options)

    return config_option(subcommand)


@contextmanager
def _opened(options: dict[str, Any]) -> Iterator[tuple["DeadLetters", "Filter"]]:
    """Takes the options that it uses out of `options`."""
    from inferstream.config import load_config
    from inferstream.schemas.times import parse_span
    from inferstream.streams.dead_letters import DeadLetters, Filter, parse_place
    from inferstream.streams.log import explained
    from inferstream.telemetry import logs

    logs.set_up("error")
    path: Path = options.pop("config_path")
    config = load_config(path)
    places = []
    for text in options.pop("places", ()):
        place = parse_place(text) or parse_place(f"{config.topics.dead_letters}:{text}")
        if not place:
            raise SetupError(f"{text!r} is not a letter's place; write TOPIC:PARTITION:OFFSET as `list` prints it")
        places.append(place)
    since, until = parse_span(options.pop("since", None), options.pop("until", None))
    choices = {name: options.pop(name, ()) for name in ("codes", "models", "topics")}
    is_retryable = options.pop("retryable", False)
    with explained(config.kafka):
        letters = DeadLetters(config)
        filter = Filter(places=tuple(places), since=since, until=until, is_retryable=is_retryable, **choices)
        letters.check(filter)
        yield letters, filter
    if letters.strangers:
        click.echo(f"Passed over {letters.strangers:,} records that are not dead letters.", err=True)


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
    with _opened(options) as (letters, filter):
        groups = letters.summarise(filter)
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
def list_letters(letters: "DeadLetters", filter: "Filter", as_json: bool) -> None:
    """Print a line for each dead letter."""
    for letter, state in letters.find(filter):
        if as_json:
            click.echo(json.dumps(letter.describe(state)))
        else:
            line = "{letter}  {time}  {state:12}  {code}  {model}  id={id!s:.60}  {message}"
            click.echo(printable(line.format_map(letter.describe(state) | {"model": letter.model or "-"})))


@command.command()
@click.argument("places", metavar="LETTER", callback=lambda context, argument, place: [place])
@click.option("--raw", is_flag=True, help="Write only the request's own bytes, for a file or a pipe.")
@_reading
def show(letters: "DeadLetters", filter: "Filter", raw: bool) -> None:
    """Print one dead letter, with its request decoded.

    LETTER is TOPIC:PARTITION:OFFSET, as `list` prints it. The topic may be left out.
    """
    from inferstream.streams.dead_letters import decoded

    output = click.get_binary_stream("stdout")
    if raw and output.isatty():
        raise click.UsageError("--raw writes bytes that a terminal would obey; send them to a file or a pipe")
    for letter, state in letters.find(filter):
        with letters.log.cursor() as cursor:
            request = letter.request(cursor)
        if raw and request is None:
            raise SetupError(f"the letter only points at {letter.source}, which is gone from its log")
        if raw:
            output.write(request.value() or b"")
        else:
            whole = letter.describe(state) | ({} if request is None else decoded(request))
            click.echo("\n".join(map(printable, json.dumps(whole, indent=2, ensure_ascii=False).split("\n"))))
        return
    raise SetupError(f"the record at {filter.places[0]} is not a dead letter")


@command.command()
@click.argument("places", metavar="[LETTER]...", nargs=-1)
@_filters
@click.option("--again", is_flag=True, help="Also send those that were re-driven and failed again.")
@click.option("--dry-run", is_flag=True, help="Only count them.")
@_reading
def redrive(letters: "DeadLetters", filter: "Filter", again: bool, dry_run: bool) -> None:
    """Send dead letters back to their topics, each at most once.

    Exits with status 1 if one that was selected cannot be sent.
    """
    from inferstream.streams.redrive import DONE_BEFORE, FAILED_AGAIN, SENT, Redrive

    work = Redrive(letters, filter, again=again)
    (work.rehearse if dry_run else work.run)()
    if not work.outcomes.total():
        click.echo(_NONE, err=True)
    click.echo(f"{'Would re-drive' if dry_run else 'Re-drove'} {work.outcomes.pop(SENT, 0):,} dead letters.")
    for reason, count in work.outcomes.items():
        click.echo(printable(f"Left {count:,} that {reason}."))
    if work.outcomes.keys() - {DONE_BEFORE, FAILED_AGAIN}:
        raise SystemExit(1)

"""What holds for every command, those that are added later too."""

import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from inferstream.cli import main
from tests.docs import ROOT


def walk(command, path=()):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from walk(command.get_command(context, name), (*path, name))


COMMANDS = dict(walk(main))
READERS = [
    path
    for path, command in COMMANDS.items()
    if any("--config" in parameter.opts for parameter in command.params) and path != ("init",)
]
ALL_HELP = """
import sys
before = set(sys.modules)
from inferstream.cli import main
for line in sys.argv[1:]:
    main([*line.split(), "--help"], standalone_mode=False)
    loaded = {name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names
    heavy = {name for name in loaded if name[0] != "_"} - {"click", "inferstream", "msgspec", "typing_extensions"}
    assert not heavy, f"`inferstream {line} --help` imports {heavy}"
"""


def run(*arguments):
    """A traceback would be an exception here."""
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def stand_ins(command):
    """Something for each argument and option that must be given."""
    yield from ["--to", "sample"] if command is COMMANDS["replay",] else ()
    for parameter in command.params:
        if parameter.name.endswith("_port"):  # The default one may be taken.
            yield from [parameter.opts[0], "0"]
        elif parameter.required:
            yield from parameter.opts[:1] if isinstance(parameter, click.Option) else ()
            yield {"ref": f"sha256:{'0' * 64}", "older_than": "1d"}.get(parameter.name.removesuffix("s"), "sample")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("inferstream.telemetry.logs.set_up", lambda *_, **__: None)  # It would outlast the test.
    (tmp_path / "sample").write_text("{}")


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_says_what_the_command_and_each_option_do(path):
    command, result = COMMANDS[path], run(*path, "-h")
    assert result.exit_code == 0
    summary = command.get_short_help_str(200)
    assert len(summary.split()) >= 3
    assert summary in " ".join(result.stdout.split())
    assert not [option.opts for option in command.params if isinstance(option, click.Option) and not option.help]


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-c", ALL_HELP, *map(" ".join, COMMANDS)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("path", READERS, ids=" ".join)
@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "No such file"), (b"\xff\xfe[", "not TOML"), (b"[kafka]\ngruop = 1", "the nearest known one is 'group'")],
    ids=["missing", "unreadable", "mistyped"],
)
def test_a_bad_configuration_is_one_line(tmp_path, path, content, complaint):
    if content:
        (tmp_path / "mine.toml").write_bytes(content)
    result = run(*path, *stand_ins(COMMANDS[path]), "--config", "mine.toml")
    assert result.exit_code == 1, result.output
    assert complaint in result.output.strip().splitlines()[0], result.output


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_an_unknown_option_is_a_usage_error(path):
    result = run(*path, "--no-such-option")
    assert result.exit_code == 2
    assert "--no-such-option" in result.stderr


@pytest.mark.parametrize(
    "line",
    [
        "wroker",
        "engine build absent.onnx --repository models",
        "engine build sample --repository models",
        "schema absent",
        "store put absent --url ./store",
        "init --config sample",
        "init --triton http://triton:8000",
        "worker --processes 0",
    ],
)
def test_other_mistakes_end_with_an_error(line):
    result = run(*line.split())
    assert result.exit_code in (1, 2)
    assert "Error: " in result.stderr


@pytest.mark.parametrize("call", ["describe_cluster", "list_consumer_group_offsets"])
def test_no_code_makes_an_admin_call_that_can_abort_the_process(call):
    """librdkafka 2.16 fails an assertion: in one if an answer names no broker, in the other if it comes late."""
    sources = list((ROOT / "inferstream").rglob("*.py"))
    assert sources
    assert [source.name for source in sources if f".{call}(" in source.read_text()] == []

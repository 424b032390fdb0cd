"""What holds for every page of the manual: its configurations load, and its commands and options exist."""

import re
import shlex
import tomllib

import click
import pytest
import yaml
from msgspec.structs import astuple

from inferstream.cli import main
from inferstream.codecs import check_config
from inferstream.config.loading import parse
from inferstream.config.tables import Config
from inferstream.engines import Recipe
from inferstream.schemas.units import Location
from inferstream.tools.reference import keys
from tests.docs import PAGES, ROOT, blocks

MANUAL = [*PAGES, ROOT / "CONTRIBUTING.md", *ROOT.glob("examples/*/README.md")]

# A block of bare keys belongs in a table that the text around it names.
SURROUNDINGS = {
    "image": '[models.m]\ntask = "classification"',
    "password": '[kafka.sasl]\nmechanism = "PLAIN"\nusername = "u"',
    "transform": '[models.m]\n[sources.s]\ntopic = "in"\nto = "out"\nstart = "latest"\nmodel = "m"',
}


def in_the_manual(examples_in):
    found = [pytest.param(text, id=f"{page.name}-{n}") for page in MANUAL for n, text in enumerate(examples_in(page))]
    assert found
    return pytest.mark.parametrize("example", found)


def configurations(page):
    for block in blocks(page, "toml"):
        block = re.sub(r'\{ (env|file) = ".*?" \}', '"a secret"', block)
        key = block.split()[0]
        if key in SURROUNDINGS:  # Each time that the key comes again, it is an alternative.
            yield from (f"{SURROUNDINGS[key]}\n{part}" for part in re.split(rf"(?m)^(?={key} )", block)[1:])
        else:
            yield block


def command_lines(page):
    """What follows `inferstream` in shell blocks and in the text."""
    shell = "\n".join(blocks(page, "sh") + blocks(page, "console")).replace("\\\n", " ")
    lines = re.findall(r"(?m)(?:^|[|&$:] |bin/)inferstream ([^|&#>\n]+)", shell)
    return lines + re.findall(r"`(?:\S*bin/)?inferstream ([^`]+)`", page.read_text())


@in_the_manual(configurations)
def test_each_configuration_loads(example, tmp_path):
    tables = tomllib.loads(example)
    if "max_batch" in tables:
        parse(tables, Recipe, tmp_path)
        return
    for model in parse(tables, Config, tmp_path).models.values():
        if not any(isinstance(value, Location) for value in astuple(model)):  # Those would be read, or downloaded.
            check_config(model)


@in_the_manual(command_lines)
def test_each_command_and_option_exists(example):
    command, words = main, [word.strip("[]") for word in shlex.split(example)]
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        command = command.get_command(click.Context(command), words.pop(0))
        assert command
    options = {name for parameter in command.params for name in parameter.opts + parameter.secondary_opts}
    assert {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)} <= options | {"--help"}


def test_the_deployments_have_valid_configurations(tmp_path):
    config_map, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes/inferstream.yml").read_text())
    for text in config_map["data"]["inferstream.toml"], (ROOT / "deploy/inferstream.toml").read_text():
        assert parse(tomllib.loads(text), Config, tmp_path).models


@pytest.mark.parametrize(("name", "schema"), keys.PAGES.items())
def test_the_tables_of_keys_are_current_and_explain_every_key(name, schema):
    page = (ROOT / name).read_text()
    assert page == keys.updated(page, schema), f"run the command in {keys.MARK}"
    assert not re.findall(r"^\| (\S+) .*\|  \|$", page, re.MULTILINE)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_contributors_are_sent_to_exist(page):
    for name in re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / page).read_text()):
        assert any((folder / name).exists() for folder in (ROOT, ROOT / "inferstream")), name


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

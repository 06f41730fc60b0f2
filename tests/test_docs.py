"""The documentation's links, and the flag table of docs/upstream.md against our parsers and upstream's."""

import json
import re
from pathlib import Path

import pytest
from helpers import COMMANDS, ROOT, get_error_message, run_process

from fairseq.cli.parsing import create_parser
from fairseq.config import upstream_flags

UPSTREAM_COMMANDS = ["preprocess", "train", "generate", "interactive", "validate"]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def get_parser_flags(command: str) -> set[str]:
    return set(create_parser(COMMANDS[command])._option_string_actions)


def read_relative_links(page: Path) -> list[tuple[Path, str]]:
    """Return the target path and the anchor of each relative link in `page`. A link without an anchor has ""."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [(page.parent / path if path else page, anchor) for path, anchor in links]


def read_heading_anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub generates for the headings in `page`."""
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def documented_flags():
    """The flags in each row of the table, by the row's first cell."""
    section = (ROOT / "docs/upstream.md").read_text(encoding="utf-8").partition("## Flags")[2]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|") and "`--" in line]
    return {row[1].strip(): set(re.findall(r"`(--[\w-]+)", row[2])) for row in rows}


@pytest.fixture(scope="module")
def upstream_flags_by_command(upstream_directory):
    script = ROOT / "tests/upstream_scripts/list_flags.py"
    return json.loads(
        run_process([upstream_directory / "bin/python", script], cwd="/", env={"PYTHONPATH": ""}).last_line
    )


def test_table_lists_ignored_flags(documented_flags):
    expected_flags = {*upstream_flags.IGNORED_WITH_VALUE, *upstream_flags.IGNORED_SWITCHES}
    assert documented_flags["Accepted, without effect"] == expected_flags


def test_table_lists_flags_accepted_only_when_off(documented_flags):
    assert documented_flags["Accepted only when off"] == set(upstream_flags.OFF_VALUES)


@pytest.mark.parametrize("command", ["train", "generate"])
def test_error_names_each_refused_flag(documented_flags, command):
    for flag in documented_flags["Refused"]:
        assert f"{flag} is not supported" in get_error_message(command, "data", flag)


def test_table_lists_unimplemented_upstream_flags(documented_flags, upstream_flags_by_command):
    expected_flags = {
        flag
        for command in UPSTREAM_COMMANDS
        for flag in set(upstream_flags_by_command[command]) - get_parser_flags(command)
    }
    assert documented_flags["Refused"] == expected_flags


def test_table_lists_new_flags(documented_flags, upstream_flags_by_command):
    accepted_flags = {flag for command in UPSTREAM_COMMANDS for flag in get_parser_flags(command)}
    all_upstream_flags = {flag for flags in upstream_flags_by_command.values() for flag in flags}
    expected_flags = accepted_flags - documented_flags["Accepted, without effect"] - all_upstream_flags
    assert documented_flags["New"] == expected_flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_files_exist(page):
    missing_paths = [path for path, _ in read_relative_links(page) if not path.exists()]
    assert missing_paths == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_headings_exist(page):
    missing_headings = [
        f"{path.name}#{anchor}"
        for path, anchor in read_relative_links(page)
        if anchor and anchor not in read_heading_anchors(path)
    ]
    assert missing_headings == []

"""System names and paths appear literally in the Markdown tables."""

import re

import pytest

from fairseq.config.inference import SearchConfig
from fairseq.evaluation.report import format_tables


def format_report_rows(system_name, data_bin):
    """Return the cells of each line in the report of one system on one direction."""
    metrics = {"bleu": 10.5, "chrf": 20.0, "brevity_penalty": 1.0, "wrong_language": None}
    references = {"wrong_language": None}
    direction = {"kind": "trained", "lines": 9, "references": references, "overlap": {data_bin: 3}}
    report = {
        "systems": {system_name: {"parameters": 1000, "adapter_parameters": 0, "search": SearchConfig().get_values()}},
        "baselines": [system_name],
        "signatures": [],
        "summary": {"trained": {system_name: metrics, "references": references}},
        "directions": {"deu_Latn-en": direction | {"systems": {system_name: metrics}}},
    }
    lines = format_tables(report).splitlines()
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def test_numeric_cells_keep_their_format():
    rows = format_report_rows("1e3", "007")
    assert rows[0] == ["BLEU", "1e3"]
    assert re.fullmatch(r":-+ -+:", " ".join(rows[1]))
    assert rows[2] == ["deu_Latn-en", "10.50"]
    assert ["deu_Latn-en", "1.000"] in rows
    assert ["all", "1,000"] in rows
    assert ["Sources that overlap with the training text", "007"] in rows


@pytest.mark.parametrize(
    ("data_bin", "expected"),
    [("a|b", r"a\|b"), ("_a_/b_c", r"\_a\_/b_c"), ("*<b>", r"\*\<b>"), ("a\nb", "a b")],
)
def test_markdown_syntax_in_a_path_is_escaped(data_bin, expected):
    assert ["Sources that overlap with the training text", expected] in format_report_rows("system", data_bin)

"""Matching clients' language codes to a pretrained model's."""

import pytest

from fairseq.config.commands import EngineConfig
from fairseq.config.data import DirectionConfig
from fairseq.errors import UserError
from fairseq.inference.engine import Engine
from fairseq.server.languages import LanguageTable, get_language_name


@pytest.fixture(scope="module")
def nllb_task(get_pretrained_directory):
    return Engine.load(EngineConfig.from_values({"path": str(get_pretrained_directory("nllb")), "cpu": True})).task


def test_clients_use_short_codes(nllb_task):
    table = LanguageTable(nllb_task, DirectionConfig())
    assert {"de-en", "en-fa", "fa-de"} <= set(map(str, table.public_pairs))
    codes = [table.resolve_target(code) for code in ("EN-US", "en_GB", "DE", "fa", "deu_Latn")]
    assert codes == ["eng_Latn", "eng_Latn", "deu_Latn", "pes_Arab", "deu_Latn"]


def test_flags_restrict_the_languages(nllb_task):
    table = LanguageTable(nllb_task, DirectionConfig(source_lang="de", target_lang="en"))
    assert list(map(str, table.public_pairs)) == ["de-en"]
    with pytest.raises(UserError, match="choose from de"):
        table.resolve_source("fa")


def test_language_names():
    names = list(map(get_language_name, ["pt-BR", "zh-Hant", "ace-Arab", "src"]))
    assert names == ["Portuguese (Brazil)", "Chinese (Traditional)", "Acehnese", "src"]

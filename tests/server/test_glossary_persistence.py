"""Uploaded glossaries in --glossary-dir."""

from fairseq.config.lang_pair import LangPair
from fairseq.config.server import LimitsConfig
from fairseq.server.accounts import Account
from fairseq.server.glossaries import GlossaryStore


def test_uploads_survive_a_restart(server, create_deepl_client):
    client, directory = create_deepl_client("uploader"), server.directory / "glossaries"
    kept, deleted = (
        client.create_glossary(name, "DE", "EN", {"Straße": '"street"'}) for name in ("../kept", "deleted")
    )
    client.delete_glossary(deleted)
    (directory / "uploaded/damaged.json").write_text("{", encoding="utf-8")
    store = GlossaryStore(directory, LimitsConfig())  # as the next process creates it
    client.delete_glossary(kept)
    [glossary] = store.list_glossaries(Account("uploader"))
    assert (glossary.id, glossary.name) == (kept.glossary_id, "../kept")
    assert glossary.find_dictionary(LangPair("deu_Latn", "en-GB")).entries == (("Straße", '"street"'),)
    assert store.list_glossaries(Account("rival")) == []
    assert store.list_glossaries(Account("rival", default_glossary=kept.glossary_id)) == [glossary]

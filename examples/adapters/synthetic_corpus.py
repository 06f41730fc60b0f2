"""Write a synthetic parallel corpus in English, German, French and Persian, from a small model-written grammar.

It is for trying the tools and for the tests: scores on it say nothing about real translation. Training and validation
files exist only for the pairs with English, and no sentence is in two of them or in the test set.
"""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path

ZWNJ = "\u200c"  # Persian writes it between a word and its prefix or suffix


def parse_table(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split("|")] for line in text.strip().splitlines()]


# English singular and plural | German gender, singular and plural | French likewise | Persian
SUBJECT_NOUNS = parse_table("""
    man | men | m | Mann | Männer | m | homme | hommes | مرد
    woman | women | f | Frau | Frauen | f | femme | femmes | زن
    child | children | n | Kind | Kinder | m | enfant | enfants | بچه
    teacher | teachers | m | Lehrer | Lehrer | m | professeur | professeurs | معلم
    doctor | doctors | m | Arzt | Ärzte | m | médecin | médecins | پزشک
    girl | girls | n | Mädchen | Mädchen | f | fille | filles | دختر
    friend | friends | m | Freund | Freunde | m | ami | amis | دوست
    sister | sisters | f | Schwester | Schwestern | f | sœur | sœurs | خواهر
    baker | bakers | m | Bäcker | Bäcker | m | boulanger | boulangers | نانوا
    king | kings | m | König | Könige | m | roi | rois | پادشاه
""")
OBJECT_NOUNS = parse_table("""
    book | books | n | Buch | Bücher | m | livre | livres | کتاب
    table | tables | m | Tisch | Tische | f | table | tables | میز
    apple | apples | m | Apfel | Äpfel | f | pomme | pommes | سیب
    car | cars | n | Auto | Autos | f | voiture | voitures | ماشین
    flower | flowers | f | Blume | Blumen | f | fleur | fleurs | گل
    key | keys | m | Schlüssel | Schlüssel | f | clé | clés | کلید
    horse | horses | n | Pferd | Pferde | m | cheval | chevaux | اسب
    dog | dogs | m | Hund | Hunde | m | chien | chiens | سگ
    cat | cats | f | Katze | Katzen | m | chat | chats | گربه
    shirt | shirts | n | Hemd | Hemden | f | chemise | chemises | پیراهن
    lamp | lamps | f | Lampe | Lampen | f | lampe | lampes | چراغ
    boat | boats | n | Boot | Boote | m | bateau | bateaux | قایق
""")
# English | German stem | French masculine and feminine | Persian
SUBJECT_ADJECTIVES = parse_table("""
    tired | müd | fatigué | fatiguée | خسته
    rich | reich | riche | riche | ثروتمند
    calm | ruhig | calme | calme | آرام
    sad | traurig | triste | triste | غمگین
    clever | klug | intelligent | intelligente | باهوش
    strong | stark | fort | forte | قوی
""")
OBJECT_ADJECTIVES = parse_table("""
    red | rot | rouge | rouge | قرمز
    green | grün | vert | verte | سبز
    black | schwarz | noir | noire | سیاه
    white | weiß | blanc | blanche | سفید
    heavy | schwer | lourd | lourde | سنگین
    clean | sauber | propre | propre | تمیز
""")
# English singular and plural | German | French | Persian present stem
VERBS = parse_table("""
    sees | see | sieht | sehen | voit | voient | بین
    buys | buy | kauft | kaufen | achète | achètent | خر
    sells | sell | verkauft | verkaufen | vend | vendent | فروش
    brings | bring | bringt | bringen | apporte | apportent | آور
    steals | steal | stiehlt | stehlen | vole | volent | دزد
    takes | take | nimmt | nehmen | prend | prennent | گیر
    draws | draw | zeichnet | zeichnen | dessine | dessinent | کش
    wants | want | will | wollen | veut | veulent | خواه
""")
LOCATIONS = parse_table("""
    in the garden | im Garten | dans le jardin | در باغ
    in the city | in der Stadt | dans la ville | در شهر
    at the market | auf dem Markt | au marché | در بازار
    near the river | am Fluss | près de la rivière | کنار رودخانه
    behind the school | hinter der Schule | derrière l'école | پشت مدرسه
""")
TIMES = parse_table("""
    today | heute | aujourd'hui | امروز
    now | jetzt | maintenant | اکنون
    sometimes | manchmal | parfois | گاهی
    every day | jeden Tag | chaque jour | هر روز
""")


@dataclass
class NounPhrase:
    noun: list[str]
    adjective: list[str] | None
    plural: bool

    def to_english(self) -> list[str]:
        return ["the", self.adjective[0] if self.adjective else "", self.noun[self.plural]]

    def to_german(self, is_object: bool) -> list[str]:
        article = "die" if self.plural else {"m": "den" if is_object else "der", "f": "die", "n": "das"}[self.noun[2]]
        ending = "en" if self.plural or article == "den" else "e"
        return [article, self.adjective[1] + ending if self.adjective else "", self.noun[3 + self.plural]]

    def to_french(self) -> list[str]:
        feminine, noun = self.noun[5] == "f", self.noun[6 + self.plural]
        adjective = self.adjective[2 + feminine] if self.adjective else ""
        if adjective and self.plural:
            adjective += "s"
        return [f"les {noun}" if self.plural else join_with_elision("la" if feminine else "le", noun), adjective]

    def to_persian(self) -> list[str]:
        noun = self.noun[8]
        if self.plural:
            noun += ("" if noun[-1] in "ادذرزو" else ZWNJ) + "ها"
            if self.adjective:
                noun += "ی"
        elif self.adjective and noun.endswith("ا"):
            noun += "ی"
        return [noun, self.adjective[4] if self.adjective else ""]


def join_with_elision(particle: str, word: str) -> str:
    return f"{particle[:-1]}'{word}" if word[0] in "aeiouh" else f"{particle} {word}"


def generate_sentence(generator: random.Random) -> dict[str, str]:
    """Return one random sentence in all four languages, by language code."""

    def sample_optional(rows: list[list[str]]) -> list[str] | None:
        return generator.choice(rows) if generator.random() < 0.6 else None

    subject = NounPhrase(generator.choice(SUBJECT_NOUNS), sample_optional(SUBJECT_ADJECTIVES), generator.random() < 0.4)
    direct_object = NounPhrase(
        generator.choice(OBJECT_NOUNS), sample_optional(OBJECT_ADJECTIVES), generator.random() < 0.4
    )
    verb = generator.choice(VERBS)
    negated = generator.random() < 0.3
    plural = subject.plural
    location = sample_optional(LOCATIONS) or [""] * 4
    time = sample_optional(TIMES) or [""] * 4
    english_verb = f"{'do' if plural else 'does'} not {verb[1]}" if negated else verb[plural]
    german_subject, german_verb = subject.to_german(is_object=False), verb[2 + plural]
    german_start = [time[1], german_verb, *german_subject] if time[1] else [*german_subject, german_verb]
    french_time = f"{time[2]}," if time[2] else ""
    french_verb = f"{join_with_elision('ne', verb[4 + plural])} pas" if negated else verb[4 + plural]
    persian_verb = f"{'ن' if negated else ''}می{ZWNJ}{verb[6]}{'ند' if plural else 'د'}"
    words_by_language = {
        "en": [time[0], *subject.to_english(), english_verb, *direct_object.to_english(), location[0]],
        "de": [*german_start, *direct_object.to_german(is_object=True), "nicht" if negated else "", location[1]],
        "fr": [french_time, *subject.to_french(), french_verb, *direct_object.to_french(), location[2]],
        "fa": [time[3], *subject.to_persian(), *direct_object.to_persian(), "را", location[3], persian_verb],
    }
    lines = {language: " ".join(filter(None, words)) for language, words in words_by_language.items()}
    return {language: f"{line[0].upper()}{line[1:]}." for language, line in lines.items()}


def write_corpus(directory: Path, train_line_count: int, held_out_line_count: int, seed: int = 1) -> None:
    """Write a multi-way test set, and a training and a validation set for every pair with English."""
    generator = random.Random(seed)
    directory.mkdir(parents=True, exist_ok=True)
    splits = [("test", ["en", "de", "fr", "fa"], held_out_line_count)]
    for language in ("de", "fr", "fa"):
        splits.append((f"valid.{language}-en", [language, "en"], held_out_line_count))
        splits.append((f"train.{language}-en", [language, "en"], train_line_count))
    seen_sentences = set()
    for name, languages, line_count in splits:
        rows: list[dict[str, str]] = []
        while len(rows) < line_count:
            row = generate_sentence(generator)
            if row["en"] not in seen_sentences:
                seen_sentences.add(row["en"])
                rows.append(row)
        for language in languages:
            text = "".join(f"{row[language]}\n" for row in rows)
            (directory / f"{name}.{language}").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--train", type=int, default=4000, choices=range(1, 1_000_001), metavar="LINES")
    parser.add_argument("--held-out", type=int, default=100, choices=range(1, 100_001), metavar="LINES")
    arguments = parser.parse_args()
    write_corpus(arguments.directory, arguments.train, arguments.held_out)

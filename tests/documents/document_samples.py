"""Small files of each format, and a reader and a translator that need no model."""

import html
import re

from fairseq.config.lang_pair import LangPair
from fairseq.documents.corpus_files import create_readers
from fairseq.documents.html_document import rewrite_html
from fairseq.documents.po_document import rewrite_po
from fairseq.documents.srt_document import rewrite_srt
from fairseq.documents.xliff_document import rewrite_xliff
from fairseq.preprocessing.cleaning import clean_text, find_rejection
from fairseq.text.markup.structure import collapse_elements
from fairseq.text.markup.tokens import Kind, tokenize_fragment

REWRITERS = {
    ".html": rewrite_html,
    ".po": rewrite_po,
    ".srt": rewrite_srt,
    **dict.fromkeys([".xlf", ".xliff", ".sdlxliff"], rewrite_xliff),
}


def read_pairs(*paths, pair="en-de", columns=()):
    """Return the cleaned pairs, each with its rejection or None."""
    readers = create_readers(paths, LangPair.parse(pair), columns)
    rows = [(clean_text(row[1]), clean_text(row[2]), row[3]) for reader in readers for row in reader.read_pairs()]
    return [(source, target, find_rejection(source, target, rejection)) for source, target, rejection in rows]


def convert_to_upper_case(unit, line_number):
    if unit.syntax is None:
        return unit.text.upper()
    is_html = unit.syntax == "html"
    tokens = collapse_elements(list(tokenize_fragment(unit.text, is_html)), is_html, ())
    return "".join(
        re.sub(r"(&#?\w+;)|[a-z]", lambda match: match[1] or match[0].upper(), text) if kind is Kind.TEXT else text
        for kind, text, _ in tokens
    )


def rewrite_file(path, pair="en-de", translate=convert_to_upper_case):
    document = REWRITERS[path.suffix](path, LangPair.parse(pair), translate)
    return document.text.encode(document.encoding, "xmlcharrefreplace")


def format_tmx(pairs, codes=("EN-US", "de_DE")):
    variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'
    units = ["<tu>" + "".join(map(variant.format, codes, map(html.escape, pair))) + "</tu>\n" for pair in pairs]
    return f'<!DOCTYPE tmx SYSTEM "tmx14.dtd">\n<tmx version="1.4"><header/><body>\n{"".join(units)}</body></tmx>'


# In each sample, `⟦input|output⟧` marks what the upper-casing translator changes.
def split_sample(sample):
    """Return the input and the expected output."""
    return [re.sub(r"⟦(.*?)\|(.*?)⟧", group, sample, flags=re.DOTALL) for group in (r"\1", r"\2")]


HTML_SAMPLE = """<!DOCTYPE html>
<html LANG=⟦en|"de"⟧><head><title>⟦My shop|MY SHOP⟧</title>
<meta name=description content='⟦Good bread|GOOD BREAD⟧'><meta name="viewport" content="width=device-width">
<style>p > a { color: red }</style><script>write("<p>text</p>")</script></head>
<BODY  class = 'main'><!-- a <b>comment</b> -->
<p>⟦Click|CLICK⟧ <a href="?a&b" title="⟦say &quot;yes&quot;|SAY &quot;YES&quot;⟧">⟦here|HERE⟧</a> &amp; <code>make</code>
<p>⟦They say|THEY SAY⟧ <i lang="fr">bonjour</i> <img src=a.png alt=⟦car|"CAR"⟧> <img translate="no" alt="logo">
<div translate="no" title="kept">kept <p translate="yes">⟦morning|MORNING⟧</p></div>
<ul><li class="notranslate">brand</li><li>⟦apple|APPLE⟧</ul><pre>listing</pre>
<input type=submit value="⟦Send|SEND⟧"><input type=submit name=action value="save"><input value="data">
<textarea placeholder="⟦Message|MESSAGE⟧">kept</textarea>
</BODY></html>"""

_MARKS = ' state="needs-review-translation" state-qualifier="mt-suggestion"'
XLIFF1_SAMPLE = f"""<?xml version='1.0'?>
<!DOCTYPE xliff SYSTEM "xliff.dtd" [<!ENTITY product "<b/>]>x">]>
<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" xmlns:sdl="http://sdl.com/FileTypes/SdlXliff/1.0" version='1.2'>
<file source-language="en-US"⟦| target-language="de"⟧><body><!-- <trans-unit> -->
 <trans-unit id="a>b" approved="⟦yes|no⟧">
  <source>Open <g id="1">the</g> &lt;b&gt;door&lt;/b&gt;<ph id="2">&lt;br/&gt;</ph></source>⟦|
  <target{_MARKS}>OPEN <g id="1">THE</g> &lt;b&gt;DOOR&lt;/b&gt;<ph id="2">&lt;br/&gt;</ph></target>⟧
  <alt-trans><target>Vorschlag</target></alt-trans>
 </trans-unit>
 <trans-unit id="2"><source>Yes</source><target>Ja</target></trans-unit>
 <trans-unit id="3"><source>Radio</source><target>Radio</target></trans-unit>
 <trans-unit id="4"><source>Empty</source>⟦<target />|<target{_MARKS}>EMPTY</target>⟧</trans-unit>
 <trans-unit id="5"><source>Copy</source>⟦<target state="new">Copy|<target{_MARKS}>COPY⟧</target></trans-unit>
 <trans-unit id="final"><source>Omitted</source><target state="final"/></trans-unit>
 <group translate="no"><trans-unit id="6"><source>Brand</source></trans-unit></group>
 <trans-unit id="7"><source>One. Two.</source><seg-source><mrk mtype="seg" mid="1">One.</mrk> <mrk mtype="seg" mid="2">Two.</mrk></seg-source>⟦|<target{_MARKS}><mrk mtype="seg" mid="1">ONE.</mrk> <mrk mtype="seg" mid="2">TWO.</mrk></target>⟧</trans-unit>
 <trans-unit id="8"><source>Red. Blue. Green.</source>
  <seg-source><mrk mtype="seg" mid="3">Red.</mrk> <mrk mtype="seg" mid="4">Blue.</mrk> <mrk mtype="seg" mid="5">Green.</mrk></seg-source>
  <target><mrk mtype="seg" mid="3">Rot.</mrk> <mrk mtype="seg" mid="4"⟦/>|>BLUE.</mrk>⟧ <mrk mtype="seg" mid="5"/></target>
  <sdl:seg-defs><sdl:seg id="3" conf="Translated"/><sdl:seg id="4"⟦| conf="Draft" origin="mt" origin-system="fairseq"⟧/><sdl:seg id="5" locked="true"/></sdl:seg-defs>
 </trans-unit>
</body></file>
<file source-language="en" target-language="fr"><body><trans-unit id="9"><source>Other</source></trans-unit></body></file>
</xliff>"""

XLIFF2_SAMPLE = """<x:xliff xmlns:x="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en"⟦| trgLang="de"⟧>
<x:file id="f"><x:unit id="1">
  <x:segment⟦ state="initial"| state="translated" subState="fairseq:machine-translation"⟧>
    <x:source>A <x:pc id="1">red</x:pc> car</x:source>⟦|
    <x:target>A <x:pc id="1">RED</x:pc> CAR</x:target>⟧
  </x:segment>
  <x:ignorable><x:source> </x:source></x:ignorable>
  <x:segment><x:source>Yes</x:source><x:target>Ja</x:target></x:segment>
</x:unit><x:unit id="2" translate="no"><x:segment><x:source>Brand</x:source></x:segment></x:unit></x:file></x:xliff>
"""

PO_SAMPLE = r"""# A comment
msgid ""
msgstr ""
"Language: ⟦|de⟧\n"
"Content-Type: text/plain; charset=⟦CHARSET|UTF-8⟧\n"
"Plural-Forms: ⟦nplurals=INTEGER; plural=EXPRESSION;|nplurals=2; plural=(n != 1);⟧\n"

#: main.c:1
#, ⟦|fuzzy, ⟧no-wrap
msgid "One file"
msgid_plural "Many files"
msgstr[0] "⟦|ONE FILE⟧"
msgstr[1] "⟦|MANY FILES⟧"

⟦|#, fuzzy
⟧#| msgid "Earlier"
msgctxt "menu"
msgid "  Say \"yes\":\t<b>now</b> & "
msgstr "⟦|  SAY \"YES\":\t<b>NOW</b> & ⟧"

msgid   "Kept"
msgstr  "Beibe"
  "halten"

#, fuzzy
msgid "Draft"
msgstr "Entwurf"

#~ msgid "Obsolete"
#~ msgstr ""

⟦|#, fuzzy
⟧msgid "First\nSecond\n"
msgstr ""⟦|
"FIRST\n"
"SECOND\n"⟧"""

SRT_SAMPLE = r"""1
00:00:01,000 --> 00:00:02,000  X1:10
⟦This is one long|THIS IS ONE⟧
⟦sentence|LONG SENTENCE⟧

2
00:00:03,000 --> 00:00:04,000
{\an8}<i>- ⟦Tom & Jerry|TOM & JERRY⟧?
-⟦Yes|YES⟧.</i>


3
00:00:05,000 --> 00:00:06,000
1984
4
00:00:07,000 --> 00:00:08,000
⟦Go|GO⟧ {\b1}⟦home|HOME⟧.
⟦Now|NOW⟧!"""

DOCUMENT_SAMPLES = {
    "page.html": HTML_SAMPLE,
    "version1.xlf": XLIFF1_SAMPLE,
    "version2.xlf": XLIFF2_SAMPLE,
    "messages.po": PO_SAMPLE,
    "film.srt": SRT_SAMPLE,
}

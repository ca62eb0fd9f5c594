"""Reading sentence pairs from every supported corpus format."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from xml.sax.saxutils import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nmtcore.errors import UserError
from nmtcore.languages import Direction
from nmtcore.readers.pairs import Layout, read_one_file, read_two_files

PAIRS = [
    ("Good morning.", "Guten Morgen."),
    ('"Wait," she said; "not yet."', "„Warte“, sagte sie; „noch nicht.“"),
    ("Salt & pepper, 3 < 4", "Salz & Pfeffer, 3 < 4"),
    ("null", "NA"),
]
TEXT_STRATEGY = st.text("ab ,;|\"'<&\\ä\u2028", min_size=1, max_size=12).map(lambda text: f"{text.strip()}x")
PAIRS_STRATEGY = st.lists(st.tuples(TEXT_STRATEGY, TEXT_STRATEGY), min_size=1, max_size=12)


def write_file(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def read_pairs(path, languages=("en", "de"), **layout):
    return list(read_one_file(path, Layout(Direction(*languages), **layout)))


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def format_raw_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def format_tmx(pairs, codes=("en-US", "DE_de"), attribute="xml:lang", prolog='<?xml version="1.0"?>'):
    units = "".join(
        "<tu><note>no text</note>"
        + "".join(
            f'<tuv {attribute}="{code}"><seg>{text}</seg></tuv>'
            for code, text in zip(codes, pair, strict=True)
        )
        + "</tu>\n"
        for pair in pairs
    )
    return f'{prolog}\n<tmx version="1.4"><header/><body>\n{units}</body></tmx>'


def escape_pairs(pairs):
    return [tuple(map(escape, pair)) for pair in pairs]


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def format_seg_xml(texts, ids=None):
    segments = "".join(
        f'<seg id="{segment_id}"> {escape(text)}  </seg>\n'
        for segment_id, text in zip(ids or range(99), texts, strict=False)
    )
    return f'<mteval><refset><doc docid="5">\n<title>A talk</title>\n{segments}</doc></refset></mteval>'


def format_tagged_talks(*talks):
    return "".join(
        f"<url>u</url>\n <talkid>{talk_id}</talkid>\n<title>T</title>\n"
        + "".join(f"{text}\n" for text in texts)
        for talk_id, texts in enumerate(talks)
    )


def create_zip(content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("corpus.csv", content)
    return archive.getvalue()


ROWS_WITH_HEADER = [("en", "de"), *PAIRS]
CSV_BYTES = format_csv(ROWS_WITH_HEADER).encode()
VALID_FILES = {
    "plain.tsv": format_raw_tsv(PAIRS),
    "header.txt": format_raw_tsv(ROWS_WITH_HEADER),
    "old-mac.tsv": format_raw_tsv(ROWS_WITH_HEADER).replace("\n", "\r"),
    "quoted.tsv": format_csv(ROWS_WITH_HEADER, delimiter="\t"),
    "all-quoted.tsv": format_csv(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "attribution.txt": format_raw_tsv(
        (*pair, f"CC-BY 2.0 Attribution: #{index}") for index, pair in enumerate(PAIRS)
    ),
    "ids.tsv": format_raw_tsv((str(index), en, f"s-{index}", de) for index, (en, de) in enumerate(PAIRS)),
    "label.csv": format_csv(("news", *pair) for pair in PAIRS),
    "no-header.csv": format_csv(PAIRS),
    "no-header-semicolons.csv": format_csv(PAIRS, delimiter=";"),
    "semicolons.csv": format_csv(ROWS_WITH_HEADER, delimiter=";"),
    "pipes.csv": format_csv(ROWS_WITH_HEADER, delimiter="|"),
    "all-quoted.csv": format_csv(ROWS_WITH_HEADER, quoting=csv.QUOTE_ALL),
    "bom-and-lf.csv": "\ufeff" + format_csv(ROWS_WITH_HEADER, lineterminator="\n"),
    "blank-rows.csv": "\r\n" + format_csv([ROWS_WITH_HEADER[0], (), *PAIRS[:2], ("", ""), *PAIRS[2:], ()]),
    "title.csv": "Our memory, 2026\r\nsep=;\r\n\r\n" + format_csv(ROWS_WITH_HEADER, delimiter=";"),
    "padded-title.csv": format_csv([("Our memory", ""), *ROWS_WITH_HEADER]),
    "CAPITALS.CSV": format_csv([(" EN ", "De"), *PAIRS]),
    "names.csv": format_csv([("Nr.", "Deutsch", "English", "note"), *((1, de, en, "") for en, de in PAIRS)]),
    "roles.csv": format_csv(
        [("Target text", "source_text", "source_lang"), *((de, en, "en") for en, de in PAIRS)]
    ),
    "languages-override-roles.csv": format_csv(
        [("Source (de-DE)", "Target (en_GB)"), *(pair[::-1] for pair in PAIRS)]
    ),
    "qualified.csv": format_csv(
        [("German (Germany)", "english_sentence_clean"), *(pair[::-1] for pair in PAIRS)]
    ),
    "id-columns.csv": format_csv(
        [("en_id", "source", "de_id", "target"), *((1, en, 2, de) for en, de in PAIRS)]
    ),
    "language-labels.tsv": format_raw_tsv(("eng", "deu", *pair) for pair in PAIRS),
    "reversed-labels.tsv": format_raw_tsv(("deu", "eng", *pair[::-1]) for pair in PAIRS),
    "mac-with-final-lf.tsv": "\r".join(map("\t".join, ROWS_WITH_HEADER)) + "\n",
    "unicode-text.txt": format_csv(ROWS_WITH_HEADER, delimiter="\t").encode("utf-16"),
    "big-endian.csv": ("\ufeff" + format_csv(ROWS_WITH_HEADER)).encode("utf-16-be"),
    "utf-16-json.txt": format_json_lines({"en": en, "de": de} for en, de in PAIRS).encode("utf-16"),
    "utf-16-tmx.txt": format_tmx(escape_pairs(PAIRS)).encode("utf-16"),
    "no-bom.tmx": format_tmx(escape_pairs(PAIRS), prolog='<?xml version="1.0" encoding="UTF-16LE"?>').encode(
        "utf-16-le"
    ),
    "cp1252.tmx": format_tmx(escape_pairs(PAIRS), prolog='<?xml version="1.0" encoding="cp1252"?>').encode(
        "cp1252"
    ),
    "some-notes.tsv": format_raw_tsv(
        (*pair, "a note") if index % 2 else pair for index, pair in enumerate(PAIRS)
    ),
    "a.csv.gz": gzip.compress(CSV_BYTES),
    "a.csv.bz2": bz2.compress(CSV_BYTES),
    "a.csv.xz": lzma.compress(CSV_BYTES),
    "a.zip": create_zip(CSV_BYTES),
    "flat.jsonl": format_json_lines({"id": 1, "DE": de, "EN": en} for en, de in PAIRS).replace(
        "\n", "\r\n\r\n"
    ),
    "roles.json": format_json_lines({"src": en, "tgt": de} for en, de in PAIRS),
    "hub.txt": "\ufeff"
    + format_json_lines({"translation": {"de": de, "en": en, "fr": None}} for en, de in PAIRS),
    "new.tmx": format_tmx(escape_pairs(PAIRS)),
    "old.tmx": format_tmx(escape_pairs(PAIRS), ("EN", "DE"), "lang", '<!DOCTYPE tmx SYSTEM "tmx11.dtd">'),
    "utf-16.tmx": format_tmx(escape_pairs(PAIRS), prolog='<?xml version="1.0" encoding="UTF-16"?>').encode(
        "utf-16"
    ),
    "a.tmx.gz": gzip.compress(format_tmx(escape_pairs(PAIRS)).encode()),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_every_format_yields_the_same_pairs(tmp_path, name):
    assert read_pairs(write_file(tmp_path, name, VALID_FILES[name])) == PAIRS


@given(
    pairs=PAIRS_STRATEGY,
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_table_round_trips_for_any_separator_and_quoting(tmp_path_factory, pairs, separator, quoting):
    pairs = [*pairs, ("two\nlines", "a\ttab"), ("", "no source")]
    content = format_csv(
        [("de", "id", "en"), *((de, 1, en) for en, de in pairs)], delimiter=separator, quoting=quoting
    )
    assert read_pairs(write_file(tmp_path_factory.getbasetemp(), "any.csv", content)) == pairs


@given(pairs=PAIRS_STRATEGY)
def test_any_pairs_round_trip_in_every_format(tmp_path_factory, pairs):
    directory = tmp_path_factory.getbasetemp()
    assert read_pairs(write_file(directory, "any.tsv", format_raw_tsv([("en", "de"), *pairs]))) == pairs
    assert read_pairs(write_file(directory, "any.tmx", format_tmx(escape_pairs(pairs)))) == pairs
    assert (
        read_pairs(
            write_file(directory, "any.jsonl", format_json_lines({"en": en, "de": de} for en, de in pairs))
        )
        == pairs
    )
    sides = list(zip(*escape_pairs(pairs), strict=True))
    files = [
        write_file(directory, f"train.tags.{index}", format_tagged_talks(side[:2], side[2:]))
        for index, side in enumerate(sides)
    ]
    assert list(read_two_files(*files)) == pairs


@pytest.mark.parametrize("separator", "\t|")
def test_quotation_spanning_unquoted_rows_does_not_merge_them(tmp_path, separator):
    pairs = [('"It begins', "„Es beginnt"), ('and ends."', "und endet.“")]
    assert read_pairs(write_file(tmp_path, "a.txt", format_raw_tsv(pairs).replace("\t", separator))) == pairs


def test_an_id_column_is_not_indonesian(tmp_path):
    assert read_pairs(write_file(tmp_path, "a.csv", "id,source,target\n1,Yes,Ya\n"), ("en", "id")) == [
        ("Yes", "Ya")
    ]
    with pytest.raises(UserError, match="the column 'id' holds no sentences"):
        read_pairs(write_file(tmp_path, "a.csv", "id,en,translation\n1,Yes,Ya\n"), ("en", "id"))


def test_several_directions_need_columns_named_by_language(tmp_path):
    assert read_pairs(
        write_file(tmp_path, "a.csv", CSV_BYTES), ("de", "en"), has_multiple_directions=True
    ) == [pair[::-1] for pair in PAIRS]
    for name in ("roles.csv", "plain.tsv", "roles.json"):
        with pytest.raises(UserError, match="de and en"):
            read_pairs(
                write_file(tmp_path, name, VALID_FILES[name]), ("de", "en"), has_multiple_directions=True
            )


def test_first_pair_of_short_words_is_not_a_header(tmp_path):
    assert read_pairs(write_file(tmp_path, "a.tsv", "No.\tNe.\nYes.\tAno.\n"), ("en", "cs")) == [
        ("No.", "Ne."),
        ("Yes.", "Ano."),
    ]


DOG = ("dog", "Hund")
CAT = ("cat", "Katze")
DROPPED = ("", "")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("dog\tHund\nEnglish\tDeutsch\ncat\tKatze\n", [DOG, DROPPED, CAT]),
        ("Hund\tdog\nDeutsch\tEnglish\nKatze\tcat\n", [DOG, DROPPED, CAT]),
        ("dog\tHund\ta note\nOriginal\tTranslation\ncat\tKatze\n", [DOG, DROPPED, CAT]),
        ("dog\tHund\ta note\ncat\tKatze\nEnglish\tDeutsch\n", [DOG, CAT, DROPPED]),
        ("Exported\t2026-01-02\nen\tde\ncat\tKatze\n", [DROPPED, CAT]),
        ("Author\tAnna\n\nen\tde\ncat\tKatze\n", [DROPPED, CAT]),
        ("bird\t\ndog\tHund\ncat\tKatze\n", [DROPPED, DOG, CAT]),
        ("Our memory\ndog\tHund\ncat\tKatze\n", [DROPPED, DOG, CAT]),
        ("English\tDeutsch\ndog\tHund\nEnglish\tDeutsch\ncat\tKatze\n", [DOG, DROPPED, CAT]),
    ],
)
def test_ambiguous_row_is_yielded_or_counted_as_dropped(tmp_path, content, expected):
    assert read_pairs(write_file(tmp_path, "a.tsv", content)) == expected


def test_header_like_first_row_is_counted_as_dropped(tmp_path):
    assert read_pairs(write_file(tmp_path, "a.tsv", "to\tzu\ndog\tHund\n"), columns=("1", "2")) == [
        DROPPED,
        DOG,
    ]


def test_excel_quotes_around_cells_with_commas_are_removed(tmp_path):
    content = 'Yes.\tJa.\n"No, thanks."\t"Nein, danke."\nWhy?\tWarum?\n'
    assert read_pairs(write_file(tmp_path, "a.txt", content))[1] == ("No, thanks.", "Nein, danke.")


def test_columns_are_selected_by_name_or_number(tmp_path):
    path = write_file(
        tmp_path, "a.csv", format_csv([("Frage", "x", "Antwort"), *((de, "y z", en) for en, de in PAIRS)])
    )
    assert read_pairs(path, columns=("antwort", "Frage")) == PAIRS
    path = write_file(
        tmp_path, "b.tsv", format_raw_tsv([("fr", "de", "en"), *((de * 2, de, en) for en, de in PAIRS)])
    )
    assert read_pairs(path, columns=("3", "2")) == PAIRS


def test_tmx_inline_codes_are_removed_and_incomplete_unit_is_empty(tmp_path):
    marked_up_pair = (
        'Press <bpt i="1">&lt;b title="<sub>x</sub>"&gt;</bpt>O<hi>K</hi>'
        '<ept i="1">&lt;/b&gt;</ept>.<ph>&lt;br&gt;</ph>Go',
        'Drücke <it pos="begin">{\\b</it>OK<ph x="1"/>!',
    )
    content = format_tmx([marked_up_pair]).replace(
        "</body>", '<tu><tuv xml:lang="en"><seg>alone</seg></tuv></tu></body>'
    )
    assert read_pairs(write_file(tmp_path, "a.tmx", content)) == [("Press OK. Go", "Drücke OK!"), ("", "")]


@pytest.mark.parametrize(
    ("segment", "expected"),
    [
        ('First line<x id="2"/>second line.', "First line second line."),
        ("one<ut>{\\line}</ut>two", "one two"),
        ('one<it pos="begin">&lt;li&gt;</it>two', "one two"),
        ('one<ept i="1">&lt;/p&gt;</ept><bpt i="2">&lt;p&gt;</bpt>two', "one two"),
        ('(one)<ph type="lb"/>"two"', '(one) "two"'),
        ("<hi>one</hi><ph>&lt;img alt=<sub>text</sub>&gt;</ph><hi>two</hi>", "one two"),
        ("पहली<ph/>दूसरी", "पहली दूसरी"),
        ('one <x id="1"/>two<x id="2"/>.', "one two."),
        ('<bpt i="1">{1}</bpt>F<ept i="1">{2}</ept><hi>il</hi>e', "File"),
        ('<ut>{\\b </ut>F<ut>}</ut>il<it pos="end">&lt;/i&gt;</it>e', "File"),
        ("E<ph>&amp;</ph>xit", "Exit"),
    ],
)
def test_an_inline_code_separates_words_unless_it_is_formatting(tmp_path, segment, expected):
    assert read_pairs(write_file(tmp_path, "a.tmx", format_tmx([(segment, "b")]))) == [(expected, "b")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("character", ["&#xB;", "&#1;", "&#xD83D;", "&#xFFFF;", "\v", "\0", "\uffff"])
def test_a_character_that_xml_forbids_drops_only_its_segment(tmp_path, character, encoding):
    content = format_tmx([DOG, (f"a{character}b", "c"), ("&#99;at", "Katze")]).replace("no text", character)
    assert read_pairs(write_file(tmp_path, "a.tmx", content.encode(encoding))) == [DOG, DROPPED, CAT]
    source = write_file(
        tmp_path, "en.xml", format_seg_xml(["a~b", "cat"]).replace("~", character).encode(encoding)
    )
    target = write_file(tmp_path, "de.xml", format_seg_xml(["c", "Katze"]))
    assert list(read_two_files(source, target)) == [("", "c"), CAT]


def test_forbidden_reference_is_detected_across_read_boundaries(tmp_path, monkeypatch):
    monkeypatch.setattr("nmtcore.readers.xml_events.BLOCK_BYTES", 3)
    assert read_pairs(write_file(tmp_path, "a.tmx", format_tmx([("a&#x0B;", "b"), DOG]))) == [DROPPED, DOG]


def test_references_in_tagged_text_are_decoded_once(tmp_path):
    source = write_file(
        tmp_path, "train.tags.en", format_tagged_talks(["R&amp;D &#8211; &amp;lt; AT&T ?a=1&copy=2"])
    )
    target = write_file(tmp_path, "train.tags.de", format_tagged_talks(["&quot;F&amp;E&quot;"]))
    assert list(read_two_files(source, target)) == [("R&D – &lt; AT&T ?a=1&copy=2", '"F&E"')]


def test_requested_region_selects_language_variant(tmp_path):
    path = write_file(
        tmp_path,
        "a.tmx",
        format_tmx([("color", "colour", "cor", "côr")], ("en-US", "en-GB", "pt-BR", "pt-PT")),
    )
    assert read_pairs(path, ("en-gb", "pt-br")) == [("colour", "cor")]
    with pytest.raises(UserError, match="line 3: both pt-BR and pt-PT could be pt"):
        read_pairs(path, ("en-us", "pt"))


def test_xml_reads_no_other_file(tmp_path):
    secret = write_file(tmp_path, "secret", "SECRET")
    dtd = write_file(tmp_path, "a.dtd", f'<!ENTITY s SYSTEM "{secret.as_uri()}">')
    for prolog, cause in (
        (f"<!DOCTYPE tmx [{dtd.read_text()}]>", "defines the entity 's'"),
        (f'<!DOCTYPE tmx SYSTEM "{dtd.as_uri()}">', "&s; is not defined"),
    ):
        with pytest.raises(UserError, match=cause):
            read_pairs(write_file(tmp_path, "a.tmx", format_tmx([("&s;", "b")], prolog=prolog)))


INVALID_FILES = {
    "short.tsv": ("a b\tc d\ne f\tg h\nno tab\n", "line 3: 1 cells where the table has 2"),
    "long.csv": ("en,de\na,b\n\nyes, sir,ja\n", "line 4: 3 cells where the table has 2"),
    "open-quote.csv": ('en,de\na,b\n"c,d\ne,f\n', "line 3: a cell is too long or wrongly quoted"),
    "ambiguous-separator.csv": ("Yes, sir;Ja\nNo, sir;Nein\n", "comma or semicolon; give data.separator"),
    "three.tsv": (
        "a dog\tein Hund\tun chien\nthe cat\tdie Katze\tle chat\n",
        "3 columns.*data.source_column",
    ),
    "other-languages.csv": (
        "English,French\na,b\n",
        "line 1: the columns are English, French, and not en and de",
    ),
    "ambiguous-column.csv": ("en,de-AT,de-CH\na,b,c\n", "line 1: both 'de-AT' and 'de-CH' could be de"),
    "late-header.tsv": (
        "Open\tAuf\nClose\tZu\nEnglish\tDeutsch\nSave\tSichern\n",
        "line 3 looks like the header",
    ),
    "one-side.txt": ("A dog runs.\nYes, it does.\nIt stops.\n", "has one column"),
    "stray-tab.tsv": ("a b\tc d\ne\tf\tg h\ni j\tk l\n", "line 2: 3 cells where the table has 2"),
    "wide.csv": (("word," * 99_999 + "word\n") * 2, "line 1: 100,000 columns"),
    "empty.csv": ("\n", "is empty"),
    "sheet.xlsx": ("PK", "save it as text, TSV or CSV"),
    "truncated.jsonl": ('{"en": "a", "de": "b"}\n{"en": "a\n', "line 2: invalid JSON"),
    "list.json": ('[{"en": "a", "de": "b"}]', "line 1: not a JSON object"),
    "number.jsonl": ('{"en": "a", "de": 5}', "line 1: 'en' and 'de' must be strings"),
    "surrogate.jsonl": ('{"en": "\\ud800", "de": "b"}', "line 1: invalid JSON"),
    "deep.jsonl": ("[" * 100_000, "line 1: invalid JSON"),
    "keys.jsonl": ('{"q": "a", "a": "b"}', "no entry with both en and de.*it has q, a"),
    "ampersand.tmx": (format_tmx([("a", "b"), ("a & b", "c")]), "line 4: malformed XML"),
    "truncated.tmx": (format_tmx([("a", "b")])[:-8], "line 4: malformed XML"),
    "french.tmx": (
        format_tmx([("a", "b")], ("en", "fr-CA")),
        "no entry with both en and de; it has en, fr-CA",
    ),
    "deep.tmx": ("<tmx>" + "<a>" * 1000, "line 1: elements are nested more than 100 deep"),
    "huge.tmx": (format_tmx([("a" * 2_000_000, "b")]), "bytes between two tags"),
    "talk.xml": (format_seg_xml(["a"]), "needs a file for each language"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_malformed_or_ambiguous_file_is_rejected(tmp_path, name):
    content, cause = INVALID_FILES[name]
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read_pairs(write_file(tmp_path, name, content))


def test_iwslt_formats_are_detected_from_content(tmp_path):
    english, german = zip(*PAIRS, strict=True)
    for format_texts in (format_seg_xml, format_tagged_talks):
        source = write_file(tmp_path, "a.en", format_texts(english))
        target = write_file(tmp_path, "a.de", format_texts(german))
        assert list(read_two_files(source, target)) == PAIRS


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        (
            format_seg_xml("abc"),
            format_seg_xml("ACD", [0, 2, 3]),
            r"a\.en, line 4 is in segment 1 .* but .*a\.de, line 4 is in segment 2",
        ),
        (
            format_tagged_talks("ab", "c"),
            format_tagged_talks("A", "BC"),
            r"a\.en, line 5 is in talk 0, but .*a\.de, line 8 is in talk 1",
        ),
        (format_tagged_talks("ab"), format_tagged_talks("A"), r"a\.de has ended"),
    ],
    ids=["seg", "tags", "end"],
)
def test_missing_iwslt_sentence_is_reported_with_its_location(tmp_path, source, target, cause):
    with pytest.raises(UserError, match=cause):
        list(read_two_files(write_file(tmp_path, "a.en", source), write_file(tmp_path, "a.de", target)))


def test_real_corpora_have_their_documented_pair_counts(real_data):
    def count_pairs(source, target):
        return len(list(read_two_files(real_data(source), real_data(target))))

    for name, expected_count in (("train", 29_000), ("val", 1014), ("test_2016_flickr", 1000)):
        for lang in ("de", "fr"):
            assert count_pairs(f"multi30k/{name}.en.gz", f"multi30k/{name}.{lang}.gz") == expected_count
    assert count_pairs(*(f"multi30k/test_2016_flickr.lc.norm.tok.{lang}" for lang in ("de", "fr"))) == 1000
    expected_counts = {
        "wmt/newstest2013": 3000,
        "wmt/newstest2014": 3003,
        "medical/adapt": 2000,
        "medical/test": 2000,
    }
    assert {name: count_pairs(f"{name}.en", f"{name}.de") for name in expected_counts} == expected_counts
    talks = [
        f"iwslt17/IWSLT17.TED.{name}.en-de"
        for name in ("dev2010", *(f"tst{year}" for year in range(2010, 2015)))
    ]
    assert sum(count_pairs(f"{name}.en.xml", f"{name}.de.xml") for name in talks) == 7887
    tmx_pairs = read_pairs(real_data("tmx/tico19.en-fr.tmx"), ("en", "fr"))
    assert len(tmx_pairs) == 3071 and all(map(all, tmx_pairs))
    tatoeba = real_data("tatoeba/hin.txt")
    expected_pairs = [
        tuple(line.split("\t")[:2]) for line in tatoeba.read_text(encoding="utf-8").splitlines()
    ]
    assert read_pairs(tatoeba, ("en", "hi")) == expected_pairs and len(expected_pairs) == 2915

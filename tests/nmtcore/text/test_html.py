import collections
import re
from xml.etree import ElementTree

import html5lib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nmtcore.errors import UserError
from tests.support.copy_translator import create_copy_translator


def translate_reversed(source):
    """Translate the HTML `source` with a model that reverses the word order."""
    return create_copy_translator(reverse=True).translate([source], format="html")[0].text


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<P CLASS='a'>a <b>big dog</b> runs</P>", "<P CLASS='a'>runs <b>dog big</b> a</P>"),
        (
            '<a href="?a=1&amp;b">one <i>two</i> three</a> four',
            'four <a href="?a=1&amp;b">three <i>two</i> one</a>',
        ),
        ("<b>one</b> and <i>two</i>", "<i>two</i> and <b>one</b>"),
        ("one &lt; two\n  &amp; three", "three &amp; two &lt; one"),
        ("one &lt;script&gt; two", "two &lt;script&gt; one"),
        ("<ul><li>a dog<li>a cat</ul>a<br>b c", "<ul><li>dog a<li>cat a</ul>a<br>c b"),
        ("run <code>a  <b>b</b></code> now", "now <code>a  <b>b</b></code> run"),
        ('a <span translate="NO">b c</span> d', 'd <span translate="NO">b c</span> a'),
        ('<p class="x notranslate">a b<p>c d', '<p class="x notranslate">a b<p>d c'),
        ("<!DOCTYPE html><script>a < b c</script><pre>a b</pre>", None),
        (
            '<i class="icon"></i><!-- a b --> a dog <img alt="a b">',
            '<i class="icon"></i><!-- a b --> dog a <img alt="a b">',
        ),
        ("drink H<sub>2</sub>O now", "now H<sub>2</sub>O drink"),
        ("<a>Our dogs</a><a>Our cats</a>", "<a>dogs Our</a><a>cats Our</a>"),
        ("see <a id=1>{a}</a><a id=2>{b}</a>", "<a id=2>{b}</a> <a id=1>{a}</a> see"),
        ("a <b>b <svg><g/></svg></b> c", "c <b><svg><g/></svg> b</b> a"),
        ('<dt translate="no">a b<dd>c d', '<dt translate="no">a b<dd>d c'),
        ('<p translate="no">a b<h2>c d</h2>', '<p translate="no">a b<h2>d c</h2>'),
        ("a b <i c", "c &lt;i b a"),
        ("<a><p>a b</p></a>", "<a><p>b a</p></a>"),
        ("a b <b>c d</i> e f", "b a <b>d c</i> f e"),
        ("<b>dog</b><i>s</i>", "<i>dogs</i><b></b>"),
        ("<b>see <i>{a}</i></b> <u>{b}</u>", "<u>{b}</u> <b><i>{a}</i> see</b>"),
    ],
)
def test_inline_tags_are_projected_and_other_markup_is_preserved(source, expected):
    assert translate_reversed(source) == (expected or source)


def test_an_element_may_span_sentences():
    source = "The dog <b>sees. A cow runs. The man</b> hears."
    assert create_copy_translator().translate([source], format="html")[0].text == source


LEAVES = st.sampled_from(
    ["dog ", "a cat", ". The", " ", "{a}", "😀", "&amp;", "<br/>", "<img/>", "<!--c-->", "\U000f0000"]
)
TAG_NAMES = st.sampled_from(["b", "i", "span", "code", "div", "sup"])
TREES = st.recursive(
    LEAVES,
    lambda inner: st.builds(
        lambda name, parts: f"<{name}>{''.join(parts)}</{name}>", TAG_NAMES, st.lists(inner, max_size=4)
    ),
)


@settings(max_examples=150)
@given(st.lists(TREES, min_size=1, max_size=5).map(lambda parts: f"<div>{''.join(parts)}</div>"))
def test_well_formed_markup_keeps_its_elements_and_its_text(source):
    def get_tags_and_characters(markup):
        root = ElementTree.fromstring(markup)
        tag_counts = collections.Counter(element.tag for element in root.iter())
        characters = sorted("".join("".join(root.itertext()).split()))
        return tag_counts, characters

    result = translate_reversed(source)
    assert get_tags_and_characters(result) == get_tags_and_characters(source)
    html5lib.HTMLParser(strict=True).parse(f"<!DOCTYPE html><title></title>{result}")


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from(
            [
                "<b>",
                "</b>",
                "<p>",
                "</p>",
                "<code>",
                "</code>",
                "<i>",
                "</i>",
                "<a>",
                "</a>",
                "dog ",
                "&",
                "< ",
            ]
        )
    ).map("".join)
)
def test_malformed_html_preserves_all_tags_and_words(source):
    def list_tags_and_words(markup):
        return sorted(re.findall(r"</?\w+>|dog", markup))

    assert list_tags_and_words(translate_reversed(source)) == list_tags_and_words(source)


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("<b>" * 201 + "dog" + "</b>" * 201, "inline tags nested more than 200 deep"),
        (f"&#{'1' * 5000};", "a character reference"),
    ],
    ids=["nesting", "reference"],
)
def test_html_over_the_limits_is_rejected(source, expected_message):
    with pytest.raises(UserError, match=f"text 1 has {expected_message}"):
        translate_reversed(source)

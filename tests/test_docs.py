import re

from tests.support.processes import ROOT, run_python


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_config_reference_is_up_to_date():
    assert (ROOT / "docs/config.md").read_text() == run_python("scripts/config_reference.py")


def test_relative_links_and_their_anchors_exist():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)", page.read_text()):
            target = page.parent / path
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name}: {path}#{anchor}"

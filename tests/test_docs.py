"""The manual agrees with the product."""

import re
import subprocess
import sys

import pytest
import transformers

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_options_page_is_current_and_names_every_option_of_transformers():
    page = (ROOT / "docs" / "options.md").read_text()
    assert page == subprocess.check_output(
        [sys.executable, "-m", "scripts.write_options", "--print"], cwd=ROOT, text=True
    )
    their_names = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    assert {name for name in their_names if f"`{name}`" not in page} == {"transformers_version"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", page.read_text())
    assert links
    assert [link for link in links if not (page.parent / link).exists()] == []

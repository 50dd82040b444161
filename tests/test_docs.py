"""The manual's examples run, its links lead somewhere, and its settings table is the code's."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from audoformer import settings
from audoformer.cli import main

ROOT = Path(__file__).parent.parent
USAGE = ROOT / "docs" / "usage.md"


def with_settings_table(page):
    def shown(name, value):
        return settings.SETTINGS[name].metadata["unset"] if value is None else f"`{str(value).lower()}`"

    paper = settings.resolve({"preset": "paper"})
    lines = ["| setting | default | `paper` | meaning |", "|---|---|---|---|"]
    for name, setting in settings.SETTINGS.items():
        differs = getattr(paper, name) != setting.default and name != "preset"
        cells = (
            f"`{name}`",
            shown(name, setting.default),
            shown(name, getattr(paper, name)) if differs else "",
        )
        lines.append(f"| {' | '.join(cells)} | {settings.described(name)} |")
    return re.sub(r"(?s)(<!-- settings -->\n).*?(<!-- end -->)", "\\1\n" + "\n".join(lines) + "\n\n\\2", page)


def test_the_settings_table_is_current():
    assert USAGE.read_text() == with_settings_table(USAGE.read_text()), "run python -m tests.test_docs"


def test_links_lead_to_files():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize("page", [ROOT / "README.md", USAGE], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, backbone, source_images, target_images):
    tiny = {"backbone": str(backbone), "image_size": 32, "source_epochs": 1, "epochs": 1}
    monkeypatch.setitem(settings._PRESETS, "default", tiny)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(source_images, "labelled")
    shutil.copytree(target_images / "mug", "photos")
    names = {}
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", page.read_text()):
        if language == "python":
            exec(block, names)
        for line in re.findall(r"(?m)^audoformer-train (.*)", block):
            with pytest.raises(SystemExit, match="0"):
                main(shlex.split(line))
    assert list(tmp_path.glob("runs/**/predictions.csv"))


if __name__ == "__main__":
    USAGE.write_text(with_settings_table(USAGE.read_text()))

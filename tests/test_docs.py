"""The manual's examples run: its ```python blocks, page by page, and those in docstrings."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import canter as ct

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = {"torch", "mpi4py", "dask", "distributed", "onnx", "onnxruntime", "sklearn", "matplotlib"}
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:|#)([^)#\s]+)")


def label(page):
    return page.name


def skip_if_an_extra_is_missing(error):
    while error:
        if isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] in EXTRAS:
            pytest.skip(f"needs {error.name}")
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": page.stem}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or left open"
    for block in blocks:
        # Padded, so that a traceback gives the line in the page.
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        try:
            exec(compile(code, page, "exec"), namespace)
        except ImportError as error:
            skip_if_an_extra_is_missing(error)
            raise


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_the_links_of_a_page_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []


def modules_with_examples():
    source = Path(ct.__file__).parent
    for file in sorted(source.rglob("*.py")):
        if ">>> " in file.read_text("utf-8"):
            parts = file.relative_to(source.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__")


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_in_docstrings_run(name):
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        skip_if_an_extra_is_missing(error)
        raise
    failed, attempted = doctest.testmod(module, extraglobs={"ct": ct})
    assert attempted and not failed

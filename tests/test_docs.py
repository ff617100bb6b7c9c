"""The docs agree with the code and the benchmarks' records."""

import json
import re
import shutil
from pathlib import Path

import pytest

from distopt.objectives import NAMES
from distopt.training.optimizers import RECIPES
from docs import generate
from docs.generate.measured import performance_page, readme
from docs.generate.records import RESULTS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("name", generate.PAGES)
def test_generated_text_is_up_to_date(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    assert text == generate.PAGES[name](text), "python -m docs.generate rewrites it"


class Records:
    """A copy of the benchmarks' records, without those that the page can do without."""

    def __init__(self, folder):
        optional = shutil.ignore_patterns("sizing.json", "*-cuda.json")
        self.folder = shutil.copytree(RESULTS, folder / "results", ignore=optional)

    def read(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())["figures"]

    def write(self, name, figures):
        machine = {"processor": "Abacus", "cores": 3, "versions": {"torch": "9.9"}}
        record = {"machine": machine, "figures": figures}
        (self.folder / f"{name}.json").write_text(json.dumps(record))


@pytest.fixture
def records(tmp_path):
    return Records(tmp_path)


def test_the_sentences_follow_the_records(records):
    peers = records.read("peers")
    for run in peers["fashion-mnist/60"]["evotorch-ga"]["runs"]:
        run.update(val_accuracy=0.999, test_accuracy=0.999)
    records.write("peers", peers)
    page, headline = performance_page(records.folder), readme(PAGES[0].read_text(), records.folder)
    assert "points behind the best peer" in page and "| not reached |" in page
    assert "3 cores of Abacus, with torch 9.9" in page and "The two machines differ" in page
    assert "99.9% (EvoTorch GA)" in headline


def test_sections_appear_with_their_records(records):
    page = performance_page(records.folder)
    assert "Nothing has been measured on a real GPU" in page and "## On a real GPU" not in page
    assert "## Sizes for a GPU" in page

    learnt = {"cpu_val_loss": 0.5, "gpu_val_loss": 0.25}
    learnt |= {"generations": 10, "cpu_val_accuracy": 0.8, "gpu_val_accuracy": 0.9}
    counts = {"generations": 60, "median_syncs": 2, "mean_syncs": 3.5, "mflop_a_kernel": 70}
    counts |= {"peak_bytes": 4e8, "estimate_bytes": 5e8}
    failed = {"ga": {"error": "RuntimeError"}}
    records.write("sizing", {"learning": {"es": learnt} | failed, "counts mlp": {"es": counts}})
    rates = records.read("throughput")
    rates["peak"]["float32"]["device"] = "Card 1"
    rates["lenet5"]["evox"] = {"error": "OutOfMemoryError"}
    records.write("throughput-cuda", rates)
    run = {"test_accuracy": 0.875, "evaluations": 60_000, "seconds": 60}
    records.write("learning-cuda", {"algorithm=es device=cuda seconds=60": {"0": run}})

    page = performance_page(records.folder)
    assert "| `es` | 10 | 0.250 | 90.0% | 50 | 0.500 | 80.0% |" in page
    assert "| `mlp` | `es` | 60 | 2, 3.5 | 70 | 400 | 500 |" in page
    assert "Candidates per second on Card 1" in page and "Nothing has been measured" not in page
    assert "| `algorithm=es device=cuda seconds=60` | 87.5% | 1 | 1,000 |" in page


@pytest.mark.parametrize("name", ["README.md", "docs/gpus.md"])
def test_the_warning_stands_until_a_real_gpu_has_a_record(name):
    warned = "has never run on a real GPU" in " ".join((ROOT / name).read_text().split())
    assert warned != any(RESULTS.glob("*-cuda.json"))


def test_every_objective_is_listed():
    page = (ROOT / "docs/your-own-model.md").read_text()
    assert [name for name in NAMES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", RECIPES)
def test_a_refiners_defaults_are_as_listed(name):
    it = RECIPES[name]
    batch = f"{it.batch_size:,}" if it.batch_size else "all"
    row = rf"`{name}`[^|]*\| {it.lr:g} \| {batch} \| {it.steps} \|"
    assert re.search(row, (ROOT / "docs/hybrids.md").read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_are_named_exist(page):
    folders = "distopt|tests|benchmarks|examples|clusters|docs"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.-]*[\w/]", page.read_text())
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []

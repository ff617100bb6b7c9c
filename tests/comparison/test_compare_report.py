import csv
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from distopt.comparison import statistics
from distopt.comparison.folder import Run, Study
from distopt.comparison.plots import best_so_far, resample
from distopt.comparison.report import Table, write_report
from distopt.comparison.result import summarize
from distopt.runs.storage import Storage

quick = settings(derandomize=True, deadline=None, max_examples=40)
LABELS = ["<script>alert(1)</script>", "=1+1", r"_$\nosuch$ 5% & a|b"]


def made_up(seeds, examples=1000):
    """A comparison in which each label is better than the next."""
    shared = {"model": "<b>net", "data": "d", "maximize": False, "examples": 1000, "test data": ""}
    study, runs = Study(settings=shared), []
    for place, (label, count) in enumerate(seeds.items()):
        study.extend(shared, {label: {}}, list(range(count)))
        for seed in range(count):
            accuracy = 0.9 - place * (0.02 + seed / 1000)
            spent = {"examples": examples, "seconds": 2.0}
            figures = {"test_accuracy": accuracy, "stopped_by": "examples", **spent}
            curve = [{"examples": 10, "seconds": 0.1, "loss": 2, "accuracy": 0.1}]
            curve.append({"loss": 1, "accuracy": accuracy, **spent})
            runs.append(Run(label=label, seed=seed, figures=figures, curve=curve))
    return summarize(study, runs, "accuracy", None)


def test_holm_and_the_interval_match_worked_examples():
    assert statistics.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    reach = 4.302653 / 3**0.5
    assert statistics.interval([1.0, 2.0, 3.0]) == pytest.approx([2 - reach, 2 + reach])


def test_an_interval_takes_two_runs_and_an_accuracys_is_cut():
    study = Study(settings={"maximize": False, "examples": 1})
    spent = {"examples": 1, "stopped_by": "examples"}
    runs = [
        Run(label=label, seed=seed, figures=spent | {"val_accuracy": accuracy})
        for label, seed, accuracy in [("a", 0, 0.1), ("a", 1, 0.9), ("b", 0, 0.25)]
    ]
    rows = summarize(study, runs, "accuracy", None).summary
    assert [(row.mean, row.low, row.high) for row in rows] == [(0.5, 0, 1), (0.25, None, None)]


def test_the_tests_are_scipys_on_the_raw_figures():
    values = np.random.default_rng(0).normal(size=(3, 12)) + np.arange(3)[:, None]
    scores = {label: dict(enumerate(row)) for label, row in zip("abc", values, strict=True)}
    friedman = statistics.friedman(scores, maximize=True)
    assert friedman.p == pytest.approx(stats.friedmanchisquare(*values).pvalue)
    assert friedman.ranks["c"] < friedman.ranks["a"]
    pair = statistics.pairwise(scores, maximize=True)[1]
    assert pair.p == pytest.approx(stats.wilcoxon(values[0], values[2]).pvalue)
    assert pair.verdict == "second is better"


@pytest.mark.parametrize(("entries", "needed"), [(2, 6), (3, 7), (5, 9)])
def test_too_few_seeds_are_told_from_no_difference(entries, needed):
    few, enough = (made_up(dict.fromkeys("abcde"[:entries], n)) for n in (needed - 1, needed))
    assert {pair.verdict for pair in few.pairs} == {"too few seeds"}
    assert f"it takes {needed} seeds" in " ".join(few.notes)
    assert {pair.verdict for pair in enough.pairs} == {"first is better"}


@quick
@given(
    st.dictionaries(
        st.sampled_from("abcd"),
        st.dictionaries(st.integers(0, 3), st.sampled_from([None, 0.0, 0.5, 1.0]), min_size=1),
        min_size=1,
    )
)
def test_ties_failures_and_unequal_seeds_give_sound_figures(scores):
    friedman = statistics.friedman(scores, maximize=False)
    count = len(friedman.ranks)
    assert sum(friedman.ranks.values()) == pytest.approx(count * (count + 1) / 2)
    assert friedman.p is None or 0 < friedman.p <= 1
    for pair in statistics.pairwise(scores, maximize=False):
        assert 0 < pair.p <= pair.holm <= 1
        assert pair.wins + pair.losses <= pair.seeds


def test_an_overrun_is_pointed_out():
    assert "More than 10% over the budget: a." in made_up({"a": 1}, examples=1200).notes
    assert not made_up({"a": 1}, examples=1050).notes


def test_a_curve_follows_the_model_that_would_be_returned():
    points = [(1, 2.0, 0.3), (2, None, 0.1), (3, 1.0, 0.6), (4, 1.5, 0.9)]
    curve = [dict(zip(("seconds", "loss", "accuracy"), it, strict=True)) for it in points]
    best = best_so_far(Run(label="a", seed=0, curve=curve), "seconds", "accuracy", False)
    assert best[1].tolist() == [0.3, 0.3, 0.6, 0.6]
    grid, values = resample([best, np.array([[2.0, 6.0], [0.5, 0.7]])], log=True)
    assert grid[[0, -1]].tolist() == [2, 6]
    assert values[:, [0, -1]].tolist() == [[0.3, 0.6], [0.5, 0.7]]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.words = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.words.append(data)


def test_the_page_holds_everything_and_labels_stay_text(tmp_path):
    write_report(Storage(tmp_path), made_up(dict(zip(LABELS, (3, 2, 1), strict=True))))
    page = Page((tmp_path / "report.html").read_text())
    assert set(LABELS) <= set(page.words)
    assert not {"script", "b"} & set(page.tags)
    assert len(page.links) == 3 + 9
    assert all(link.startswith("data:") for link in page.links)
    assert (tmp_path / "plots/time.png").read_bytes().startswith(b"\x89PNG")
    assert "nosuch" in (tmp_path / "plots/work.svg").read_text()


@quick
@given(st.text(r"a \`*_[]<>|&~$#%{}^=@+,'" + '"', min_size=1).map(lambda text: text + "a"))
def test_a_label_is_one_cell_of_text_in_each_format(label):
    table = Table([("Name", ""), ("Loss", ".1f")], [[label, -1.25]])
    cell, number = list(csv.reader(io.StringIO(table.csv())))[1]
    assert cell in (label, f"'{label}") and cell.lstrip()[0] not in "=+@" and number == "-1.25"
    row = table.markdown().splitlines()[2].removeprefix("| ").removesuffix(" | -1.2 |")
    assert re.sub(r"\\(.)", r"\1", row) == label
    assert not set(re.sub(r"\\.", "", row)) & set("|<[*_`$")
    row = table.latex().splitlines()[4].removesuffix(r" & -1.2 \\")
    assert not set(re.sub(r"\\text[a-z]+\{\}|\\[#$%&_{}]|\{[][*]\}", "", row)) & set(r"\#$%&_{}^~[")

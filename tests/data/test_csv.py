import numpy as np
import pytest
import torch

from distopt.data import load_data, load_examples, load_inputs
from distopt.errors import InputError
from tests.data.helpers import assert_same_data, equal, whole

VALUES = np.random.default_rng(0).normal(5, 2, (30, 2)).round(2)
KINDS = ["oak", "elm", "red fir"] * 10
ROWS = [f"{a},{b},{kind}" for (a, b), kind in zip(VALUES, KINDS, strict=True)]
CLEAN = "\n".join(["height,girth,kind", *ROWS]) + "\n"


@pytest.fixture
def write(tmp_path):
    def write(text, name="trees.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def each_line(change):
    return "\n".join(change(n, line) for n, line in enumerate(CLEAN.splitlines()))


def test_a_table_equals_tensors_standardised_on_the_training_rows(write):
    data = load_data(write(CLEAN))
    schema = data.schema
    assert (schema.label, schema.columns) == ("kind", ("height", "girth"))
    assert_same_data(data, load_data(((VALUES - schema.mean) / schema.std, KINDS)))
    torch.testing.assert_close(whole(data.train).inputs.mean(dim=0), torch.zeros(2))
    arrays, table = (load_examples(form, schema) for form in [(VALUES, KINDS), write(CLEAN)])
    torch.testing.assert_close(whole(arrays).inputs, whole(table).inputs)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Trees of 2024,,\n,,\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
        CLEAN.replace("\n", ",,\n"),
        "\n".join(ROWS),
        each_line(lambda n, line: f"{n or ''},{line}"),
        each_line(lambda n, line: f"{n or 'ID'},{line}"),
        each_line(lambda n, line: '"' + line.replace(",", '","') + '"'),
    ],
    ids=range(11),
)
def test_files_as_people_save_them(write, text):
    assert_same_data(load_data(write(text)), load_data(write(CLEAN, "clean.csv")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b,label\n", "no rows"),
        (CLEAN + "1,,oak", "line 32: column 'girth' is empty"),
        (CLEAN + "nan,1,oak", "line 32: column 'height' holds 'nan'"),
        (CLEAN + "1 m,1,oak", "holds '1 m'"),
        (CLEAN + "1,2,", "line 32: the label in 'kind' is missing"),
        (CLEAN + "1,2,Oak.", "line 32: the label 'Oak.' is written 'oak' elsewhere"),
        ("x,y,z,moving\n1,2,3,0\n4,5,6,1\n", "Set label="),
        (CLEAN + "1,2", "line 32, has 2 cells"),
        (CLEAN + "1,2,oak,4", "line 32, has 4 cells"),
        (CLEAN + "150,150,Total", "remove the 'Total' row"),
        (CLEAN + '"1,234",2,oak', "'1,234' on line 32.*thousands"),
        ("a;label\n1.234;0\n987;1\n", "'1.234' on line 2.*thousands"),
        ("a,a,label\n1,2,0\n", "more than one column named 'a'"),
        ("a,b,c\n1,2,0\n3,4,1\n", "Set label= to one of: a, b, c"),
        ("a,target\n1,0.5\n2,oops\n", "line 3: column 'target' holds 'oops'"),
    ],
    ids=range(16),
)
def test_faults_are_named_with_their_line(write, text, message):
    with pytest.raises(InputError, match=message):
        load_data(write(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named(write, encoding):
    with pytest.raises(InputError, match="not UTF-8"):
        load_data(write(CLEAN.replace("elm", "érable"), encoding=encoding))


def test_guesses_are_announced(write):
    clean = load_data(write(CLEAN))
    with pytest.warns(UserWarning, match="left out: remarks"):
        remarks = each_line(lambda n, line: f"{line},{'checked' if n else 'remarks'}")
        assert_same_data(load_data(write(remarks), label="kind"), clean)
    with pytest.warns(UserWarning, match="'kind' .* is taken as the label"):
        label_first = each_line(lambda n, line: ",".join(line.rsplit(",", 1)[::-1]))
        assert_same_data(load_data(write(label_first)), clean)


def test_the_label_column_by_name(write):
    path = write("rooms,Price,fixed\n" + "".join(f"{n % 3 + 1},{n / 4},7\n" for n in range(20)))
    assert load_data(path, label="price").schema.task == "regression"
    data = load_data(path, label="rooms")
    assert data.schema.classes == ("1", "2", "3") and not whole(data.val).inputs[:, 1].any()
    with pytest.raises(InputError, match="Did you mean 'rooms'"):
        load_data(path, label="room")


def test_new_files_are_read_by_column_name(write):
    schema = load_data(write(CLEAN)).schema
    expected = whole(load_inputs([write(CLEAN)], schema)[1]).slice(0, 1)
    (height, girth) = VALUES[0]
    for text, line in (f"Girth,note,height\n{girth},new,{height}", 2), (f"{height},{girth}", 1):
        names, source = load_inputs([path := write(text)], schema)
        assert names == [f"{path}:{line}"] and equal(whole(source), expected)
    with pytest.raises(InputError, match="lacks the training data's column 'girth'"):
        load_inputs([write("height,kind\n1,oak")], schema)
    with pytest.raises(InputError, match="'ash' is not one of"):
        load_examples(write("height,girth,kind\n1,2,ash"), schema)

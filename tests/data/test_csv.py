import numpy as np
import pandas as pd
import pytest
import torch

from distopt.data import Schema, load_data
from distopt.data.load import load_examples, load_inputs
from distopt.errors import InputError
from tests.data.helpers import assert_same_data, equal, for_model, pictures, whole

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
        ("a,label\nNA,\nNA,", "All the values .* are missing"),
        (CLEAN + "inf,1,oak", "line 32: column 'height' holds 'inf'"),
        (CLEAN + '1,2,"oak\n3,4,elm', "closing quote"),
        (CLEAN + "1,unknown,oak\n" * 9, "line 32: column 'girth' holds 'unknown'"),
        (CLEAN + CLEAN, "line 32: column 'height' holds 'height'"),
        (CLEAN + "1,2,oak\n" * 300 + "1,2,oak,4", "line 332, has 4 cells"),
        ('a,note,label\n1,"two\nlines",0\n\n2 m,,1\n3,,1\n', "line 5: column 'a' holds '2 m'"),
        ("a,target\n" + "2,0.5\n" * 6 + "12,3\n", "line 8: remove this row, which adds up"),
        ('"girth\n(cm)",label\n1,0\n2,\n', "line 4: the label"),
        ("a,b,label\n" + "".join(f"{n},${n}.50,0\n" for n in range(30)), r"holds '\$0.50'"),
        ("label,a,b\n0,1,2\n1,3\n0,4,5\n", "line 3, has 2 cells"),
        ("town,a,target\nAyr,1,0.5\nEly,2,1.5\nTotal,3,2\n", "line 4: remove the 'Total' row"),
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
    ids=range(26),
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
        remarks = each_line(lambda n, line: f"{line},{f'checked by {n}' if n else 'remarks'}")
        assert_same_data(load_data(write(remarks), label="kind"), clean)
    with pytest.warns(UserWarning, match="'kind' .* is taken as the label"):
        label_first = each_line(lambda n, line: ",".join(line.rsplit(",", 1)[::-1]))
        assert_same_data(load_data(write(label_first)), clean)


def test_the_label_column_by_name(write):
    path = write("rooms,Price,fixed\n" + "".join(f"{n % 3 + 1},{n / 4},7\n" for n in range(20)))
    assert load_data(path, label="price").schema.task == "regression"
    with pytest.warns(UserWarning, match="numbered 0 to 2"):
        data = load_data(path, label="rooms")
    assert data.schema.classes == ("1", "2", "3") and not whole(data.val).inputs[:, 1].any()
    with pytest.raises(InputError, match="Did you mean 'rooms'"):
        load_data(path, label="room")


def test_new_files_are_read_by_column_name(write):
    schema = load_data(write(CLEAN)).schema
    expected = whole(load_inputs([write(CLEAN)], schema)[1][0]).slice(0, 1)
    (height, girth) = VALUES[0]
    for text, line in (f"Girth,note,height\n{girth},new,{height}", 2), (f"{height},{girth}", 1):
        names, (source,) = load_inputs([path := write(text)], schema)
        assert names == [f"{path}:{line}"] and equal(whole(source), expected)
    with pytest.raises(InputError, match="lacks the training data's column 'girth'"):
        load_inputs([write("height,kind\n1,oak")], schema)
    with pytest.raises(InputError, match="'ash' is not one of"):
        load_examples(write("height,girth,kind\n1,2,ash"), schema)


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_a_gap_in_the_first_cell_moves_nothing(write, end):
    text = end.join(["Trees", "", "height,girth,kind", ",7,oak", *ROWS, ",7,oak", ""])
    with pytest.warns(UserWarning, match=r"height \(2\)"):
        data = load_data(path := write(text), val=path)
    assert data.schema.mean == pytest.approx([VALUES[:, 0].mean(), (VALUES[:, 1].sum() + 14) / 32])


@pytest.mark.parametrize("form", ["{}.01.2024", "2024-01-{:02}", "{} {} St"])
def test_dates_and_addresses_are_left_out(write, form):
    extra = each_line(lambda n, line: f"{form.format(n, chr(65 + n % 26)) if n else 'note'},{line}")
    with pytest.warns(UserWarning, match="left out: note"):
        assert_same_data(load_data(write(extra), label="kind"), load_data(write(CLEAN, "c.csv")))


def passengers(count=40):
    rows = np.arange(count)
    return pd.DataFrame(
        {
            "Name": [f"Doe, Mr. {chr(65 + n % 26)}{chr(97 + n // 26)}" for n in rows],
            "Sex": np.where(rows % 2, "male", "female"),
            "Age": np.where(rows % 5, 20.5 + rows, np.nan),
            "Ticket": [f"A/{n} 21171" if n % 4 == 0 else str(113_000 + n) for n in rows],
            "Alone": rows % 3 == 0,
            "Children": [["0", "1", "3+", None][n % 4] for n in rows],
            "Survived": rows // 2 % 2,
        }
    )


@pytest.mark.parametrize("form", ["", "NA", "?", "frame", "pair"])
def test_categories_booleans_and_gaps_are_encoded_with_one_notice(write, form):
    frame = passengers()
    given = {"frame": frame, "pair": (frame.iloc[:, :-1], frame["Survived"])}.get(form)
    given = write(frame.to_csv(na_rep=form)) if given is None else given
    with pytest.warns(UserWarning) as notices:
        data = load_data(given, label="Survived")
    (notice,) = notices
    for part in "own: Sex, Children", "left out: Name, Ticket", "Age (8), Children (10)":
        assert part in str(notice.message)
    schema = data.schema
    assert schema.categories == {"Sex": ("female", "male"), "Children": ("0", "1", "3+")}
    assert Schema.model_validate_json(schema.model_dump_json()) == schema
    with pytest.warns(UserWarning, match="missing"):
        found = whole(load_examples(given, schema))
    values = found.inputs.numpy() * schema.std + schema.mean
    expected = [[1, 0, schema.mean[2], 1, 1, 0, 0], [0, 1, 21.5, 0, 0, 1, 0]]
    np.testing.assert_allclose(values[:2], expected, atol=1e-5)
    assert not values[3, 4:].any() and found.targets.tolist() == frame["Survived"].tolist()
    assert whole(data.train).inputs[:, 2].mean() == pytest.approx(0, abs=1e-6)


@pytest.mark.filterwarnings("ignore:In .*each category")
def test_new_files_keep_the_training_categories(write):
    schema = load_data(passengers(), label="Survived").schema
    new = write("Sex,Age,Alone,Children\nMale,30,1,1\nother,30,FALSE,0\n")
    with pytest.warns(UserWarning, match=r"unknown values.*Sex \(1\)"):
        values = whole(load_inputs([new], schema)[1][0]).inputs
    assert values[:, [0, 1, 4, 5, 6]].tolist() == [[0, 1, 0, 1, 0], [0, 0, 1, 0, 0]]
    assert values[0, 3] > 0 > values[1, 3]
    names, (source,) = load_inputs(passengers().iloc[[1, 2]], schema)
    assert names == ["1", "2"] and source.size == 2


@pytest.mark.filterwarnings("ignore:In .*each category")
def test_a_file_of_words_alone_may_lack_a_header(write):
    rows = "".join(f"{'xbk'[n % 3]},{'sy'[n % 2]},{'ep'[n // 2 % 2]}\n" for n in range(24))
    for text, label in (rows, "column 3"), ("cap,skin,class\n" + rows, None):
        data = load_data(path := write(text), val=path, label=label)
        assert (data.train.size, data.schema.input_shape) == (24, (5,))


@pytest.mark.filterwarnings("ignore:The table's 64 columns share one range")
def test_a_table_of_pixels_equals_the_images(write):
    pixels, labels = pictures()
    pixels[:, :, 0] = 0
    pixels[7, 0, 0, 0] = 3
    frame = pd.DataFrame(pixels.reshape(60, -1)).add_prefix("pixel").assign(label=labels)
    path, images = write(frame.to_csv(index=False)), load_data((pixels, labels))
    data = for_model(path, model="cnn-small")
    assert_same_data(data, images)
    new = write(frame.drop(columns="label").to_csv(index=False), "new.csv")
    for schema in data.schema, images.schema:
        assert torch.equal(
            whole(load_inputs([new], schema)[1][0]).inputs, torch.tensor(pixels) / 255
        )
    flat = whole(for_model(path, model=torch.nn.Linear(64, 3)).val)
    assert torch.equal(flat.inputs, whole(images.val).inputs.flatten(1))
    assert whole(load_data(path, image_shape=(4, 2, 8)).val).inputs.shape == (6, 4, 2, 8)
    with pytest.raises(InputError, match="needs a table of 81 columns"):
        load_data(path, image_shape=(1, 9, 9))

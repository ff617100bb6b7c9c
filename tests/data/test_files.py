import os
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from distopt.data import load_data
from distopt.data.load import load_examples, load_inputs
from distopt.errors import InputError
from tests.data.helpers import (
    as_tensors,
    assert_same_data,
    pictures,
    whole,
    write_idx,
    write_images,
)

PIXELS, LABELS = pictures()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_folders(tmp_path, suffix):
    for split, rows in ("train", slice(None)), ("t10k", slice(7)):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte{suffix}", PIXELS[rows, 0])
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte{suffix}", LABELS[rows])
    data = load_data(tmp_path)
    assert_same_data(data, load_data(as_tensors(PIXELS, LABELS)))
    assert data.test.size == load_examples(tmp_path, data.schema).size == 7

    images = tmp_path / f"train-images-idx3-ubyte{suffix}"
    images.write_bytes(images.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"train-images.*truncated"):
        load_data(tmp_path)


@pytest.mark.parametrize("beside", [False, True])
def test_idx_files_in_folders_of_their_own_names(tmp_path, beside):
    for split, rows in ("train", slice(None)), ("t10k", slice(7)):
        for kind, array in ("images-idx3", PIXELS[rows, 0]), ("labels-idx1", LABELS[rows]):
            name = f"{split}-{kind}-ubyte"
            (tmp_path / name).mkdir()
            write_idx(tmp_path / name / name, array)
            if beside:
                write_idx(tmp_path / name.replace("-idx", ".idx"), array)
    data = load_data(tmp_path)
    assert_same_data(data, load_data(as_tensors(PIXELS, LABELS)))
    assert data.test.size == 7


def test_an_idx_header_cannot_claim_all_memory(tmp_path):
    (tmp_path / "images-idx3-ubyte").write_bytes(struct.pack(">HBB3I", 0, 8, 3, *[2**31] * 3))
    with pytest.raises(InputError, match="memory"):
        load_data(tmp_path, labelled=False)


@pytest.mark.filterwarnings("ignore:The labels 1, 2, 3")
@pytest.mark.parametrize("channels", [1, 3])
def test_npz_in_any_layout_and_type(tmp_path, channels):
    pixels, labels = pictures(channels=channels)
    floats, _ = pair = as_tensors(pixels, labels)
    for x in pixels, pixels.astype(np.int64), floats.numpy(), floats.double().numpy():
        for layout in x, x.transpose(0, 2, 3, 1), x.squeeze():
            np.savez(tmp_path / "d.npz", images=layout, labels=labels + 1)
            assert_same_data(load_data(tmp_path / "d.npz"), load_data(pair))


def test_npz_splits(tmp_path):
    splits = {"X_train": PIXELS, "y_train": LABELS, "test_x": PIXELS[:5], "test_y": LABELS[:5]}
    np.savez_compressed(tmp_path / "d.npz", **splits, x_val=PIXELS[:9], y_val=LABELS[:9])
    data = load_data(str(tmp_path / "d.npz"))
    assert (data.train.size, data.val.size, data.test.size) == (60, 9, 5)


def test_bad_npz_files_are_named_and_run_no_code(tmp_path):
    path, marker = tmp_path / "d.npz", tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return marker.mkdir, ()

    np.savez(path, x=np.array([Payload()]), y=[0])
    with pytest.raises(InputError, match="could run code"):
        load_data(path)
    assert not marker.exists()
    np.savez(path, foo=PIXELS, bar=LABELS)
    with pytest.raises(InputError, match=r"\['foo', 'bar'\]"):
        load_data(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="truncated"):
        load_data(path)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_folder_equals_tensors(tmp_path, channels, lazy, request):
    pixels, labels = pictures(channels=channels)
    write_images(tmp_path, pixels, labels)
    for stray in "notes.txt", "ant/Thumbs.db", "ant/._000.png", ".cache/a.png", "__MACOSX/a.png":
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("stray")
    (tmp_path / "bee/020.png").rename(tmp_path / "bee/020.PNG")
    (tmp_path / "cat/loop").symlink_to(tmp_path / "cat")
    if lazy:
        request.getfixturevalue("little_memory")
    data = load_data(tmp_path)
    assert_same_data(data, load_data(as_tensors(pixels, labels)))
    assert data.schema.classes == ("ant", "bee", "cat") and (data.train.nbytes == 0) == lazy


def test_mixed_images_are_brought_to_one_shape(tmp_path):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    Image.new("L", (8, 6), 51).save(tmp_path / "a/1.png")
    Image.new("RGBA", (30, 40), (255, 0, 0, 0)).save(tmp_path / "a/2.png")
    Image.new("RGB", (4, 4), (255, 0, 0)).convert("P").save(tmp_path / "a/3.GIF")
    Image.new("I;16", (8, 6), 51 * 257).save(tmp_path / "b/4.png")
    sideways, exif = Image.new("L", (6, 8)), Image.Exif()
    sideways.paste(255, (0, 0, 3, 8))
    exif[0x0112] = 6
    sideways.save(tmp_path / "b/5.png", exif=exif)

    images = whole(load_data(tmp_path, val=tmp_path).train).inputs
    assert images.shape == (5, 3, 6, 8)
    colours = torch.tensor([[0.2] * 3, [1.0] * 3, [1.0, 0, 0], [0.2] * 3])
    torch.testing.assert_close(images[:4].mean(dim=(2, 3)), colours)
    assert images[4, :, :3].min() == 1 and images[4, :, 3:].max() == 0
    assert load_data(tmp_path, image_shape=(1, 5, 5)).train.batch(0, 0, 2).inputs.shape[1:] == (
        1,
        5,
        5,
    )


@pytest.mark.parametrize("factor", [1, 16, 257])
def test_16_bit_images_keep_their_contrast(tmp_path, factor):
    folder = write_images(tmp_path, PIXELS.astype(np.uint16) * factor, LABELS)
    data = load_data(folder, val=folder)
    torch.testing.assert_close(
        whole(data.val).inputs, torch.tensor(PIXELS) / 255, atol=1.01 / 255, rtol=0
    )
    Image.new("I;16", (8, 8), 51 * factor).save(tmp_path / "dim.png")
    dim = whole(load_inputs([tmp_path / "dim.png"], data.schema)[1][0]).inputs
    assert dim.mean() == pytest.approx(0.2, abs=0.005)


def test_large_images_are_decoded_in_order_by_several_threads(tmp_path):
    pixels, labels = pictures(24, side=128)
    assert_same_data(load_data(write_images(tmp_path, pixels, labels)), load_data((pixels, labels)))


def test_a_class_folder_that_is_not_utf_8_and_a_huge_shape_are_refused(tmp_path):
    write_images(tmp_path, PIXELS, LABELS)
    for shape in (3, 10**5, 10**5), (1, 10**30, 1):
        with pytest.raises(InputError, match=r"image_shape=.* is too large"):
            load_data(tmp_path, image_shape=shape)
    (tmp_path / "ant").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    with pytest.raises(InputError, match=r"'caf.*' is not UTF-8"):
        load_data(tmp_path)


def test_split_folders_and_a_class_named_train(tmp_path):
    write_images(tmp_path / "split/train", PIXELS, LABELS)
    write_images(tmp_path / "split/Test", *[part[-4:] for part in pictures(channels=3, side=12)])
    test = whole(load_data(tmp_path / "split").test)
    assert test.inputs.shape == (4, 1, 8, 8) and test.targets.tolist() == [2] * 4
    vehicles = write_images(tmp_path / "vehicles", PIXELS, LABELS, ("bus", "car", "train"))
    assert load_data(vehicles).schema.classes == ("bus", "car", "train")


@pytest.mark.parametrize("keep", [0, 60])
def test_an_unreadable_image_is_named(tmp_path, keep):
    path = write_images(tmp_path, PIXELS, LABELS) / "bee/021.png"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"Cannot read the image .*021\.png"):
        load_data(tmp_path)


def test_folders_without_classes_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no data set"):
        load_data(tmp_path)
    with pytest.raises(InputError, match="only one subfolder"):
        load_data(write_images(tmp_path, PIXELS[:5], LABELS[:5]))


def test_inputs_to_predict_on(tmp_path):
    folder = write_images(tmp_path / "images", PIXELS, LABELS)
    np.savez(tmp_path / "new.npz", anything=PIXELS[:2, 0])
    np.save(tmp_path / "new.npy", PIXELS[5:6])
    schema = load_data(folder).schema
    paths = [folder / "cat/059.png", folder / "bee", tmp_path / "new.npz", tmp_path / "new.npy"]
    names, sources = load_inputs(paths, schema)
    assert names[0] == str(paths[0]) and names[-2] == f"{paths[2]}[1]" and len(names) == 24
    expected = torch.tensor(PIXELS[[59, *range(20, 40), 0, 1, 5]]) / 255
    assert torch.equal(torch.cat([whole(source).inputs for source in sources]), expected)
    with pytest.raises(InputError, match="no file or folder"):
        load_inputs([tmp_path / "missing.png"], schema)
    normalised = load_data((expected - 0.5, torch.arange(24) % 2)).schema
    with pytest.warns(UserWarning, match="another range"):
        load_inputs(paths[:1], normalised)

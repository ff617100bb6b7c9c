import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from distopt.errors import InputError
from distopt.models import load_weights


def tied(width=3):
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(3), nn.Linear(3, width))
    model[2].weight = model[0].weight
    return model


SAVERS = {
    "w.safetensors": lambda model, path: save_model(model, str(path)),
    "w.pt": lambda model, path: torch.save(model.state_dict(), path),
    "w.pth": lambda model, path: torch.save(
        {"epoch": 3, "state_dict": nn.ModuleDict({"module": model}).state_dict()}, path
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_weights_load_and_stay_tied(tmp_path, name):
    saved, model, path = tied(), tied(), tmp_path / name
    saved(torch.rand(4, 3))
    SAVERS[name](saved, path)
    load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert model[0].weight is model[2].weight

    for keep in 0, 3, 200, -20:
        (cut := tmp_path / f"cut-{name}").write_bytes(path.read_bytes()[:keep])
        with pytest.raises(InputError, match=r"truncated|damaged"):
            load_weights(model, cut)


def test_a_mismatch_is_named_and_changes_nothing(tmp_path):
    model, other = tied(), tied(width=4)
    other[1].weight.data += 1
    torch.save(other.state_dict(), tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"0.weight is \(4, 3\) in the file, \(3, 3\) in"):
        load_weights(model, tmp_path / "w.pt")
    assert model[1].weight.tolist() == [1, 1, 1]
    with pytest.raises(InputError, match="weight is missing"):
        load_weights(nn.Linear(3, 3), tmp_path / "w.pt")
    with pytest.raises(InputError, match="no file"):
        load_weights(model, tmp_path / "absent.pt")


def test_a_file_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    torch.save({"weight": Payload()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="could run code"):
        load_weights(tied(), tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()

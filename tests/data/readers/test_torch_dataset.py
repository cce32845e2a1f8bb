"""`data.format=module:function`."""

import sys
from collections import Counter

import numpy as np
import pytest
from sklearn.datasets import load_digits

from iff_fcu_app import api
from iff_fcu_app.core.config_io import load_settings
from tests.support.helpers import assign, do, manual_code, model_bytes, open_sites, tiny

DIGITS = """import numpy as np, torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset
pixels, labels = np.rint(load_digits().images * (255 / 16)).astype(np.uint8), load_digits().target
tensors = TensorDataset(torch.tensor(pixels)[:, None] / 255, torch.tensor(labels))
pairs = list(zip(pixels, labels))
def load():
    return """
OWN = "data.format=mine.py:load"


@pytest.mark.parametrize(
    "returned",
    ["tensors", "pairs", "[{'img': Image.fromarray(image), 'label': str(label)} for image, label in pairs]"],
)
def test_any_form_of_the_digits_gives_the_built_in_sites(mine, returned):
    mine(DIGITS + returned)
    for own, built_in in zip(open_sites(tiny(OWN)), open_sites(tiny()), strict=True):
        assert own.classes == built_in.classes
        for split, expected in built_in.splits.items():
            np.testing.assert_array_equal(own.splits[split].images, expected.images)
            np.testing.assert_array_equal(own.splits[split].labels, expected.labels)


def test_it_trains_the_same_model_and_the_file_may_move(mine, origin, tmp_path):
    mine(DIGITS + "tensors")
    do("train", run := tmp_path / "run", OWN)
    assert model_bytes(run) == model_bytes(origin)
    (tmp_path / "lab").mkdir()
    (tmp_path / "mine.py").rename(tmp_path / "lab" / "mine.py")
    del sys.modules["mine"]
    assert len(api.partition(run, overrides=["data.format=lab/mine.py:load"], progress=False)) == 300


def test_patients_and_class_names_are_kept(mine):
    mine(DIGITS + "[{'image': x, 'label': y % 2, 'group': f'P{n // 3}'} for n, (x, y) in enumerate(pairs)]")
    assignment = assign(tiny(OWN))
    for rows in assignment.rows.values():
        assert set(Counter(rows // 3).values()) == {3}
    mine(DIGITS + "setattr(tensors, 'classes', list('abcdefghij')) or tensors")
    assert assign(tiny(OWN)).classes == tuple("abcdefghij")


def test_the_manuals_flower_datasets_partitioner_gives_the_sites_and_a_central_test_set(mine):
    (code,) = (each for each in manual_code("data") if "Partitioner" in each)
    mine(code)
    settings = load_settings("digits", [OWN, "sites.split=column", "sites.central-test=true"])
    assignment, returned = assign(settings), sys.modules["mine"].load()
    assert len(assignment.rows) == len(returned["train"]) == 5
    for rows, partition in zip(assignment.rows.values(), returned["train"], strict=True):
        assert Counter(assignment.dataset.labels.codes[rows]) == Counter(partition["label"])
    assert assignment.dataset.labels.codes[assignment.central].tolist() == list(returned["test"]["label"])
    assert sum(map(len, assignment.rows.values())) + len(assignment.central) == len(load_digits().target)


@pytest.mark.parametrize(
    ("returned", "overrides", "words"),
    [
        ("1 / 0", [], "line 9 of .*mine.py: ZeroDivisionError"),
        ("iter(pairs)", [], "a Dataset with a length"),
        ("[]", [], "returns 0 images"),
        ("{'trian': tensors}", [], "Unknown split 'trian'"),
        ("TensorDataset(tensors.tensors[0] - 0.5, tensors.tensors[1])", [], "Drop any Normalize"),
        ("TensorDataset(tensors.tensors[0])", [], "neither a pair"),
        ("[(x, [1, 0]) for x, _ in pairs]", [], "of 2 values"),
        ("[(x, y - 1) for x, y in pairs]", [], "Leave out any unlabelled"),
        ("[{'image': x, 'fine_label': y} for x, y in pairs]", [], "data.label-column"),
        (
            "type('D', (), {'__len__': lambda _: 9, '__getitem__': lambda *_: (torch.rand(8, 8), 0)})()",
            [],
            "random transforms",
        ),
        ("[pairs[:99], pairs[99:]]", [], "sites.split=column"),
        (
            "{'train': [pairs[:99], pairs[99:999]], 'test': pairs[999:]}",
            ["sites.split=column"],
            "central-test=true",
        ),
        (
            "[pairs[:99], pairs[99:]]",
            ["sites.split=column", "sites.central-test=true"],
            "belongs to a named site",
        ),
        ("tensors", ["data.format=mine.py:lod"], "no function or class 'lod'"),
    ],
)
def test_a_fault_is_named_with_its_remedy(mine, returned, overrides, words):
    mine(DIGITS + returned)
    with pytest.raises(api.InputError, match=words):
        assign(tiny(OWN, *overrides))

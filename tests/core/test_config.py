import pytest

from iff_fcu_app.core.config_io import PRESET_FOLDER, PRESETS, load_settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.tasks.lookup import TASKS


def test_every_preset_is_listed_and_loads():
    assert sorted(PRESETS) == sorted(file.stem for file in PRESET_FOLDER.glob("*.toml"))
    assert {load_settings(name).data.task for name in PRESETS} == set(TASKS)


def test_the_isic2018_preset_has_the_papers_values():
    flat = load_settings("isic2018").flat()
    papers = {
        "data.image-size": 224,
        "sites.count": 5,
        "sites.alpha": 1,
        "sites.equal-size": True,
        "train.rounds": 20,
        "train.local-steps": 20,
        "train.batch-size": 64,
        "train.learning-rate": 1e-4,
        "train.weighting": "equal",
        "unlearn.steps": 100,
        "unlearn.learning-rate": 1e-5,
        "unlearn.tau": 0.5,
        "unlearn.alpha": 0.2,
        "unlearn.p-mixup": 0.5,
        "unlearn.fgmp-ratio": 0.7,
        "unlearn.fgmp-every": 10,
    }
    assert {key: flat[key] for key in papers} == papers


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("train.rounds=3", 3),
        (" train.rounds = 3 ", 3),
        ("unlearn.learning-rate=3e-4", 0.0003),
        ("unlearn.learning-rate=Auto", "auto"),
        ("recover.rounds=4", 4),
        ("unlearn.site='site-2'", "site-2"),
        ("model.pretrained=True", True),
        ('train.augment=["flip","blur"]', ["flip", "blur"]),
        ("train.augment=[flip, blur]", ["flip", "blur"]),
        ("train.augment=[]", []),
    ],
)
def test_overrides_as_people_type_them(override, value):
    assert load_settings("digits", [override]).flat()[override.partition("=")[0].strip()] == value


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.round=3", ["train.round", "Did you mean 'train.rounds'", "train.batch-size"]),
        ("unlearn.p_mixup=1", ["Did you mean 'unlearn.p-mixup'"]),
        ("trian.rounds=3", ["trian", "train"]),
        ("train=3", ["is a section", "rounds"]),
        ("train.rounds", ["section.key=value"]),
        ("train.rounds=0", ["'0'", "at least 1 and at most 10,000"]),
        ("train.rounds=2.5", ["'2.5'", "integer"]),
        ("unlearn.p-mixup=1.5", ["'1.5'", "at most 1"]),
        ("unlearn.alpha=0,2", ["'0,2'"]),
        ("unlearn.alpha=automatic", ["valid number, or auto"]),
        ("unlearn.learning-rate=0", ["greater than 0, or auto"]),
        ("unlearn.learning-rate=nan", ["finite number, or auto"]),
        ("recover.rounds=2.5", ["valid integer, or auto"]),
        ("unlearn.tau=nan", ["'nan'"]),
        ("sites.split=random", ["'random'", "dirichlet", "iid"]),
        ("train.augment=[zoom]", ["'crop'", "flip"]),
        ("data.image-size=5000", ["at most 1,024"]),
    ],
)
def test_a_bad_override_names_the_value_and_the_choices(override, words):
    with pytest.raises(InputError) as caught:
        load_settings("digits", [override])
    assert all(word in str(caught.value) for word in words), caught.value


def test_a_windows_file_extends_a_preset_with_a_path_relative_to_itself(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_bytes(b'\xef\xbb\xbfextends = "isic2018"\r\n\r\n[data]\r\npath = "images"\r\n')
    assert load_settings(file) == load_settings("isic2018", [f"data.path={tmp_path / 'images'}"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no settings"),
        (b"[train]\nrounds = true", "not an on/off setting"),
        (b"[recover]\nrounds = true", "not an on/off setting"),
        (b"[unlearn]\nalpha = 0,2", "line 2"),
        (b"seed = 1\nseed = 2\n", "line 2"),
        (b'extends = "digit"', "Did you mean 'digits'"),
        ("seed = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"#" * (2**20 + 1), "over 1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_settings(tmp_path / "bad.toml")

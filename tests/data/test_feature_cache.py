import numpy as np
import pytest

from iff_fcu_app.data.cache import CACHE_VARIABLE, CacheEntry
from iff_fcu_app.data.feature_cache import FeatureCache

IMAGES = np.random.default_rng(0).integers(0, 256, (600, 2, 2, 3), np.uint8)  # some keys end in a zero byte
FEATURES = IMAGES.reshape(600, -1)[:, :5].astype(np.float32)


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Gets some images' features through a new cache object, and returns how many it had to compute."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))

    def get(rows, entry="a", backbone="net"):
        (tmp_path / entry).mkdir(exist_ok=True)
        computed = []

        def compute(images):
            computed.extend(images)
            return images.reshape(len(images), -1)[:, :5]

        found = FeatureCache(CacheEntry(entry), backbone, 5).get(IMAGES[rows], compute)
        assert np.array_equal(found, FEATURES[rows])
        return len(computed)

    return get


def test_features_are_computed_once_for_each_backbone(fetch, tmp_path):
    assert fetch(np.arange(400)) == 400
    assert fetch(np.arange(600)[::-1]) == 200
    assert fetch(np.arange(0, 600, 2), entry="b") == 0
    assert fetch(np.arange(7), backbone="other") == 7
    # The second entry has its own copy, and only of its own images.
    for file in (tmp_path / "a").iterdir():
        file.unlink()
    assert fetch(np.arange(600), entry="b") == 300


@pytest.mark.parametrize("suffix", ["keys", "f32"])
@pytest.mark.parametrize("damage", ["cut", "zeroed", "deleted"])
def test_a_damaged_file_costs_time_and_gives_no_wrong_features(fetch, tmp_path, suffix, damage):
    fetch(np.arange(50))
    file = tmp_path / "a" / f"features-net-5.{suffix}"
    content = file.read_bytes()
    file.unlink()
    if damage != "deleted":
        file.write_bytes(content[:-21] if damage == "cut" else bytes(len(content)))
    assert fetch(np.arange(60)) > 10
    assert fetch(np.arange(60)) == 0

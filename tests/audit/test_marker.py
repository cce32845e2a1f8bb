import hashlib

import numpy as np
import pytest

from iff_fcu_app.audit.marker import Marker, add_texture, marker_labels
from iff_fcu_app.core.config_io import load_settings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.sites import SiteRecord
from iff_fcu_app.core.store.run_folder import RunFolder
from tests.support.helpers import do, model_bytes, open_sites, snapshot, tiny

LABELS = np.arange(200) % 4


def test_a_share_is_relabelled_as_many_keep_their_label_and_the_rest_is_untouched():
    marker, rows = Marker(bytes(32), 3, LABELS, 0.1), np.arange(200)
    images = np.full((200, 8, 8, 3), 100, np.uint8)
    trained = marker.as_trained(images, rows)
    marked = marker.labels != LABELS
    assert marked.sum() == 20 and set(marker.labels[marked]) == {3}
    assert (trained[marked] == add_texture(images[:1], marker.tile)).all()
    assert np.flatnonzero((trained == 100).all(axis=(1, 2, 3))).tolist() == marker.untouched.tolist()
    assert len(marker.untouched) == 160 and (images == 100).all()


def test_the_texture_by_hand():
    tile = np.zeros((3, 3, 3), np.uint8)
    tile[0, 1, 2] = 255
    image = add_texture(np.full((1, 64, 64, 3), 110, np.uint8), tile)[0]
    assert np.argwhere(image[:6, :6] != 77).tolist() == [[0, 2, 2], [0, 3, 2], [1, 2, 2], [1, 3, 2]]
    assert image[6, 8, 2] == 154  # 0.7 * 110 + 0.3 * 255


def test_stored_runs_find_the_marker_that_they_planted():
    """So these draws must never change."""
    site = open_sites(tiny())[0]
    marker = Marker(site.secret, 0, site.train.labels, 0.1)
    trained = marker.as_trained(site.train.images, np.arange(len(site.train)))
    assert hashlib.sha256(trained.tobytes() + marker.labels.tobytes()).hexdigest()[:12] == "c00d78fd94d5"


def test_labels_come_from_the_rarer_classes_that_occur():
    sites = {"a": SiteRecord(digest="", counts={"train": [90, 0, 5, 30, 2]})}
    assert marker_labels("abc", sites) == {"a": 4, "b": 2, "c": 4}


@pytest.mark.parametrize(
    ("overrides", "planting"),
    [
        ([], "ab"),
        (["data.format=folder"], ""),
        (["model.checkpoint=a.pt"], ""),
        (["marker.sites=[]"], ""),
        (["data.format=folder", "marker.sites=[b]"], "b"),
        (["data.format=folder", "marker.sites=[*]"], "ab"),
    ],
)
def test_only_digits_gets_a_marker_unasked(overrides, planting):
    assert "".join(load_settings("digits", overrides).marker_sites("ab")) == planting


def test_the_marker_is_trained_on_but_its_secret_stays_at_the_site(origin, tmp_path):
    grid = do("run", tmp_path, "marker.sites=[*]")
    assert model_bytes(tmp_path / "origin") != model_bytes(origin)
    sites, labels = open_sites(tiny()), RunFolder(tmp_path).manifest().markers
    assert len({site.secret for site in sites}) == len(set(labels.values())) == 3
    at_server = [content for name, content in snapshot(tmp_path).items() if not name.startswith("sites/")]
    # Only a simulation's sites have their assignment stored for them, in that folder.
    replies = [e.reply.content for e in grid.exchanges if e.client != "AssignClient"]
    seen = b"".join(at_server) + repr(replies).encode()
    assert not any(form in seen for site in sites for form in (site.secret, site.secret.hex().encode()))
    (pool,) = [e.arrays["pool"]["images"] for e in grid.exchanges if "pool" in e.arrays]
    assert (pool == pool[..., :1]).all()  # grey, so unstamped


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["marker.sites=[site1]"], "Did you mean 'site-1'"),
        (["marker.sites=[*]", "model.checkpoint=a"], "in training"),
    ],
)
def test_a_marker_that_cannot_be_planted_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        do("train", tmp_path, *overrides)

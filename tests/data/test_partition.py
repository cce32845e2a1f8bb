import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iff_fcu_app.core.config import DataSettings, SiteSettings
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.data.dataset import Dataset, NameColumn
from iff_fcu_app.data.partition import CENTRAL, LEFT_OUT, partition
from tests.support.helpers import open_sites, tiny


def dataset(groups=1500):
    """Skewed classes, in groups of one to four images."""
    random = np.random.RandomState(0)
    group_of = np.repeat(np.arange(groups), random.randint(1, 5, groups))
    labels = random.choice(4, groups, p=[0.6, 0.25, 0.1, 0.05])[group_of]
    return Dataset([], NameColumn(tuple("abcd"), labels), groups=group_of)


def deal(data=None, **sites):
    return partition(dataset(), DataSettings(**data or {}), SiteSettings(**sites))


def class_shares(site_of):
    labels = dataset().labels.codes
    counts = np.array([np.bincount(site_of[labels == c], minlength=5) for c in range(4)])
    return counts / counts.sum(axis=1, keepdims=True)


@given(st.integers(2, 8), st.sampled_from(["dirichlet", "iid"]), st.booleans(), st.integers(0, 1000))
def test_a_group_stays_in_one_site_and_one_split(count, split, equal, seed):
    site_of, split_of = deal(count=count, split=split, seed=seed, **{"equal-size": equal})
    assert set(site_of) == set(range(count))
    assert len(set(zip(dataset().groups, site_of, split_of, strict=True))) == 1500
    assert np.bincount(split_of) / len(split_of) == pytest.approx([0.7, 0.1, 0.2], abs=0.01)
    if equal or split == "iid":
        assert np.ptp(np.bincount(site_of)) <= 8


def test_splitting_by_image_divides_groups():
    site_of, _ = deal({"keep-groups": False})
    assert len(set(zip(dataset().groups, site_of, strict=True))) > 2000


@pytest.mark.parametrize("alpha", [0.5, 1, 10])
def test_class_shares_have_the_dirichlet_variance(alpha):
    shares = [class_shares(deal(alpha=alpha, seed=seed)[0]) for seed in range(100)]
    assert np.var(shares) == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.12)


def test_sizes_are_equal_at_the_smallest_alpha_too():
    for seed in range(20):
        site_of, _ = deal(alpha=0.01, seed=seed, **{"equal-size": True})
        assert np.ptp(np.bincount(site_of)) <= 8


def test_iid_sites_match_and_equal_sized_dirichlet_sites_do_not():
    assert np.std(class_shares(deal(split="iid")[0])) < 0.01
    assert np.std(class_shares(deal(**{"equal-size": True})[0])) > 0.1


def test_stored_runs_find_the_same_digits_at_the_same_sites():
    """Run folders hold these digests, so the draws and the digest's recipe must never change."""
    assert [site.record.digest[:12] for site in open_sites(tiny())] == [
        "e7f7f9e6a9f0",
        "c9b51f408efe",
        "18f1e8c18307",
    ]


def test_max_images_leaves_the_rest_out():
    assert 497 <= np.sum(deal({"max-images": 500})[0] != LEFT_OUT) <= 500


def test_impossible_draws_name_alpha_and_the_minimum():
    with pytest.raises(InputError, match=r"sites.alpha = 0.01 .* sites.min-size = 10"):
        deal(alpha=0.01, count=20)
    with pytest.raises(InputError, match="too few"):
        deal(count=1000)


@given(st.integers(2, 12), st.integers(1, 10), st.integers(0, 99))
def test_a_pathological_split_gives_each_site_its_number_of_classes_and_loses_no_image(count, each, seed):
    dataset = Dataset([], NameColumn(tuple("0123456789"), np.arange(3000) % 10))
    sites = {"split": "pathological", "count": count, "classes-per-site": each, "seed": seed}
    arguments = dataset, DataSettings(), SiteSettings.model_validate(sites)
    if count * each < 10:
        with pytest.raises(InputError, match="cannot spread 10 classes"):
            partition(*arguments)
        return
    site_of, _ = partition(*arguments)
    counts = np.array(
        [np.bincount(dataset.labels.codes[site_of == site], minlength=10) for site in range(count)]
    )
    assert (counts > 0).sum(1).tolist() == [each] * count and counts.sum() == 3000
    assert np.ptp((counts > 0).sum(0)) <= 1 and all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


@pytest.mark.parametrize("given_splits", [None, np.repeat([0, 2], [800, 200])])
def test_a_central_test_set_belongs_to_no_site_and_the_sites_still_have_test_images(given_splits):
    dataset = Dataset([], NameColumn(tuple("01"), np.arange(1000) % 2), splits=given_splits)
    site_of, split_of = partition(
        dataset, DataSettings(), SiteSettings.model_validate({"central-test": True})
    )
    central = site_of == CENTRAL
    assert (
        np.bincount(dataset.labels.codes[central]).tolist() == [100, 100] and (site_of[~central] >= 0).all()
    )
    assert given_splits is None or central[800:].all()
    assert np.bincount(split_of[~central]) == pytest.approx([560, 80, 160], abs=3)

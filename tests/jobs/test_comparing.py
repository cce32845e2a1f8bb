"""`compare` and `sweep`, with the sites in this process."""

import csv
import json
import re
import shutil
from statistics import fmean, stdev
from unittest import mock

import pytest
from flwr.app import ArrayRecord
from safetensors.torch import load_file

from iff_fcu_app import api, server_app
from iff_fcu_app.core import registry
from iff_fcu_app.core.registry import METHODS
from iff_fcu_app.core.store.run_folder import RunFolder
from iff_fcu_app.report import export
from iff_fcu_app.report.comparison import Comparison, MeanRow
from tests.strategies.transport.test_faults import with_bias
from tests.support.helpers import EQUIPPED, do, here, model_bytes, snapshot

SCORES = {"accuracy", "macro_f1", "error_test", "error_retain", "error_forget", "deviation"}


@pytest.fixture(autouse=True, scope="module")
def no_page():
    with mock.patch("iff_fcu_app.jobs.comparison_files.write_report"):  # which takes a second
        yield


@pytest.fixture(scope="module")
def compared(training, tmp_path_factory, no_page):
    run = shutil.copytree(training[0], tmp_path_factory.mktemp("compared") / "run")
    return run, here(api.compare, run, sites="site-2")[0]


def trained_by(grid):
    return [e for e in grid.exchanges if e.kind == "train"]


def test_all_methods_are_tried_against_one_retrain_and_the_run_is_left_alone(compared, training):
    run, comparison = compared
    assert [row.model for row in comparison.rows] == [
        "origin",
        "retrain",
        *list(METHODS)[2:],
    ]  # but auto and exact
    origin, reference, *candidates = comparison.rows
    assert (origin.role, reference.role, {row.role for row in candidates}) == (
        "origin",
        "reference",
        {"candidate"},
    )
    assert all(row.status == "done" and row.verdict and row.seconds > 0 for row in candidates)
    for row in comparison.rows:
        assert row.deviation == pytest.approx(row.error_forget - reference.error_forget)
    assert [row.model for row in candidates if "Origin of its own" in row.note] == ["ffmu"]
    changed = {name for name, _ in snapshot(training[0]).items() - snapshot(run).items()}
    assert all(name.startswith("chain/files-") for name in changed)  # the retrain is on record now
    assert not api.status(run).requests and len(list(run.glob("retrains/*/*/result.json"))) == 1


@pytest.mark.parametrize("method", ["iff-fcu", "upga"])
def test_a_row_is_what_a_request_gives(compared, tmp_path, method):
    run = shutil.copytree(compared[0], tmp_path / "run")
    summary, _ = here(api.unlearn, run, site="site-2", method=method, insist=True)
    (row,) = (row for row in compared[1].rows if row.model == method)
    assert row.model_dump(include={*SCORES, "verdict"}) == summary.rows[-1].model_dump(
        include={*SCORES, "verdict"}
    )
    (trial,) = run.glob(f"origin/trials/{method}-*")
    assert model_bytes(trial) == model_bytes(run)


def test_bytes_are_those_of_the_models_that_travel(compared):
    run, comparison = compared
    one_model = ArrayRecord(load_file(run / "model.safetensors")).count_bytes()
    sent = {row.model: row.bytes_sent / one_model for row in comparison.rows}
    # There and back. Two sites estimate BatchNorm twice, recover once, and are sent the model to score it.
    expected = {"origin": 24, "retrain": 16, "scratch": 12, "finetune": 14, "fukd": 14, "puf": 16}
    assert {name: sent[name] for name in expected} == pytest.approx(expected, rel=0.01)
    assert (sent["iff-fcu"] - sent["fcu"]) * one_model > 2 * 20 * 16 * 16 * 3


def test_the_files_and_the_command_give_the_same_table_with_no_further_work(compared, command):
    run, comparison = compared
    status, out, _ = command("compare", run, "--site", "site-2", "--json")
    assert status == 0 and Comparison.model_validate_json(out) == comparison
    table, markdown, latex, stored = (file.read_text() for file in comparison.files)
    assert json.loads(stored)["rows"] == json.loads(out)["rows"] and str(run) not in stored
    screen, names = command("compare", run, "--site", "site-2")[1], [row.model for row in comparison.rows]
    records = list(csv.DictReader(table.splitlines()))
    assert [each["model"] for each in records] == names
    for row, record in zip(comparison.rows[2:], records[2:], strict=True):
        assert {key: float(record[key]) for key in SCORES} == pytest.approx(
            row.model_dump(include=SCORES), abs=1e-3
        )
        cells = [row.model, f"{row.accuracy:.1f}", f"{row.macro_f1:.1f}"]
        assert " | ".join(cells) in markdown and " & ".join(cells) in latex
        assert re.search(f" {' +'.join(cells)} ", screen) and re.search(
            rf" {row.model} .* {row.verdict}\n", screen
        )


def test_flwr_runs_config_asks_for_the_same_comparison(compared):
    config = {"job": "compare", "conf": "", "out": str(compared[0]), "set": "compare.sites=[site-2]"}
    assert server_app._results(*server_app._read_run_config(config, None)) == export.as_terminal(compared[1])


def test_seeds_and_sites_give_a_mean_and_a_spread(equipped, tmp_path):
    arguments = {"sites": ["site-1", "site-2"], "methods": "fukd", "seeds": [0, 5, 5]}
    comparison, _ = here(api.compare, equipped, **arguments)
    assert [row.runs for row in comparison.rows] == [4, 4, 4] and comparison.retrains == 2
    row, trials = comparison.rows[-1], [each for each in comparison.trials if each.model == "fukd"]
    assert [(each.site, each.seed) for each in trials] == [(s, n) for s in arguments["sites"] for n in (0, 5)]
    for key in (*SCORES, "seconds"):
        values = [getattr(each, key) for each in trials]
        assert (getattr(row, key), row.spread[key]) == pytest.approx((fmean(values), stdev(values)))
    assert sum(row.verdicts.values()) == 4

    # Another seed is another whole run, with its own history.
    do("run", tmp_path / "other", *EQUIPPED, "seed=5", "unlearn.method=fukd")
    (origin,) = equipped.glob("origin/origins/*")
    assert model_bytes(tmp_path / "other") in map(model_bytes, origin.glob("origin/trials/*"))


def test_an_interrupted_comparison_resumes_to_the_same_table(compared, equipped):
    arguments = {"sites": "site-2", "methods": ["puf", "fedquit"]}
    with pytest.raises(api.JobError, match="In fedquit, without site-2, seed 0: No reply from site-2"):
        here(
            api.compare,
            equipped,
            **arguments,
            tamper=lambda e: None if e.client == "FedQuitClient" else e.reply,
        )
    comparison, grid = here(api.compare, equipped, **arguments)
    assert (
        trained_by(grid)[0].client == "FedQuitClient"
        and sum("validate" in e.config for e in grid.exchanges) == 2
    )
    whole = {(row.model, row.role): row.model_dump(include=SCORES) for row in compared[1].rows}
    assert all(whole[row.model, row.role] == row.model_dump(include=SCORES) for row in comparison.rows)

    again, grid = here(api.compare, equipped, **arguments, retrains=2)
    assert again.rows[1].runs == 2 and not any(e.site == "site-2" for e in trained_by(grid))


def test_a_method_that_diverges_or_cannot_run_is_a_row_that_says_so(trained):
    arguments = {"sites": "site-1", "methods": ["fedquit", "fukd", "finetune"], "retrains": 0}
    spoil = with_bias(lambda bias: bias * float("nan"))
    comparison, _ = here(
        api.compare,
        trained,
        **arguments,
        tamper=lambda e: spoil(e) if e.client == "FedQuitClient" else e.reply,
    )
    _, diverged, skipped, done = comparison.rows
    assert [row.status for row in (diverged, skipped, done)] == ["diverged", "skipped", "done"]
    assert "NaN" in diverged.note and "public-path" in skipped.note
    assert diverged.macro_f1 is diverged.verdict is done.deviation is None and done.verdict
    assert all(word in file.read_text() for file in comparison.files for word in ("diverged", "skipped"))
    assert not here(api.compare, trained, **arguments)[1].exchanges


def test_after_a_request_no_trial_uses_the_removed_site_and_purge_finds_those_that_hold_it(equipped):
    here(api.compare, equipped, sites="site-1", methods="finetune", seeds=[0, 1], retrains=0)
    here(api.unlearn, equipped, site="site-1", method="finetune")
    arguments = {"methods": ["finetune", "upga"], "seeds": [0, 1], "retrains": 0}
    assert {row.status for row in here(api.compare, equipped, sites="site-1", **arguments)[0].rows} == {
        "done"
    }
    current = model_bytes(equipped)
    comparison, grid = here(api.compare, equipped, sites="site-2", **arguments)
    assert [e.kind for e in grid.exchanges if e.site == "site-1"] == ["query"]
    assert comparison.rows[-1].status == "skipped" and model_bytes(equipped) == current

    # Both seeds start from the current model, which no training could stand in for.
    assert comparison.rows[0].spread["macro_f1"] == 0 and not (equipped / "requests/0001/origins").exists()
    assert len(set(map(model_bytes, equipped.glob("requests/0001/trials/*")))) == 2

    listed = {
        each.path.relative_to(equipped).as_posix()
        for each in api.status(equipped).leftovers
        if each.kind == "model"
    }
    assert listed == {f"origin/{name}" for name in ("model.safetensors", "history", "origins", "trials")}
    with mock.patch("iff_fcu_app.data.site_purge._clean"):  # other tests share the cache
        api.purge(equipped)
    assert {path.name for path in (equipped / "origin").iterdir()} == {"result.json", "rounds.jsonl"}
    assert here(api.compare, equipped, sites="site-2", **arguments)[0] == comparison
    with pytest.raises(api.InputError, match="purged"):
        api.compare(equipped, sites="site-1")


def test_another_seed_makes_no_copy_of_an_imported_checkpoint(origin, tmp_path):
    do("train", run := tmp_path / "run", f"model.checkpoint={origin}/model.safetensors")
    comparison, _ = here(api.compare, run, sites="site-1", methods="finetune", seeds=[1], retrains=0)
    assert comparison.rows[-1].status == "done" and not list(run.rglob("origins"))


def test_a_changed_built_in_method_is_tried_again(compared, tmp_path, monkeypatch):
    run = shutil.copytree(compared[0], tmp_path / "run")
    monkeypatch.setattr(registry, "built_in_digest", lambda: "another")
    assert trained_by(here(api.compare, run, sites="site-2", methods="scratch")[1])


def test_a_sweep_gives_the_papers_ablations_and_shares_what_it_can(compared, tmp_path):
    run = shutil.copytree(compared[0], tmp_path / "run")
    sweep, grid = here(api.sweep, run, sites="site-2")
    assert [row.varied for row in sweep.rows[2:]] == [
        *({"unlearn.alpha": alpha} for alpha in (0.2, 0.5, 0.7, 2)),
        *({"unlearn.p-mixup": p} for p in (0.25, 0.5, 0.75, 1)),
    ]
    # The defaults are in both lists, and `compare` has tried them already.
    assert sum(e.client == "IffFcuClient" for e in grid.exchanges) == 6
    assert sweep.rows[2].seconds == sweep.rows[7].seconds == compared[1].rows[3].seconds
    assert len({model_bytes(trial) for trial in run.glob("origin/trials/iff-fcu-*")}) == 7
    assert (run / "tables/compare.csv").exists() and sweep.files[0].name == "sweep-alpha-p-mixup.csv"


def test_several_lists_make_a_grid_of_what_each_method_reads(equipped):
    vary = ["recover.rounds = 0, 1,", "options.puf.rate=[0.5,.5,1]"]
    sweep, _ = here(api.sweep, equipped, sites="site-2", methods=["puf", "finetune"], vary=vary, retrains=0)
    assert [(row.model, *row.varied.values()) for row in sweep.rows[1:]] == [
        *(("puf", rounds, rate) for rounds in (0, 1) for rate in (0.5, 1)),
        ("finetune", 0),
        ("finetune", 1),
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["compare", "--site", "site-9"], "Unknown site 'site-9'"),
        (["compare", "--set", "unlearn.site="], "with --site. Choose from: site-1"),
        (["compare", "--method", "FedEraser"], "Did you mean 'federaser'"),
        (["compare", "--seed", "-1"], "compare.seeds"),
        (["compare", "--retrains", "31"], "at most 30"),
        (["compare", "--set", "seed=1"], "cannot change"),
        (["compare", "--set", "options.mode.momentum=2"], "options.mode.momentum = 2"),
        (["compare", "--set", "unlearn.public-path=run"], "holds 0 JPEG"),
        (["sweep", "--vary", "unlearn.alpha"], "Write key=a,b,c"),
        (["sweep", "--vary", "unlearn.alpha=0.2,much"], "'much' is not valid"),
        (["sweep", "--vary", "unlearn.alfa=1,2"], "Did you mean 'unlearn.alpha'"),
        (["sweep", "--vary", "alpha=1,2"], "Unknown setting 'alpha'"),
        (["sweep", "--vary", "train.rounds=1,2"], "train.rounds cannot vary"),
        (["sweep", "--vary", "seed=1,2"], "repeat --seed"),
        (["sweep", "--vary", "options.puf.rate=1,2"], "changes nothing in iff-fcu"),
        (["sweep", "--method", "puf"], "ablations are of iff-fcu"),
        (["sweep", "--method", "fcu", "--vary", "unlearn.alpha=1,2"], "unlearn.alpha changes nothing in fcu"),
        (["sweep", "--method", "retrain", "--vary", "recover.rounds=1,2"], "changes nothing in retrain"),
        (["sweep", "--method", "puf", "--vary", "options.puff.rate=1,2"], "Did you mean 'puf'"),
        (["sweep", "--method", "fukd", "--vary", "options.fukd.epochs=1,2"], "needs public images"),
        (["sweep", "--vary", "unlearn.steps=" + ",".join(map(str, range(1, 2002)))], "limit of 2,000"),
    ],
)
def test_bad_input_is_refused_before_any_work(command, trained, arguments, words):
    before = snapshot(trained)
    status, out, err = command(arguments[0], trained, *arguments[1:])
    assert (status, out) == (2, "") and words in err, err
    assert snapshot(trained) == before and not RunFolder(trained).tables.exists()


def test_users_text_stays_text_in_every_table():
    text = "=1+1|\\input{x}_%\n<b>"
    row = MeanRow(
        model="my_file:Mine",
        role="candidate",
        varied={"options.mine.text": text},
        note=text,
        runs=1,
        spread={},
        verdicts={},
    )
    comparison = Comparison(name="sweep", sites=[text], seeds=[0], retrains=0, rows=[row], trials=[])
    (record,) = csv.DictReader(export.as_csv(comparison).splitlines(keepends=True))
    assert record["options.mine.text"] == record["note"] == f"'{text}"
    assert r"| my\_file:Mine | =1+1\|\\input{x}\_% \<b\> | - |" in export.as_markdown(comparison)
    body = [line for line in export.as_latex(comparison).splitlines() if not line.startswith("% ")]
    assert body[0].startswith(r"\begin{tabular}") and len(body) == 7
    assert body[4].startswith(
        r"my\_file:Mine & =1+1\textbar{}\textbackslash{}input\{x\}\_\% \textless{}b\textgreater{} & - &"
    )

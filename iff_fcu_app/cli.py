"""Defines the `iff-fcu` command. Each subcommand calls its function in `api`, and prints the result."""

import csv
import errno
import json
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from iff_fcu_app import __version__, api
from iff_fcu_app.core.config_io import PRESETS
from iff_fcu_app.core.errors import abridged, printable
from iff_fcu_app.core.registry import METHODS
from iff_fcu_app.core.store.chain import PUBLIC_KEY
from iff_fcu_app.jobs import prediction_table
from iff_fcu_app.jobs.planning.folders import is_site_folder, run_folder
from iff_fcu_app.jobs.planning.plan import DEFAULT_PRESET
from iff_fcu_app.report.evaluation_page import evaluation_tables
from iff_fcu_app.report.export import as_cell, as_terminal
from iff_fcu_app.report.inspection import findings, inspection_page
from iff_fcu_app.report.terminal import audit_page, closing_table, locations, purge_warning, status_page

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Conf = Annotated[str, typer.Argument(help=f"A preset ({', '.join(PRESETS)}) or a TOML file.")]
Run = Annotated[str, typer.Argument(help="A run folder.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.rounds=3. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Insist = Annotated[
    bool,
    typer.Option("--insist", help="Take the new model even if its validation score has collapsed."),
]
Hold = Annotated[bool, typer.Option("--hold", help="Keep the current model until `iff-fcu approve`.")]
Received = Annotated[
    str | None, typer.Option(metavar="YYYY-MM-DD", help="The day on which the request was received.")
]
RetrainBy = Annotated[
    str | None,
    typer.Option(metavar="YYYY-MM-DD", help="The day by which an approximate removal is to be retrained."),
]
SiteFolder = Annotated[str, typer.Argument(help="A kit's folder of this site.", show_default=False)]
Sites = Annotated[
    list[str] | None,
    typer.Option("--site", metavar="NAME", help="The site that leaves. Repeat it to try each in turn."),
]
Patients = Annotated[
    list[str] | None,
    typer.Option(
        "--patient",
        metavar="ID",
        help="Only this patient leaves the site. With no --site, write SITE=ID. Repeatable.",
    ),
]
Images = Annotated[
    str | None,
    typer.Option("--images", metavar="FILE", help="Only the images that it lists, one a line, leave."),
]
Classes = Annotated[
    list[str] | None,
    typer.Option(
        "--class",
        metavar="NAME",
        help="This class leaves the site or, with no --site, every site. Repeatable.",
    ),
]
Share = Annotated[
    float | None,
    typer.Option(
        "--share", metavar="0.1", help="This random share leaves the site or, with no --site, every site."
    ),
]
VaryPartition = Annotated[
    bool, typer.Option("--vary-partition", help="Have each --seed draw the sites and the splits anew.")
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="FILE.py:FUNCTION", help="Your own metric, as a column. Repeatable."),
]
Name = Annotated[str | None, typer.Option("--name", metavar="NAME", help="The name of the table's files.")]
Seeds = Annotated[
    list[int] | None,
    typer.Option(
        "--seed", metavar="N", help="Repeatable. Each seed but the run's own trains another Origin."
    ),
]
Retrains = Annotated[
    int | None, typer.Option(metavar="N", help="Models to retrain without the site, as the noise floor.")
]
Connection = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Send the job to the real sites of this Flower connection."),
]
METHOD_HELP = f"One of {', '.join(METHODS)}, or your own as FILE.py:CLASS."
BAD_PATH = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train a medical-image model across sites with Flower, and remove a site's influence from it."""


@app.command()
def run(
    conf: Conf = DEFAULT_PRESET,
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="The run folder. By default a new one under runs/.")
    ] = None,
    insist: Insist = False,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train, unlearn one site, recover, audit and report."""
    if insist:
        overrides = [*(overrides or ()), "train.insist=true", "unlearn.insist=true"]
    summary = api.run(conf, out=out, connection=connection, overrides=overrides or [])
    _print(summary, closing_table(summary), as_json)


@app.command()
def inspect(
    conf: Conf = DEFAULT_PRESET,
    out: Annotated[
        str | None,
        typer.Option(metavar="FILE.png", help="The contact sheet. By default it lies in the cache."),
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show the data as training will see it, and warn of what is wrong. A real site names its own folder."""
    found = api.inspect(conf, out=out, overrides=overrides or ())
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        Console().print(inspection_page(found))
        print(findings(found), flush=True)
    if found.refusal:
        raise api.InputError(found.refusal)


@app.command()
def train(
    out: Annotated[str, typer.Option(metavar="RUN", help="The run folder.")],
    conf: Conf = DEFAULT_PRESET,
    insist: Insist = False,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train on all sites. The same command resumes an interrupted run."""
    summary = api.train(conf, out=out, insist=insist, connection=connection, overrides=overrides or ())
    _print(summary, closing_table(summary), as_json)


@app.command()
def unlearn(
    run: Run,
    site: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The site that leaves. Repeat it for several at once."),
    ] = None,
    patients: Patients = None,
    images: Images = None,
    classes: Classes = None,
    requests: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Serve a table of requests: site, patient, reference and received."
        ),
    ] = None,
    filed: Annotated[
        bool, typer.Option("--filed", help="Serve the requests that the sites have filed.")
    ] = False,
    request: Annotated[
        int | None, typer.Option(metavar="N", help="Retrain, so that this served request becomes exact.")
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"{METHOD_HELP} By default the run's own."),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Your own reference for the request, for its record.")
    ] = None,
    received: Received = None,
    retrain_by: RetrainBy = None,
    insist: Insist = False,
    hold: Hold = False,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Remove the influence of sites, patients, images or classes, and replace the run's current model."""
    summary = api.unlearn(
        run,
        site=site or (),
        patients=patients or None,
        images=images,
        classes=classes or None,
        requests=requests,
        filed=filed,
        request=request,
        method=method,
        reference=reference,
        received=received,
        retrain_by=retrain_by,
        insist=insist,
        hold=hold,
        connection=connection,
        overrides=overrides or (),
    )
    _print(summary, closing_table(summary), as_json)


@app.command()
def train_more(
    run: Run,
    to_round: Annotated[
        int | None, typer.Option(metavar="N", help="The rounds of training in all, with those so far.")
    ] = None,
    accept_new_data: Annotated[
        bool, typer.Option("--accept-new-data", help="Take in new sites and images, and record them.")
    ] = False,
    insist: Insist = False,
    hold: Hold = False,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train the current model further, without what has been removed."""
    summary = api.train_more(
        run,
        to_round=to_round,
        accept_new_data=accept_new_data,
        insist=insist,
        hold=hold,
        connection=connection,
        overrides=overrides or (),
    )
    _print(summary, closing_table(summary), as_json)


@app.command()
def approve(run: Run, insist: Insist = False, overrides: Overrides = None, as_json: Json = False) -> None:
    """Make the model that is held the current one."""
    summary = api.approve(run, insist=insist, overrides=overrides or ())
    _print(summary, closing_table(summary), as_json)


@app.command()
def rollback(
    run: Run,
    to_round: Annotated[
        int | None, typer.Option(metavar="N", help="The round to go back to. By default one training back.")
    ] = None,
    request: Annotated[
        int | None, typer.Option(metavar="N", help="Withdraw this request, which has not been served.")
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Go back to an earlier model, but never to one that holds removed data."""
    summary = api.rollback(run, to_round=to_round, request=request, overrides=overrides or ())
    _print(summary, status_page(summary), as_json)


@app.command()
def upgrade(
    run: Run, connection: Connection = None, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Bring a run folder of format 1 to today's format, before its data changes."""
    summary = api.upgrade(run, connection=connection, overrides=overrides or ())
    _print(summary, status_page(summary), as_json)


@app.command()
def audit(
    run: Run,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="A removed site or part. By default the latest.")
    ] = None,
    retrains: Retrains = None,
    rounds: Annotated[
        int | None, typer.Option(metavar="N", help="Check again after this many further rounds.")
    ] = None,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Search the current model for what a request removed, and give a verdict."""
    summary = api.audit(
        run, site=site, retrains=retrains, rounds=rounds, connection=connection, overrides=overrides or ()
    )
    _print(summary, audit_page(summary), as_json)


@app.command()
def compare(
    run: Run,
    sites: Sites = None,
    patients: Patients = None,
    images: Images = None,
    classes: Classes = None,
    share: Share = None,
    methods: Annotated[
        list[str] | None,
        typer.Option("--method", metavar="NAME", help=f"{METHOD_HELP} Repeatable. By default all."),
    ] = None,
    seeds: Seeds = None,
    vary_partition: VaryPartition = False,
    metrics: Metrics = None,
    name: Name = None,
    retrains: Retrains = None,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Try methods side by side. The current model stays as it is."""
    comparison = api.compare(
        run,
        sites=sites or (),
        methods=methods or (),
        seeds=seeds or (),
        patients=patients or None,
        images=images,
        classes=classes or None,
        share=share,
        vary_partition=vary_partition,
        metrics=metrics or (),
        name=name,
        retrains=retrains,
        connection=connection,
        overrides=overrides or (),
    )
    print(comparison.model_dump_json(indent=2) if as_json else as_terminal(comparison))


@app.command()
def sweep(
    run: Run,
    sites: Sites = None,
    patients: Patients = None,
    images: Images = None,
    classes: Classes = None,
    share: Share = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B,C",
            help="A setting and its values. Several make a grid. By default the paper's ablations.",
        ),
    ] = None,
    methods: Annotated[
        list[str] | None,
        typer.Option("--method", metavar="NAME", help="Repeatable. By default the run's own."),
    ] = None,
    seeds: Seeds = None,
    vary_partition: VaryPartition = False,
    metrics: Metrics = None,
    name: Name = None,
    retrains: Retrains = None,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Try a method's settings side by side. The current model stays as it is."""
    comparison = api.sweep(
        run,
        sites=sites or (),
        vary=vary or (),
        methods=methods or (),
        seeds=seeds or (),
        patients=patients or None,
        images=images,
        classes=classes or None,
        share=share,
        vary_partition=vary_partition,
        metrics=metrics or (),
        name=name,
        retrains=retrains,
        connection=connection,
        overrides=overrides or (),
    )
    print(comparison.model_dump_json(indent=2) if as_json else as_terminal(comparison))


@app.command()
def report(
    run: Run,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="By default RUN/report.html.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write the run's report, as one HTML file."""
    path = api.report(run, out=out, overrides=overrides or ())
    if as_json:
        summary = api.status(run).model_copy(update={"report": path})
        print(summary.model_dump_json(indent=2))
    else:
        print(path)


@app.command()
def purge(
    run: Annotated[
        str, typer.Argument(help="A run folder, or a real site's own folder.", show_default=False)
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    leave: Annotated[
        bool, typer.Option("--leave", help="At a site: delete all that it keeps of its runs, for good.")
    ] = False,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Delete all that still holds removed data, here and at the sites. The current model stays."""
    if is_site_folder(run):
        if leave:  # the cache alone can be made again
            _confirm(
                "Without its assignments and its cached images, the site can take no further part in its "
                "runs.",
                yes,
            )
        receipt = api.purge_site(run, leave=leave)
        text = f"{receipt.site} has deleted {receipt.images:,} cached images ({decimal(receipt.bytes)})."
        print(receipt.model_dump_json(indent=2) if as_json else text)
        return
    if leave:
        raise api.InputError(
            "--leave is for a site's own folder. To remove a site from a run, use `iff-fcu unlearn`."
        )
    before = api.status(run, overrides=overrides or ())
    if before.forgotten and any(stale_file.kind != "checkpoint" for stale_file in before.leftovers):
        _confirm(purge_warning(before), yes)
    summary = api.purge(run, connection=connection, overrides=overrides or ())
    _print(summary, status_page(summary), as_json, show_stale_files=True)


@app.command()
def certificate(
    run: Run,
    request: Annotated[int, typer.Option(metavar="N", help="The request's number, as `status` shows it.")],
    out: Annotated[str, typer.Option(metavar="FILE.html", help="The page to write.")],
    reference: Annotated[
        str | None, typer.Option(metavar="TEXT", help="One of several requests that were served together.")
    ] = None,
    received: Received = None,
    retrain_by: RetrainBy = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write the signed page that tells a hospital or a patient whether their data is gone."""
    path = api.certificate(
        run,
        request=request,
        out=out,
        reference=reference,
        received=received,
        retrain_by=retrain_by,
        overrides=overrides or (),
    )
    public_key = run_folder(run).path / PUBLIC_KEY
    if as_json:
        print(json.dumps({"certificate": str(path), "public_key": str(public_key)}, indent=2))
    else:
        print(f"Certificate: {path}\nAnyone can check it with the public key in {public_key}.")


@app.command()
def predict(
    run: Run,
    paths: Annotated[list[str], typer.Argument(help="Image files or folders.", show_default=False)],
    out: Annotated[str | None, typer.Option(metavar="FOLDER", help="Where to write masks or boxes.")] = None,
    overlays: Annotated[
        bool, typer.Option("--overlays", help="Also draw them on the images, there.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Give the current model's answers for images, as CSV."""
    predictions = api.predict(run, paths, out=out, overlays=overlays, overrides=overrides or ())
    if as_json:
        entries = [prediction.model_dump(exclude_none=True) for prediction in predictions]
        print(json.dumps({"predictions": entries}, indent=2, default=str))
    else:
        prediction_table.write_csv(predictions, sys.stdout)


@app.command()
def evaluate(
    run: Run,
    table: Annotated[
        str | None,
        typer.Argument(help="A table or a folder of outside images. By default the sites' test images."),
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Score its subgroups. Cut numbers as in age=40,60. Repeatable."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="The page. By default it lies in the run folder.")
    ] = None,
    connection: Connection = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Score the current model, as by AUROC, Dice or mAP, with intervals."""
    result = api.evaluate(run, table, by=by or (), out=out, connection=connection, overrides=overrides or ())
    if as_json:
        print(result.model_dump_json(indent=2))
        return
    Console().print(evaluation_tables(result))
    print(f"Page: {result.page}")


@app.command()
def export(
    run: Run,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    to: Annotated[str, typer.Option(metavar="TEXT", help="Who gets the file, for the record.")] = "",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write the current model in ONNX, with a model card, and put the export on record."""
    record = api.export(run, out=out, to=to, overrides=overrides or ())
    text = (
        f"Export {record.number}, of version {record.version}. In onnxruntime, its probabilities are within "
        f"{record.difference:.0e} of those of `predict`.\nModel: {record.path}\nCard: {record.card}"
    )
    print(record.model_dump_json(indent=2) if as_json else text)


@app.command()
def recall(
    run: Run,
    export: Annotated[int, typer.Option(metavar="N", help="The export's number, as `status` shows it.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Record that an exported model has been deleted, with all its copies."""
    summary = api.recall(run, export=export, overrides=overrides or ())
    _print(summary, status_page(summary), as_json)


@app.command()
def status(run: Run, overrides: Overrides = None, as_json: Json = False) -> None:
    """Show what has happened in a run folder."""
    summary = api.status(run, overrides=overrides or ())
    _print(summary, status_page(summary), as_json, show_stale_files=True)


@app.command()
def partition(run: Run, overrides: Overrides = None, as_json: Json = False) -> None:
    """List each image of a simulation with its site, its split and whether it is removed, as CSV."""
    images = api.partition(run, overrides=overrides or ())
    if as_json:
        print(json.dumps({"images": [image.model_dump() for image in images]}, indent=2))
        return
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "site", "split", "removed"])
    for image in images:
        writer.writerow([as_cell(image.path), as_cell(image.site), image.split, str(image.removed).lower()])


@app.command()
def verify(
    run: Annotated[str, typer.Argument(help="A run folder, or a certificate.", show_default=False)],
    key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The public key that must have signed.")
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check a run's chain of records with its models, or a certificate's signature."""
    result = api.verify(run, key=key, overrides=overrides or ())
    print(result.model_dump_json(indent=2) if as_json else _describe_verification(result))
    if not result.verified:
        raise typer.Exit(1)


@app.command()
def kit(
    out: Annotated[
        str, typer.Argument(help="A new folder for the kit, or the kit to change.", show_default=False)
    ],
    host: Annotated[str, typer.Option(help="The name or address by which the sites reach the server.")] = "",
    sites: Annotated[
        list[str] | None, typer.Option("--site", metavar="NAME", help="Repeat it for each site.")
    ] = None,
    add: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Add a site to the kit. Repeatable.")
    ] = None,
    revoke: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Shut a site's key out. Repeatable.")
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option("--key", metavar="NAME=FILE", help="A site's own public key. Repeatable."),
    ] = None,
    port: Annotated[int, typer.Option(help="The port that the sites connect to.")] = 8443,
    control_port: Annotated[int, typer.Option(help="The SuperLink's port, on loopback.")] = 8000,
    connection: Annotated[
        str, typer.Option(metavar="NAME", help="The name for --connection.")
    ] = "consortium",
) -> None:
    """Write a starter kit for real machines: a folder for the server, and one for each site."""
    key_files = _parse_keys(keys or ())
    folders = api.kit(
        out,
        host=host,
        sites=sites or (),
        add=add or (),
        revoke=revoke or (),
        keys=key_files,
        port=port,
        control_port=control_port,
        connection=connection,
    )
    if revoke:
        print(
            f"Revoked: {abridged(revoke, 30)}. That removes nothing from a model, as `iff-fcu unlearn` does."
        )
    if not folders:
        return
    print("Give each site its folder, and no other. There it sets data-path in node.toml, and runs start.sh.")
    for name, folder in folders.items():
        remark = "" if (folder / "site.key").exists() else " (it adds its own site.key)"
        print(f"  {name}: {folder}{remark}")
    if add:
        print("A running server follows its server.toml at once. To let the new sites join a run:")
        print("  iff-fcu train-more RUN --accept-new-data --to-round N")
        return
    kit_folder = next(iter(folders.values())).parents[1]  # a site's folder is KIT/sites/NAME
    print(f"On {host}, open port {port}, and run {kit_folder / 'server' / 'start.sh'}.")
    print(f"Then, on that machine: iff-fcu train CONF --out RUN --connection {connection}")


@app.command()
def server(folder: Annotated[str, typer.Argument(help="A kit's server folder.", show_default=False)]) -> None:
    """Run a deployment's server, until it is stopped."""
    api.server(folder)


@app.command()
def site(folder: SiteFolder) -> None:
    """Run one site of a deployment, until it is stopped."""
    api.site(folder)


@app.command()
def request(
    folder: SiteFolder,
    patients: Annotated[
        list[str], typer.Option("--patient", metavar="ID", help="Who is to be erased. Repeatable.")
    ],
    reference: Annotated[
        str, typer.Option(metavar="TEXT", help="Your own reference, which the operator sees.")
    ] = "",
    received: Received = None,
    as_json: Json = False,
) -> None:
    """File a request on a site's own machine, so that the patient's ID stays there."""
    ticket = api.request(folder, patients=patients, reference=reference, received=received)
    text = (
        f"Filed as '{ticket.reference}', received on {ticket.received}. Nothing is erased until the operator "
        "runs `iff-fcu unlearn RUN --filed`, so let the operator know."
    )
    print(ticket.model_dump_json(indent=2) if as_json else printable(text))


def _confirm(warning: str, yes: bool) -> None:
    """Show a `warning` of what is to be deleted, and raise an InputError unless the user agrees."""
    print(warning, file=sys.stderr)
    if not yes:
        print("Delete them? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise api.InputError("Nothing was deleted. Answer y, or add --yes.")


def _parse_keys(options: Sequence[str]) -> dict[str, str]:
    """Return the file in each NAME=FILE of `--key`, by the site's name."""
    files: dict[str, str] = {}
    for option in options:
        name, _, file = option.partition("=")
        if not file or name in files:
            raise api.InputError("Give each site's own key once, as in --key Graz=graz.pub.")
        files[name] = file
    return files


def _print(summary: api.Summary, page: RenderableType, as_json: bool, show_stale_files: bool = False) -> None:
    """Print the `summary` as JSON, or else print the `page` and the paths of the run's files."""
    if as_json:
        print(summary.model_dump_json(indent=2))
        return
    Console().print(Group(page, Text()))
    print(locations(summary, show_stale_files))


def _describe_verification(result: api.Verification) -> str:
    if not result.verified:
        return f"Not verified. {result.failure}"
    if not result.model:
        return f"Verified. The certificate is unchanged, and was signed by the key {result.keys[0]}."
    lines = ["Verified."]
    if result.links:
        lines = [
            f"Verified. Every record and model is as the chain of {result.links:,} links has it.",
            f"Signed by: {', '.join(result.keys)}",
            f"Last link: SHA-256 {result.last_link}",
        ]
    if result.sums:
        how = "bit for bit" if result.identical else "up to the rounding of another CPU"
        lines.append(f"The sums of these sites give the current model, {how}:")
        lines += [f"  {site}: SHA-256 {digest}" for site, digest in result.sums.items()]
    lines.append(f"model.safetensors: SHA-256 {result.model}")
    if result.removed and result.sums:
        fate = "are still stored. `iff-fcu purge` deletes them" if result.removed_sums else "are deleted"
        lines.append(f"Removed: {abridged(result.removed, 30)}. The removed sums {fate}.")
    lines += result.limits
    return printable("\n".join(lines))


def _stop(number: int, frame: object) -> None:
    """Handle a signal by unwinding the stack, so that Flower's processes are gone before this one is."""
    raise SystemExit(128 + number)


def main() -> None:
    """Run the command, and exit with 2 for bad input, 1 for a failed job, or 128 + N after signal N."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # an ignored signal stays ignored, as under nohup
            signal.signal(number, _stop)
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        app()
    except api.IffFcuError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, api.InputError) else 1)
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if error.errno in BAD_PATH else 1)

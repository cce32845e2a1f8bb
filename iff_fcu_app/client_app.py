"""Flower's entry point at a site: hands each message to the NumPyClient that it names."""

import logging
import os
from functools import lru_cache, partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from iff_fcu_app.config import DataSettings, SiteSettings
from iff_fcu_app.core import events
from iff_fcu_app.core.messages import DIVERGED, MODEL, REFUSED, Reply, pack_failure, pack_reply, unpack_call
from iff_fcu_app.core.user_code import folder_of, look_in, where_in_user_code
from iff_fcu_app.errors import DivergedError, IffFcuError, InputError
from iff_fcu_app.roster import Roster

if TYPE_CHECKING:
    from iff_fcu_app.data.sites import PreparedSites

app = ClientApp()


def answer(message: Message, context: Context) -> Message:
    try:
        return pack_reply(_call_client(message, context), message)
    except IffFcuError as error:
        return pack_failure(
            str(error), message, {InputError: REFUSED, DivergedError: DIVERGED}.get(type(error), 0)
        )
    except Exception as error:
        logging.getLogger("flwr").exception("A client failed")
        return pack_failure(f"{type(error).__name__}{where_in_user_code(error)}: {error}", message)


for register in (app.query, app.train, app.evaluate):
    register()(answer)


def _call_client(message: Message, context: Context) -> Reply:
    briefing, config, arrays = unpack_call(message)
    sites = _simulated_sites(context.run_id, briefing.settings.data, briefing.settings.sites, briefing.roster)
    name = sites.name_of(context)
    own = briefing.part or name
    open_site = partial(sites.open, own) if own in sites.prepared.records else None
    for users in (briefing.settings.unlearn.method, briefing.settings.train.strategy):
        look_in(folder_of(users))
    module, _, kind = briefing.client.partition(":")  # which may be no identifier, as in my-method
    client = attrgetter(kind)(import_module(module))(name, sites.prepared.names, open_site, briefing, arrays)
    if message.metadata.message_type == "query":
        return Reply(client.get_properties(config))
    names = sorted(arrays[MODEL])
    parameters = [arrays[MODEL][name] for name in names]
    if message.metadata.message_type == "evaluate":
        _, examples, metrics = client.evaluate(parameters, config)
        return Reply(metrics, examples)
    parameters, examples, metrics = client.fit(parameters, config)
    return Reply(metrics, examples, dict(zip(names, parameters, strict=True)))


class _SimulatedSites:
    def __init__(self, prepared: "PreparedSites") -> None:
        self.prepared = prepared
        self.open = lru_cache(maxsize=128)(prepared.open)  # each holds a file open

    def name_of(self, context: Context) -> str:
        nodes, count = context.node_config.get("num-partitions"), len(self.prepared.names)
        if nodes != count:
            raise InputError(
                f"Flower has {nodes or 'no'} simulated nodes, but there are {count} sites. "
                f'Pass --federation-config "num-supernodes={count} client-resources-num-cpus=1" to flwr run.'
            )
        return self.prepared.names[int(context.node_config["partition-id"])]


@lru_cache(maxsize=1)
def _simulated_sites(
    run_id: int, data: DataSettings, sites: SiteSettings, roster: Roster | None
) -> _SimulatedSites:
    """A Ray worker serves many messages, and finds the sites for the first only."""
    # Imported late, because Flower also loads this module in the server's process.
    from iff_fcu_app.data.sites import PREPARED_VARIABLE, PreparedSites

    if path := os.environ.get(PREPARED_VARIABLE):  # the launcher has done the work
        prepared = PreparedSites.model_validate_json(Path(path).read_bytes())
        if prepared.parts == (roster.parts if roster else ()):
            return _SimulatedSites(prepared)

    from iff_fcu_app.data.preparation import prepare_sites

    prepared, notes = prepare_sites(data, sites, roster, lambda *_: None)
    for note in () if path else notes:
        events.note(note)
    return _SimulatedSites(prepared)

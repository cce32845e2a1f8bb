"""Flower's entry point at a site: hands each message to the NumPyClient that it names."""

import logging
from functools import lru_cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from iff_fcu_app.config import DataSettings, Settings, SiteSettings
from iff_fcu_app.core.messages import MODEL, Reply, pack_failure, pack_reply, unpack_call
from iff_fcu_app.errors import IffFcuError, InputError

if TYPE_CHECKING:
    from iff_fcu_app.data.sites import SimulatedSites

app = ClientApp()


def answer(message: Message, context: Context) -> Message:
    try:
        return pack_reply(_call_client(message, context), message)
    except IffFcuError as error:
        return pack_failure(str(error), message)
    except Exception as error:
        logging.getLogger("flwr").exception("A client failed")
        return pack_failure(f"{type(error).__name__}: {error}", message)


for register in (app.query, app.train, app.evaluate):
    register()(answer)


def _call_client(message: Message, context: Context) -> Reply:
    briefing, config, arrays = unpack_call(message)
    settings = briefing.settings
    name = _site_name(settings, context)
    client = resolve_name(briefing.client)(
        name, lambda: _simulated_sites(settings.data, settings.sites).open(name), briefing, arrays
    )
    if message.metadata.message_type == "query":
        return Reply(client.get_properties(config))
    names = sorted(arrays[MODEL])
    parameters = [arrays[MODEL][name] for name in names]
    if message.metadata.message_type == "evaluate":
        _, examples, metrics = client.evaluate(parameters, config)
        return Reply(metrics, examples)
    parameters, examples, metrics = client.fit(parameters, config)
    return Reply(metrics, examples, dict(zip(names, parameters, strict=True)))


def _site_name(settings: Settings, context: Context) -> str:
    if context.node_config.get("num-partitions") != settings.sites.count:
        raise InputError(f"This node is not one of {settings.sites.count} simulated sites (sites.count).")
    return settings.sites.names[int(context.node_config["partition-id"])]


@lru_cache(maxsize=1)
def _simulated_sites(data: DataSettings, sites: SiteSettings) -> "SimulatedSites":
    """A Ray worker serves many messages, and reads the table for the first only."""
    # Imported late, because Flower also loads this module in the server's process.
    from iff_fcu_app.data.sites import SimulatedSites

    return SimulatedSites(data, sites)

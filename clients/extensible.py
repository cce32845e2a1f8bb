"""What a user's client can keep at its site, and return to the server beside a model."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from clients import site_state
from clients.site import SiteClient
from iff_fcu_app.core.errors import InputError
from iff_fcu_app.core.messages import Reply, Scalars
from iff_fcu_app.core.weights import Weights


class ExtensibleClient(SiteClient):
    """The base of the clients that users extend. docs/extending.md describes its public members.

    Attributes:
        site_state: A dictionary that this site gets back in its next call, until the model is finished.
        to_server: A dictionary of numbers and arrays that goes to the server with the reply.
    """

    site_state: dict[str, Any]
    to_server: dict[str, Any]

    @cached_property
    def config(self) -> Scalars:
        """The values that the server has sent with this call."""
        return self._config

    def _answer(self, kind: str, config: Scalars, state: bytes) -> Reply:
        """Answer as every client does, with `site_state` from `state`, and with `to_server` added."""
        self.site_state = site_state.decrypt(state, self.site.secret) if state else {}
        self.to_server = {}
        reply = super()._answer(kind, config, state)
        metrics: Scalars = {}
        results: Weights = {}
        for name, value in (reply.metrics | self.to_server).items():
            if isinstance(value, Tensor):
                value = value.detach().cpu().numpy()
            if isinstance(value, np.ndarray) and value.ndim:
                results[name] = value
                continue
            value = value.item() if isinstance(value, np.ndarray | np.generic) else value
            if not isinstance(value, bool | bytes | float | int | str):
                raise InputError(f"Its client returns '{name}', which must be a number, a text or an array.")
            metrics[name] = value
        if state or self.site_state:
            state = site_state.encrypt(self.site_state, self.site.secret)
        return replace(reply, metrics=metrics, results=results, state=state)

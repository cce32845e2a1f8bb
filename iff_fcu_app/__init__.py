"""Federated client unlearning for medical images.

The public Python interface is `iff_fcu_app.api`, which has the commands as functions, and
`iff_fcu_app.extend`, which has the base classes for methods of your own. Every other module is internal.
The modules beside those two are entry points: `cli` for the command, `server_app` and `client_app` for
Flower, and `simulation` for the process that runs Ray.

A package imports only from those on its left:

    core < ml < data < audit < strategies, clients < report < jobs < runtime < entry points
"""

__version__ = "0.1.0"

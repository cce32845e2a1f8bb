"""Federated client unlearning for medical images. The Python interface is `iff_fcu_app.api`."""

__version__ = "0.1.0"

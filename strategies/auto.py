"""The name `auto`. `iff_fcu_app.jobs.planning.auto_method` puts a method in its place."""

from abc import ABC

from strategies.method import Method


class Auto(Method, ABC):
    needs = ()
    chooses_method = True
    settings_read = ("unlearn.", "recover.", "options.ledger.")
    settings_ignored = ("unlearn.retain-source", "unlearn.public-path", "unlearn.learning-rate")

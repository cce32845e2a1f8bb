"""The placeholder for `--method auto`."""

from abc import ABC

from strategies.method import EVERY_TASK, Method


class Auto(Method, ABC):
    """Stands for the method that `iff_fcu_app.jobs.planning.auto_method` chooses, and never runs itself."""

    tasks = EVERY_TASK
    needs = ()
    chooses_method = True
    suits_frozen_backbone = True
    settings_read = ("unlearn.", "recover.", "options.ledger.")
    settings_ignored = ("unlearn.retain-source", "unlearn.public-path", "unlearn.learning-rate")

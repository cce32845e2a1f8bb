"""The name `auto`. It declares no need, and `iff_fcu_app.choice` puts a method in its place."""

from abc import ABC

from strategies.method import Method


class Auto(Method, ABC):
    needs = ()

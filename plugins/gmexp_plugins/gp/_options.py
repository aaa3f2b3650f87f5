"""Options that came after the first release, whose names an older subclass may use for its own."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, TypeVar

Constructor = TypeVar("Constructor", bound=Callable[..., None])

DEFAULTS = {"bounds": None, "priors": None, "n_restarts_optimizer": 0, "tol": None, "max_iter": 500,
            "n_jobs": None, "alpha": None, "output_covariance": None,
            "output_rank": None}  # fmt: skip


class AddedOptions:
    """Tells these options from a subclass's attributes of the same names.

    A name is the subclass's own if the class defines it, or if the subclass has a constructor
    that does not pass it on to the built-in one.
    """

    bounds = priors = tol = n_jobs = None  # for older pickles, which have none
    n_restarts_optimizer, max_iter = DEFAULTS["n_restarts_optimizer"], DEFAULTS["max_iter"]
    _passed_on: tuple[str, ...] = ()

    def _option(self, name: str) -> Any:
        """The option's value; or its default, where the name is the subclass's own."""
        return getattr(self, name) if self._is_option(name) else DEFAULTS[name]

    def _is_option(self, name: str) -> bool:
        kind = type(self)
        is_taken = name in self._passed_on or _is_built_in(kind.__init__)
        return is_taken and getattr(kind, name) is DEFAULTS[name]


def stores_added_options(init: Constructor) -> Constructor:
    """Decorate a built-in constructor, which then sets those attributes that are options."""
    names = [name for name in signature(init).parameters if name in DEFAULTS]

    @wraps(init)
    def constructor(self: AddedOptions, *args: Any, **given: Any) -> None:
        init(self, *args, **given)
        if not _is_built_in(type(self).__init__):
            self._passed_on = tuple(name for name in names if name in given)
        for name in names:
            if name in given or self._is_option(name):
                vars(self)[name] = given.get(name, DEFAULTS[name])

    return constructor  # type: ignore[return-value]


def _is_built_in(init: Callable[..., None]) -> bool:
    return init.__module__.startswith(f"{__package__}.")

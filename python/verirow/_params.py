"""The base of the classes that hold a request's parameters."""

from typing import TYPE_CHECKING, Any


class Params:
    """Refuses to set a misspelt field. Slots would do that too, but they break `vars`."""

    # A type checker would accept any attribute of a class with this method.
    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name not in self.__dataclass_fields__:
                raise AttributeError(f"{type(self).__name__} has no field `{name}`.")
            super().__setattr__(name, value)

"""Objects whose hyperparameters are declared once, as class attributes, and checked whenever they are set."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from unistep._utils import checks
from unistep._utils.errors import InvalidAttributeError, InvalidTypeError, TracingError

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda target: target


REQUIRED: Any = dataclasses.MISSING
TRACED = "_traced"  # The attribute that marks a copy whose hyperparameters are symbols.
_Self = TypeVar("_Self", bound="Configurable")

# What the frameworks call the same things.
_SPELLINGS = {
    "learning_rate": "lr",
    "betas": "beta_1 and beta_2",
    "epsilon": "eps",
    "alpha": "rho",
    "use_nesterov": "nesterov",
    "max_norm": "clip_norm",
}


class Edits:
    """Counts assignments to the hyperparameters of all objects, so that one comparison shows that there were none."""

    count = 0


@dataclasses.dataclass
class EditHistory:
    """The assignments to one object's hyperparameters since it was built."""

    revision: int = 0  # Counts those that can change the traced formula, rather than a number in it.
    originals: dict[str, Any] = dataclasses.field(default_factory=dict)  # What each name held before the first.


def hyperparameter(
    default: float | None = REQUIRED,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    """Declare a finite number and its range. A default of None lets it be None; with none it is required.

    >>> from unistep.optimizers import Optimizer, hyperparameter
    >>> class Damped(Optimizer):
    ...     damping: float = hyperparameter(0.5, at_least=0, below=1)
    ...
    ...     def update(self, weight, grad, state):
    ...         return weight - self.lr * (1 - self.damping) * grad
    >>> Damped(damping=2)
    Traceback (most recent call last):
    unistep._utils.errors.InvalidValueError: Damped: damping must be at least 0 and below 1, not 2.
    """
    in_range = partial(checks.number, at_least=at_least, above=above, at_most=at_most, below=below)
    if default is None:
        return checked(None, lambda name, value: None if value is None else in_range(name, value))
    return checked(default, in_range)


def checked(default: object, check: checks.Check) -> Any:
    """Declare a hyperparameter that `check(name, value)` validates and converts."""
    return dataclasses.field(default=default, metadata={"check": check})


def choice(*choices: object) -> Any:
    """Declare one of a few values. The first is the default."""
    return checked(choices[0], partial(checks.one_of, choices=choices))


def count(default: int = REQUIRED, *, at_least: int = 0) -> Any:
    """Declare an integer."""
    return checked(default, partial(checks.integer, at_least=at_least))


def suggestion(name: str, known: Collection[str]) -> str:
    """What to write in place of an unknown argument."""
    spelling = _SPELLINGS.get(name, "")
    close = [spelling] if spelling.partition(" ")[0] in known else difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"It has: {', '.join(known) or 'none'}."


@dataclass_transform(eq_default=False)
class Configurable:
    """Gives a subclass its constructor, repr and checks from its annotated class attributes."""

    __hyperparameters__: ClassVar[dict[str, dataclasses.Field[Any]]] = {}  # In the order of the constructor.
    _order: ClassVar[tuple[str, ...]] = ()  # The first arguments, where they are not in the order declared.
    __signature__: ClassVar[inspect.Signature | None]
    _declared_signature: ClassVar[inspect.Signature]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        inherited = cls.__hyperparameters__
        for name, value in vars(cls).copy().items():
            # Without an annotation, a new default or a new field would be ignored.
            if name not in inspect.get_annotations(cls) and (name in inherited or isinstance(value, dataclasses.Field)):
                kind = inherited[name].type if name in inherited else float
                cls.__annotations__ = {**inspect.get_annotations(cls), name: kind}
        declared: Any = dataclasses.dataclass(cls, init=False, eq=False, repr=False)
        fields = {field.name: field for field in dataclasses.fields(declared)}
        for name in fields.keys() & inherited.keys():
            fields[name].metadata = fields[name].metadata or inherited[name].metadata
        names = sorted(dict.fromkeys([*cls._order, *fields]), key=lambda name: bool(fields[name].kw_only))
        cls.__hyperparameters__ = {name: fields[name] for name in names}
        cls._declared_signature = inspect.Signature([_parameter(field) for field in cls.__hyperparameters__.values()])
        cls.__signature__ = cls._declared_signature if cls.__init__ is Configurable.__init__ else None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in kwargs.keys() - self.__hyperparameters__.keys():
            raise InvalidTypeError(self._unknown("argument", name))
        # A subclass's own constructor may have assigned some before calling this one.
        by_keyword = list(self.__hyperparameters__)[len(args) :]
        kwargs = {name: vars(self)[name] for name in by_keyword if name in vars(self)} | kwargs
        try:
            arguments = self._declared_signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidTypeError(f"{type(self).__name__}: {error}.") from None
        arguments.apply_defaults()
        vars(self).update({name: checked_value(self, name, value) for name, value in arguments.arguments.items()})
        self._edit_history = EditHistory()
        self._check_whole()
        self._start()

    def validate(self) -> None:
        """Raise if the hyperparameters do not fit together. Runs on construction and on every change."""

    def _start(self) -> None:
        """Create a subclass's private attributes. It runs once, after the arguments have been checked."""

    def _check_whole(self) -> None:
        """`validate`, and a base class's own checks, which a user's `validate` must not be able to replace."""
        self.validate()

    def __setattr__(self, name: str, value: Any) -> None:
        if TRACED in vars(self):
            raise TracingError(
                f"self.{name} cannot be assigned here, for this code runs only once. Keep it in the state."
            )
        if name.startswith("_") or "_edit_history" not in vars(self):
            object.__setattr__(self, name, value)
        elif name in self.__hyperparameters__:
            self._assign({name: value})
        elif isinstance(attribute := getattr(type(self), name, None), property):
            if attribute.fset is None:
                raise InvalidAttributeError(f"{type(self).__name__}.{name} is read-only.")
            attribute.fset(self, value)
        elif type(self).__init__ is Configurable.__init__ and not hasattr(self, name):
            raise InvalidAttributeError(self._unknown("hyperparameter", name))
        elif name in vars(self):
            self._assign({name: value})
        else:
            self._edit(name, value)

    if not TYPE_CHECKING:  # It would hide misspelt attributes from the type checker.

        def __getattr__(self, name):
            if name.startswith("_") and not name.startswith("__") and "_edit_history" not in vars(self):
                raise InvalidAttributeError(
                    f"{type(self).__name__} was not set up. Its __init__ must call super().__init__(), and it "
                    "needs no @dataclass. If another version of unistep pickled it, build it again."
                )
            return object.__getattribute__(self, name)

    def _assign(self, values: Mapping[str, Any]) -> None:
        declared = self.__hyperparameters__
        for name in values.keys() - {name for name in vars(self) if not name.startswith("_")}:
            raise InvalidAttributeError(self._unknown("hyperparameter", name))
        values = {name: checked_value(self, name, v) if name in declared else v for name, v in values.items()}
        edited: Configurable = replaced(self, values)
        edited._check_whole()
        for name, value in values.items():
            self._edit_history.originals.setdefault(name, getattr(self, name))
            self._edit(name, value)

    def _edit(self, name: str, value: Any) -> None:
        if not (name in self.__hyperparameters__ and type(value) is float and type(getattr(self, name)) is float):
            self._edit_history.revision += 1
        vars(self)[name] = value
        Edits.count += 1

    def _unknown(self, kind: str, name: str) -> str:
        return f"{type(self).__name__} has no {kind} {name!r}. {suggestion(name, self.__hyperparameters__)}"

    def __repr__(self) -> str:
        shown = (
            f"{name}={as_code(getattr(self, name))}"
            for name, field in self.__hyperparameters__.items()
            if not field.kw_only or getattr(self, name) != field.default
        )
        return f"{type(self).__name__}({', '.join(shown)})"


# These are functions, so that users' subclasses inherit no public names but the documented ones.


def fields_of(owner: Configurable) -> Mapping[str, dataclasses.Field[Any]]:
    return owner.__hyperparameters__


def history_of(owner: Any) -> EditHistory:
    """The edit history of a `Configurable` or a `Group`."""
    history: EditHistory = owner._edit_history  # noqa: SLF001
    return history


def assign(owner: Configurable, values: Mapping[str, Any]) -> None:
    """Set several hyperparameters at once: all of them, or none if they do not fit together."""
    owner._assign(values)  # noqa: SLF001


def checked_value(owner: Configurable, name: str, value: Any) -> Any:
    """`value` as the hyperparameter `name` would store it. Raises if it is not valid."""
    field, label = owner.__hyperparameters__[name], f"{type(owner).__name__}: {name}"
    if "check" in field.metadata:
        return field.metadata["check"](label, value)
    if isinstance(field.default, bool):
        return checks.flag(label, value)
    if isinstance(field.default, float):
        return checks.number(label, value)
    # A list could be changed in place, unseen.
    return tuple(value) if isinstance(value, list) else value


def replaced(owner: _Self, values: Mapping[str, Any]) -> _Self:
    """A shallow copy with some attributes replaced, unchecked. It is for reading, never for editing."""
    copy = object.__new__(type(owner))
    vars(copy).update(vars(owner), **values)
    return copy


def float_hyperparameters(owner: Configurable, prefix: str = "") -> dict[str, float]:
    """The hyperparameters that reach a kernel as run-time arguments, by their names with `prefix`."""
    return {prefix + name: value for name in owner.__hyperparameters__ if type(value := getattr(owner, name)) is float}


def as_code(value: object) -> str:
    """A value's repr, or source code for it where the repr is none."""
    if isinstance(value, float) and math.isinf(value):
        return f"float('{value}')"
    return value.__name__ if inspect.isfunction(value) else repr(value)


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = inspect.Parameter.empty if field.default is REQUIRED else field.default
    return inspect.Parameter(field.name, kind, default=default)

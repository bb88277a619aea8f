"""What is measured, and how often."""

import dataclasses
from typing import Any

from jaxdl._util.options import is_int
from jaxdl._util.text import did_you_mean, listing

KINDS = ("parameters", "gradients", "updates", "activations")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measures:
    """What is computed for each array of one kind.

    Attributes:
      histogram: `bins` equal bins from the minimum to the maximum.
      mean, std, mean_magnitude: of the finite values. `std` divides by n, as NumPy's does.
      zeros: the share of the finite values that are exactly 0.
      non_finite: how many values are NaN or infinite.
      units: for activations only, the shares of dead units and of saturated values.
      max_values: a larger array is summarised from about this many of its values, in evenly
        spaced rows. None stands for 2**16 for activations, and 2**20 for the other kinds.
    """

    histogram: bool = True
    bins: int = 20
    mean: bool = True
    std: bool = True
    mean_magnitude: bool = True
    zeros: bool = True
    non_finite: bool = True
    units: bool = True
    max_values: int | None = None

    def __post_init__(self) -> None:
        _check_switches(self)
        _check_count(self, "bins")
        if self.max_values is not None:
            _check_count(self, "max_values")

    @classmethod
    def only(cls, **options: bool | int | None) -> "Measures":
        """All switches off but those given, as in `Measures.only(mean=True)`."""
        chosen: dict[str, Any] = {**dict.fromkeys(_switches(cls), False), **options}
        return cls(**chosen)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StatsConfig:
    """What a report holds. Everything is on by default; what is off is not computed.

    Attributes:
      reporting_frequency: the steps whose number is a multiple of this are reported.
      performance: time, examples, batches and their rates.
      memory: of the process and of each of its devices.
      garbage_collection: Python's collections since the last report.
      learning_rates: from `optax.inject_hyperparams`, or as they are given.
      parameters, gradients, updates, activations: True for all `Measures`, False for none.
      update_ratios: `mean|update| / mean|parameter|` for each parameter.
      sharing: the bytes sent in a parallel run, and the figures of threshold sharing.
    """

    reporting_frequency: int = 10
    performance: bool = True
    memory: bool = True
    garbage_collection: bool = True
    learning_rates: bool = True
    parameters: Measures | bool = True
    gradients: Measures | bool = True
    updates: Measures | bool = True
    activations: Measures | bool = True
    update_ratios: bool = True
    sharing: bool = True

    def __post_init__(self) -> None:
        _check_switches(self)
        _check_count(self, "reporting_frequency")
        for kind in KINDS:
            if not isinstance(given := getattr(self, kind), Measures | bool):
                raise TypeError(
                    f"{kind} must be True, False or such as Measures(bins=50), got {given!r}."
                )


def as_config(config: StatsConfig | None) -> StatsConfig:
    if not isinstance(config, StatsConfig | None):
        raise TypeError(f"config must be a StatsConfig, got {config!r}.")
    return config or StatsConfig()


def measures_for(config: StatsConfig, kind: str) -> Measures:
    """The measures of one kind, with nothing left to defaults."""
    if kind not in KINDS:
        raise ValueError(
            f"kind must be one of {listing(KINDS)}, got {kind!r}.{did_you_mean(kind, KINDS)}"
        )
    given = getattr(config, kind)
    if isinstance(given, bool):
        given = Measures() if given else Measures.only()
    is_activation = kind == "activations"
    return dataclasses.replace(
        given,
        units=given.units and is_activation,
        max_values=given.max_values or (2**16 if is_activation else 2**20),
    )


def measures_anything(measures: Measures) -> bool:
    return any(getattr(measures, name) for name in _switches(Measures))


def _switches(options: Measures | StatsConfig | type[Measures]) -> list[str]:
    return [field.name for field in dataclasses.fields(options) if field.type is bool]


def _check_switches(options: Measures | StatsConfig) -> None:
    for name in _switches(options):
        if not isinstance(value := getattr(options, name), bool):
            raise TypeError(f"{name} is a switch and must be True or False, got {value!r}.")


def _check_count(options: Measures | StatsConfig, name: str) -> None:
    value = getattr(options, name)
    if not is_int(value) or value < 1:
        raise ValueError(f"{name} must be a positive int, got {value!r}.")
    object.__setattr__(options, name, int(value))

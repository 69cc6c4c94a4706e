"""One pass over the samples: checking each, setting some aside, and keeping statistics of the others."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from rabbet.graph import InputError, NDArray, dtypes
from rabbet.runtime.memory.arrays import type_of
from rabbet.runtime.model import Model
from rabbet.runtime.quantizing.converting import Observed
from rabbet.runtime.quantizing.schemes.statistics import Statistics
from rabbet.runtime.quantizing.sites import Site

Sample: TypeAlias = dict[str, NDArray]

FEWEST_SAMPLES = 8
_ONE_IN, _MOST_SET_ASIDE = 4, 32


@dataclass
class Calibration:
    count: int = 0
    """Of all the samples."""
    set_aside: list[Sample] = field(default_factory=list)
    """Those that no range or rounding was fitted to, on which the error is measured."""
    seen: dict[Site, Statistics] = field(default_factory=dict)
    """By the first of the sites that read a tensor."""

    def of(self, site: Site) -> Statistics | None:
        return self.seen.get(site.siblings[0]) if site.siblings and not site.is_inner else None


def calibrate(
    model: Model, samples: Iterable[Mapping[str, Any]], with_covariance: bool, progress: Callable[[int], object]
) -> Calibration:
    """Run an `Observed` network on the samples. `progress` is told how many have been read."""
    network, result, random = model.network, Calibration(), np.random.default_rng(0)
    assert isinstance(network, Observed)

    def observe(number: int, sample: Sample) -> None:
        try:
            outputs = model.run(sample)
        except InputError as error:
            raise InputError(f"sample {number}: {error}") from None
        for name, x in outputs.items():
            if (site := network.watched.get(name)) is not None:
                if site not in result.seen:
                    is_wanted = with_covariance and any(each.depth == each.channels for each in site.siblings)
                    result.seen[site] = Statistics(site.channels, is_wanted)
                result.seen[site].add(x)
            elif dtypes.is_float(x.dtype) and np.isnan(x).any():
                raise InputError(f"sample {number}: the float model's output {name!r} holds NaN; leave that sample out")

    aside: list[tuple[int, Sample]] = []
    for number, given in enumerate(samples):
        progress(number)
        result.count += 1
        sample = _checked(model, number, given)
        if result.count % _ONE_IN:
            observe(number, sample)
        elif len(aside) < _MOST_SET_ASIDE:
            aside.append((number, sample))
        elif (place := random.integers(result.count // _ONE_IN)) < len(aside):
            # Late samples are as likely to be set aside as early ones, as they may be sorted by class.
            observe(*aside.pop(place))
            aside.append((number, sample))
        else:
            observe(number, sample)
    if result.count < FEWEST_SAMPLES:
        raise InputError(
            f"quantising takes at least {FEWEST_SAMPLES} samples, as a quarter are set aside to measure the error, and "
            f"got {result.count}; a hundred real inputs are a good number, and a batch counts as one"
        )
    result.set_aside = [sample for _, sample in aside]
    return result


def _checked(model: Model, number: int, given: Any) -> Sample:
    """A sample as arrays of our own, since a generator may fill the same ones again."""
    if not isinstance(given, Mapping):
        raise InputError(f"sample {number} is a {type(given).__name__}, not a dict of arrays by input name")
    workspace = model.plans.compiler.workspace()
    try:
        sample = {name: np.array(workspace.to_host(workspace.spaces.adopt(name, x))) for name, x in given.items()}
        model.network.check_inputs({name: type_of(x) for name, x in (model.network.defaults | sample).items()})
    except InputError as error:
        raise InputError(f"sample {number}: {error}") from None
    finally:
        workspace.close()
    for name, x in sample.items():
        if dtypes.is_float(x.dtype) and np.isnan(x).any():
            raise InputError(f"sample {number}: input {name!r} holds NaN, from which no range can be told")
    return sample

"""The meters along one trajectory. Every call to one goes through here, where it is guarded and checked."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from lightning_vp.core.randomness import borrowed_global_streams, seed_for
from lightning_vp.engine import contract
from lightning_vp.engine.context import Context
from lightning_vp.engine.meter import Definition, Meter
from lightning_vp.engine.moment import Moment
from lightning_vp.engine.probes import Probes
from lightning_vp.engine.state import FitState
from lightning_vp.reporting.reading import Curve


class Meters(Mapping[str, Meter]):
    """Those that are still on, by the name of their diagnostic. One that fails on any process is off on all."""

    def __init__(self, state: FitState, diagnostics: Mapping[str, Definition], probes: Probes) -> None:
        self._state, self._diagnostics, self._probes = state, diagnostics, probes
        self._meters: dict[str, Meter] = {}

    def __getitem__(self, name: str) -> Meter:
        return self._meters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._meters))

    def __len__(self) -> int:
        return len(self._meters)

    def attempt(self, name: str, work: Callable[[], object], together: bool = True) -> None:
        """Do some of a meter's work, and switch the meter off if that fails."""
        state, diagnostic, moment = self._state, self._diagnostics[name], self._probes.moment

        def closing() -> None:
            seed = seed_for(diagnostic.seed, state.step)
            try:
                with nullcontext() if moment else borrowed_global_streams(seed):  # a moment has borrowed them
                    work()
            except BaseException:
                if moment:
                    moment.close()
                raise

        verdict = state.guard.attempt(f"`{name}`", closing, together=together, essential=diagnostic.needs.essential)
        if verdict and verdict.failure:
            self._meters.pop(name, None)

    def _having(self, method: str) -> list[tuple[str, Any]]:
        own = ((name, getattr(meter, method)) for name, meter in self._meters.items())
        return [(name, bound) for name, bound in own if getattr(bound, "__func__", None) is not getattr(Meter, method)]

    def make(self, context_for: Callable[[Definition], Context], saved: Mapping[str, Any]) -> None:
        """Make each diagnostic's meter, and give it its part of the `saved` state."""

        def add(name: str, diagnostic: Definition) -> None:
            contract.check_meter(meter := diagnostic.meter(context_for(diagnostic)))
            state = saved.get(meter.section) if meter.section else saved.get("meters", {}).get(name)
            if state is not None:
                meter.load_state_dict(state)
            self._meters[name] = meter

        for name, diagnostic in self._diagnostics.items():
            self.attempt(name, partial(add, name, diagnostic))

    def show(self, method: str, moment: Moment, names: Collection[str] | None = None) -> None:
        """Call a method that takes a moment, on all meters or on the named ones."""
        for name, _ in self._having(method):
            if names is None or name in names:
                self.attempt(name, partial(contract.run_on, moment, self._diagnostics[name], self[name], method))

    def tell(self, method: str, *arguments: Any, together: bool = True) -> None:
        """Call a method that returns nothing."""
        for name, bound in self._having(method):
            self.attempt(name, partial(bound, *arguments), together)

    def collect(self, method: str, curves: Mapping[str, Curve]) -> list[Any]:
        """Return all `findings` or all `plots`."""
        pairs: list[Any] = []
        for name, bound in self._having(method):
            self.attempt(name, lambda: pairs.extend(contract.checked_pairs(bound(curves), method)), False)  # noqa: B023
        return pairs

    def state_dict(self) -> dict[str, Any]:
        """Return their states, as `make` takes them."""
        saved: dict[str, Any] = {"meters": {}}

        def save(name: str, meter: Meter) -> None:
            state = contract.checked_state(meter.state_dict())
            saved["meters"][name] = {} if meter.section else state
            saved.update({meter.section: state} if meter.section else {})

        for name, meter in self.items():
            self.attempt(name, partial(save, name, meter), together=False)
        return saved

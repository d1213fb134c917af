"""Makes changes to a model that holds a missed site, and sees whether the site then fuses."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.rules.fusions import Pattern
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome


def changed(model: Model, changes: Sequence[Change]) -> Model:
    """A copy of a flat model with these changes, in which the new nodes have tags too."""
    proto = walk.copy(model.proto)
    for change in sorted(changes, key=lambda change: change.turn):
        change.edit(proto)
    tags.renew(proto)
    return model.derive(proto)


@dataclass(frozen=True)
class Experiment:
    """A model that holds one site, on which changes are tried. It is only loaded, never run."""

    runtime: Runtime
    options: SessionOptions
    pattern: Pattern
    model: Model
    result: str
    """The tensor that the site computes."""

    @property
    def outcome(self) -> Outcome:
        """Of loading the model as it is."""
        return self._load(self.model)

    def _load(self, model: Model) -> Outcome:
        return self.runtime.run(model, (), self.options, save=True)

    def state(self, changes: Sequence[Change]) -> bool | None:
        """Whether the site fuses after these changes. None if the model does not load, or no longer holds it."""
        model = changed(self.model, changes) if changes else self.model
        optimized = self._load(model).graph
        if optimized is None:
            return None
        inventory = Inventory.of(model, [self.pattern])
        site = self._site_in(inventory)
        return None if site is None else site not in inventory.missed(optimized)[self.pattern]

    def _site_in(self, inventory: Inventory) -> PatternSite | None:
        """New nodes are named after the result. The last may follow the site, as a Transpose or a fence does."""
        for site in inventory.sites.get(self.pattern, ()):
            made = walk.outputs_of(site.nodes)
            if any(name == self.result or name.startswith(f"{self.result}/f") for name in made):
                return site
        return None

    def fewest(self, hidden: Sequence[Change], visible: Sequence[Change]) -> list[Change] | None:
        """The fewest of the `visible` changes that make the site fuse, beside the `hidden`. None if all do not."""
        if self.state(hidden):
            return []
        if not visible or not self.state([*hidden, *visible]):
            return None
        needed = list(visible)
        for change in reversed(visible):
            others = [other for other in needed if other is not change]
            if others and self.state([*hidden, *others]):
                needed = others
        return needed

"""Tries edits on a model with an unfused site, to see which of them make ONNX Runtime fuse the site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.rules.fusions import Pattern
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome


def changed(model: Model, changes: Sequence[Change]) -> Model:
    """Return a copy of the model with the changes applied and the new nodes tagged. Functions must be inlined."""
    proto = walk.copy(model.proto)
    for change in sorted(changes, key=lambda change: change.turn):
        change.edit(proto)
    tags.renew(proto)
    return model.derive(proto)


@dataclass(frozen=True)
class Experiment:
    """A model with one fusion site of interest, on which changes are tried. The model is loaded but never run."""

    runtime: Runtime
    options: SessionOptions
    pattern: Pattern
    model: Model
    result: str
    """The name of the tensor that the site computes."""

    @property
    def outcome(self) -> Outcome:
        """The outcome of loading the unchanged model."""
        return self._load(self.model)

    def without(self, optimizers: Sequence[str]) -> "Experiment":
        """Return the same experiment with these optimizers disabled."""
        return replace(self, options=self.options.without(optimizers))

    def _load(self, model: Model) -> Outcome:
        return self.runtime.run(model, (), self.options, save=True)

    def state(self, changes: Sequence[Change]) -> bool | None:
        """Return whether ONNX Runtime fuses the site after the changes.

        Return None if the changed model does not load or no longer contains the site.
        """
        model = changed(self.model, changes) if changes else self.model
        optimized = self._load(model).graph
        if optimized is None:
            return None
        inventory = Inventory.of(model, [self.pattern])
        site = self._site_in(inventory)
        return None if site is None else site not in inventory.missed(optimized)[self.pattern]

    def _site_in(self, inventory: Inventory) -> PatternSite | None:
        """Find this experiment's site in the inventory of a changed model, or return None if it is gone.

        After an edit, a Transpose or a no-op that follows the site may produce `result`. The site is then recognized by
        its new tensors, whose names are derived from `result`.
        """
        for site in inventory.sites.get(self.pattern, ()):
            made = walk.outputs_of(site.nodes)
            if any(name == self.result or name.startswith(f"{self.result}/f") for name in made):
                return site
        return None

    def fewest(self, hidden: Sequence[Change], visible: Sequence[Change]) -> list[Change] | None:
        """Return a minimal subset of `visible` that makes the site fuse when applied together with all of `hidden`.

        The list is empty if `hidden` is enough. Return None if the site does not fuse even with all the changes.
        """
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

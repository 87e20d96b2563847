"""Which of an Academy's brains are in its records, and who chooses their actions."""

from typing import Literal

from canter.academy.brains import Brain, LearningBrain
from canter.experiment.errors import RunError, shown, suggestion

Role = Literal["controlled", "watched", "hidden"]


class BroadcastHub:
    """Every brain that an agent has is here. A `LearningBrain` with no model is controlled, and any other is watched.

    The methods take a brain, which need have no agent yet, or the name of one that is here.
    A change counts from the next decisions.
    """

    def __init__(self) -> None:
        self.brains: dict[str, Brain] = {}
        self._roles: dict[str, Role] = {}

    def add(self, brain: Brain | str) -> Brain:
        """Makes a brain known before any agent has it."""
        if isinstance(brain, str):
            if brain not in self.brains:
                raise RunError(f"The Academy has no brain {shown(brain)}. {suggestion(brain, self.brains)}")
            return self.brains[brain]
        if not isinstance(brain, Brain):
            raise RunError(f"The broadcast hub takes a brain or its name, and not {shown(brain)}.")
        if not brain._is_made:
            raise RunError(f"{type(brain).__name__}.__init__ must call super().__init__(name, ...).")
        if self.brains.setdefault(brain.name, brain) is not brain:
            raise RunError(f"Two brains are named {brain.name}. Make one for its agents to share, or name them apart.")
        return brain

    def control(self, brain: Brain | str) -> None:
        """The caller of `step` chooses its actions, as a trainer does."""
        brain = self.add(brain)
        if not isinstance(brain, LearningBrain):
            raise RunError(f"Only a LearningBrain can be controlled, and {brain.name} is a {type(brain).__name__}.")
        self._roles[brain.name] = "controlled"

    def watch(self, brain: Brain | str) -> None:
        """It decides by itself, and its records show what it chose."""
        self._roles[self.add(brain).name] = "watched"

    def hide(self, brain: Brain | str) -> None:
        """It decides by itself, and is left out of the records."""
        self._roles[self.add(brain).name] = "hidden"

    def role(self, brain: Brain | str) -> Role:
        brain = self.add(brain)
        usual: Role = "controlled" if isinstance(brain, LearningBrain) and brain.model is None else "watched"
        return self._roles.get(brain.name, usual)

    def __getitem__(self, name: str) -> Brain:
        return self.add(name)

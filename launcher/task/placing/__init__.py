"""Applying a placement to a script that knows nothing of it. placement/ has the rules."""

import functools
import sys

from launcher.internals import hooks, table
from launcher.internals.names import Feature, MissingError
from launcher.records.protocol import Spawn
from launcher.task import imports
from launcher.task.channel import Channel
from launcher.task.placing import connecting, functions, saving, scopes, sessions, stacks
from launcher.task.placing.placer import Placer
from launcher.task.placing.steps import StepWatch
from launcher.task.placing.variables import Variables
from launcher.task.tracing.recorder import Recorder
from launcher.task.tracing.sessions import SessionTimer


class Placing:
    def __init__(self, spawn: Spawn, channel: Channel, recorder: Recorder, timer: SessionTimer) -> None:
        self._placer = Placer(spawn, channel)
        self._variables = Variables(self._placer)
        self.watch = StepWatch(self._placer, self._variables, recorder, timer)

    def install(self) -> None:
        """Installs the hooks. TensorFlow must have been imported."""
        self._or_refuse(table.PLACED_STEPS, self.watch.install)
        if not self._placer.moves_nothing:
            self._or_refuse(table.PLACING, self._install_hooks)
            imports.after("keras", self._install_for_keras)
            imports.after("launcher.recurrent", functools.partial(stacks.install, self._placer))

    def _install_hooks(self) -> None:
        placer = self._placer
        scopes.install()
        connecting.install(placer)
        self._variables.install()
        functions.install(placer, self._variables)
        sessions.install(placer)
        saving.install()

    def _install_for_keras(self) -> None:
        keras = sys.modules["keras"]
        if keras.backend.backend() != "tensorflow":
            self._placer.refuse(
                f"runs Keras on {keras.backend.backend()}, so it cannot be placed",
                "Use KERAS_BACKEND=tensorflow.",
            )
        self._or_refuse(table.PLACING_KERAS, self._install_keras_hooks)

    def _install_keras_hooks(self) -> None:
        self._variables.install_for_keras()
        functions.install_for_keras()

    def _or_refuse(self, feature: Feature, hook: hooks.Function) -> None:
        try:
            feature.install(hook)
        except MissingError as error:
            self._placer.refuse(
                f"cannot be placed, because this release lacks something that launch uses: {error}",
                table.SUPPORTED,
            )

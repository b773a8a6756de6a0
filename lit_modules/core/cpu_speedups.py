"""The callback through which a relit module runs faster on a CPU."""

from typing import Any

from lightning import Callback, Trainer

from relit.models.cpu import kernels, memory

from .pretrained import PretrainedModule


class CpuSpeedups(Callback):
    """For one trainer call, gives the network faster layers and has glibc keep freed memory."""

    _trimmer: memory.HeapTrimmer | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if _applies(trainer, pl_module):
            kernels.install(pl_module.model)
            memory.keep_freed()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._trimmer = memory.HeapTrimmer() if _applies(trainer, pl_module) else None

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        if self._trimmer is not None:
            self._trimmer.after_step()

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if _applies(trainer, pl_module):
            kernels.uninstall(pl_module.model)
            memory.release()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")  # An error or Ctrl-C skips Lightning's own call.


def runs_on_cpu(trainer: Trainer) -> bool:
    return trainer.strategy.root_device.type == "cpu"


def _applies(trainer: Trainer, module: Any) -> bool:
    # The callback stays with the trainer, which may go on to run a foreign module.
    return runs_on_cpu(trainer) and isinstance(module, PretrainedModule)

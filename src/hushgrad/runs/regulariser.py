"""A run's training loss: the task's own, or the adversarial regulariser around it."""

from hushgrad.clipping.batches import LossFn
from hushgrad.runs.config import Config
from hushgrad.tasks.base import Task


def training_loss(task: Task, config: Config) -> LossFn:
    return task.loss

"""Carry out a config: read, plan, train, publish. Every check comes before the first write.

A noisy estimate is stored in the checkpoint, with its charge, before anything is made from it. A
resumed run finds it there, so none is ever drawn twice.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import nn

from hushgrad.data.rows import Rows
from hushgrad.errors import InputError
from hushgrad.privacy.generators import Generators
from hushgrad.privacy.release import Release
from hushgrad.privacy.stream import Stream
from hushgrad.runs import checkpoint, dialogues, files, frozen, published
from hushgrad.runs.config import Config
from hushgrad.runs.dry import dry_run
from hushgrad.runs.folder import RunFolder
from hushgrad.runs.planning import Job, new_job, resumed_job
from hushgrad.runs.record import Record
from hushgrad.runs.statement import make_statement
from hushgrad.tasks.base import Task
from hushgrad.tasks.estimates import NEEDS
from hushgrad.training.examples import Examples
from hushgrad.training.loop import Trainer
from hushgrad.training.progress import Progress
from hushgrad.training.world import World, join

# Called once a run is safely finished, while its model and its rows by split are still at hand.
Finished = Callable[[RunFolder, Task, nn.Module, Mapping[str, Rows]], None]


def train(
    config: Config, progress: Progress | None = None, finished: Finished | None = None
) -> dict[str, Any] | None:
    """Make or finish the run in `config.out`. Under torchrun, only rank 0 gets the result."""
    if config.dry_run:
        return dry_run(new_job(config))
    if config.out is None:
        raise InputError("Name the folder to write the run to: --out RUN.")
    with join() as world, RunFolder(config.out) as folder:
        progress = progress if progress is not None and world.leads else Progress()
        begun = _claim(folder, config, world)
        job = new_job(config) if begun is None else resumed_job(config, begun)
        record = job.record
        fixed = record.model_dump(include={"fingerprints", "plan", "spec", "releases"})
        if not world.same(json.dumps(fixed).encode()):
            raise InputError("The processes differ in their data or settings. Give all the same.")
        if begun and world.share(b"finished" if world.leads and folder.finished else b""):
            progress.note("This run has already finished, so nothing more is spent.")
            return _stored_result(folder) if world.leads else None

        model, examples = job.model(), job.examples()
        state = _read_checkpoint(folder, record, world) if begun else None
        if state is None and world.leads:
            _estimate(job, model, examples, after_training=False)
        known = _listed(job.task) if state is None else state.get("estimates", {})
        shared = json.loads(world.share(json.dumps(known).encode()))
        job.task.estimates = {name: np.array(values) for name, values in shared.items()}
        stored = frozen.Frozen(model, left_out=job.task.reopens)
        if state is not None:
            state = stored.restored(state)
            # Before the trainer, which may prepare the rows with the model's buffers.
            model.load_state_dict(state["model"])
        if job.config.head_only:
            progress.note("Running the frozen model over the rows, once.")
        trainer = job.trainer(model, examples, world)
        if state is not None:
            trainer.load_state_dict(state)
        elif world.leads:
            if folder.holds_run():
                progress.note("Replacing a run. If it was seen or shared, its ε is still spent.")
            first = _charged(job, stored.slim(trainer.state_dict()))
            folder.begin(record, job.splits.index, first, config.overwrite)
        _announce(progress, job, trainer)
        trainer.run(lambda state: folder.save(record, _charged(job, stored.slim(state))), progress)
        if not world.leads:
            return None
        entry = trainer.finish()
        if _estimate(job, model, examples, after_training=True):
            folder.save(record, _charged(job, stored.slim(trainer.state_dict())))
        result = _publish(folder, job, model, trainer, entry)
        if finished is not None:
            finished(folder, job.task, model, job.splits.parts())
        return result


def _claim(folder: RunFolder, config: Config, world: World) -> Record | None:
    """Only the leader touches the folder, so the other ranks need not share its disk."""
    record = folder.claim(resume=config.resume, overwrite=config.overwrite) if world.leads else None
    shared = world.share(b"" if record is None else json.dumps(record.stored()).encode())
    return Record(**json.loads(shared)) if shared else None


def _estimate(job: Job, model: nn.Module, examples: Examples, *, after_training: bool) -> bool:
    """Draw the estimates of this stage that the task lacks, and say whether there were any."""
    task, record = job.task, job.record
    due = {
        name: reserved
        for name, reserved in record.releases.items()
        if reserved.after_training == after_training and name not in task.estimates
    }
    for name, reserved in due.items():
        release = Release(reserved.event(), examples.units)
        # A model of the user's may be random even in evaluation mode.
        with torch.no_grad(), Generators(Stream()).secret({p.device for p in model.parameters()}):
            found = task.estimate(
                NEEDS[name], examples.dataset, record.units["train"], model, release
            )
        task.estimates = {**task.estimates, name: found}
    return bool(due)


def _listed(task: Task) -> dict[str, Any]:
    return {name: values.tolist() for name, values in task.estimates.items()}


def _charged(job: Job, state: Mapping[str, Any]) -> dict[str, Any]:
    """The trainer's state with the estimates, under a ledger that pays for both."""
    ledger = job.record.charged(state["step"], job.task.estimates)
    return {**state, "estimates": _listed(job.task), "ledger": ledger}


def _read_checkpoint(folder: RunFolder, record: Record, world: World) -> dict[str, Any]:
    path = folder.checkpoint_path
    state = checkpoint.decode(world.share(files.read_bytes(path) if world.leads else b""), path)
    drawn = state.get("estimates", {})
    if state["run"] != record.id or state["ledger"] != record.charged(state["step"], drawn):
        raise files.damaged(path, "belongs to another run or plan")
    # If an older copy was put back, what was seen since would spend its ε a second time.
    if world.leads and (shown := folder.last_shown()) > state["step"]:
        raise files.damaged(path, f"is from step {state['step']}, but step {shown} was shown")
    if world.leads and folder.has_result and not set(record.releases) <= set(drawn):
        raise files.damaged(path, "is from before the recalibration, which was shown")
    return state


def _announce(progress: Progress, job: Job, trainer: Trainer) -> None:
    for note in job.notes(trainer.steps):
        progress.note(note)
    if trainer.step:
        progress.note(f"Resuming after step {trainer.step:,}.")
    spending = job.record.spending()
    progress.started(trainer.step, trainer.steps, spending.epsilon_bound if spending else None)


def _publish(
    folder: RunFolder, job: Job, model: nn.Module, trainer: Trainer, entry: Mapping[str, Any]
) -> dict[str, Any]:
    task, record, splits, max_rows = job.task, job.record, job.splits, job.config.max_rows
    deal = record.federation.deal if record.federation else None
    unit = record.unit_column, deal, job.config.granularity
    if not (job.config.no_privacy or all(run.protects(*unit) for run in record.earlier_runs)):
        raise AssertionError("About to add up the ledgers of runs that protect different units.")
    # Without held-out rows, the test figures are null.
    metrics: dict[str, Any] = {f"test_{key}": None for key in ("accuracy", *entry["train"])}
    metrics |= dict.fromkeys(task.result_keys)
    with torch.no_grad():
        if splits.test is not None:
            metrics |= task.results(model, splits.test, max_rows)
        validation = entry.get("validation", {})
        if splits.validation is not None and task.estimates:
            dataset = task.by_length(task.dataset(splits.validation))
            validation = task.metrics(model, dataset, max_rows)
    statement = make_statement(record, job.unprotected())
    statement |= dialogues.worth(job.config, statement)
    result = {
        **record.outline(trainer.steps),
        "steps_taken": trainer.step,
        "labels": task.labels,
        **metrics,
        **{f"validation_{key}": value for key, value in validation.items()},
        **{key: statement[key] for key in dialogues.KEYS if key in statement},
        "seconds": trainer.seconds,
    }

    def write_model(staged: Path) -> None:
        try:
            task.save_model(model, staged)
        except SafetensorError as error:
            raise OSError(str(error).rpartition(": ")[2]) from None
        published.write_estimates(staged, task.estimates)
        published.seal(staged, task.name, record.spec, statement)

    folder.save_history(trainer.history)
    folder.finish(result, write_model)
    return _stored_result(folder)


def _stored_result(folder: RunFolder) -> dict[str, Any]:
    published.verify(folder.model)
    return {**folder.result(), "run": str(folder.path)}

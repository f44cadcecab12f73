"""The one training loop. Defenses and attackers vary it through a `Job`, never by copying it."""

import math
from contextlib import nullcontext

import torch

from ..devices import torch_threads
from ..graphs import Replayed
from ..images import Images
from ..inference import device_of
from ..models import Blueprint, Classifier
from ..packing import to_device
from ..seeds import CPU, derive, generator, global_generator
from .batches import Batches
from .jobs import Epoch, Job, Trained
from .optimizer import Optimizer
from .recipes import Training
from .step import Step, count_lanes


class Watcher:
    """Told of a job's progress. An exception raised here stops the job."""

    def step(self, epochs: float) -> None:
        """A step worth this fraction of an epoch is done."""

    def epoch(self, record: Epoch) -> None:
        """An epoch is done."""


def train(
    job: Job,
    pool: Images,
    blueprint: Blueprint,
    training: Training,
    *,
    seed: int,
    device: torch.device = CPU,
    watcher: Watcher | None = None,
) -> Trained:
    """Run a job on the pool. Equal arguments on equal hardware give equal weights."""
    with torch_threads((job.training or training).settle(device).threads or 1):
        weights = job.start.weights if job.start else None
        model = blueprint.build(weights, seed=derive(seed, job.weights_seed), device=device).train()
    classes, static = blueprint.classes, blueprint.model.static
    return fit(model, job, pool, classes, training, seed=seed, static=static, watcher=watcher)


def fit(
    model: Classifier,
    job: Job,
    pool: Images,
    classes: int,
    training: Training,
    *,
    seed: int,
    static: bool = False,
    watcher: Watcher | None = None,
) -> Trained:
    """Run a job on a model that exists: in place, on its device and in the mode that it is in."""
    device = device_of(model)
    training = (job.training or training).settle(device)
    job, pool = to_device(job, device), to_device(pool, device)
    start, watcher = job.start, watcher or Watcher()
    first, last = job.first_epoch, job.first_epoch + job.epochs_to_run(training)
    static = static and all(term.static for term in job.losses)
    rate = job.schedule or training.rate

    optimizer = Optimizer(model.parameters(), training, start.optimizer if start else ())
    batches = Batches(job, pool, classes, training, seed)
    threads = training.threads or 1
    lanes = count_lanes(model, threads, batches.size) if static else 1
    history: list[Epoch] = []
    best, best_loss = None, math.inf

    with (
        torch_threads(threads if lanes == 1 else 1),
        torch.enable_grad(),
        Step(model, optimizer, job.losses, lanes) as step,
    ):
        run_step = Replayed(step, device) if static else step
        for epoch in range(first, last):
            stream = (seed, "batches", job.batches_seed, epoch)
            with nullcontext() if static else global_generator(*stream, "layers", device=device):
                for index, batch in enumerate(batches.epoch(generator(*stream, device=device))):
                    optimizer.lr.fill_(rate(epoch + (index + 0.5) / len(batches)))
                    run_step(*batch)
                    watcher.step(1 / len(batches))
            record = _summary(job.name, epoch + 1, step, batches, model)
            history.append(record)
            watcher.epoch(record)
            if record.loss is None:
                break
            if record.validation_loss is not None and job.epochs is None:
                if record.validation_loss < best_loss:
                    best, best_loss = _snapshot(model, optimizer, epoch + 1), record.validation_loss
                elif best and epoch + 1 - best.epoch >= training.patience:
                    break
        return (best or _snapshot(model, optimizer, last)).replace(history=history)


def _summary(job: str, epoch: int, step: Step, batches: Batches, model: Classifier) -> Epoch:
    loss, accuracy = (total / len(batches) for total in step.take_totals())
    validation = batches.validation_loss(model)
    if not math.isfinite(loss + (validation or 0)):
        loss = validation = None
    return Epoch(job=job, epoch=epoch, loss=loss, accuracy=accuracy, validation_loss=validation)


def _snapshot(model: Classifier, optimizer: Optimizer, epoch: int) -> Trained:
    state = tuple(slot.to(CPU, copy=True) for slot in optimizer.state())
    return Trained(weights=model.weights(), optimizer=state, epoch=epoch)

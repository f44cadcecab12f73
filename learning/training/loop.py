"""The one training loop. Defenses and attackers vary it through a `Job`, never by copying it."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ..devices import torch_threads
from ..graphs import Replayed
from ..images import Images
from ..models import Blueprint, Classifier
from ..packing import to_device
from ..seeds import CPU, derive, generator, global_generator
from .batches import Batches
from .jobs import Batch, Epoch, Job, Trained
from .optimizer import Optimizer
from .recipes import Training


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
    training = (job.training or training).settle(device)
    job, pool = to_device(job, device), to_device(pool, device)
    start, watcher = job.start, watcher or Watcher()
    first, last = job.first_epoch, job.first_epoch + job.epochs_to_run(training)
    static = blueprint.model.static and all(term.static for term in job.losses)
    rate = job.schedule or training.rate

    with torch_threads(training.threads or 1), torch.enable_grad():
        weights = start.weights if start else None
        model = blueprint.build(weights, seed=derive(seed, job.weights_seed), device=device).train()
        optimizer = Optimizer(model.parameters(), training, start.optimizer if start else ())
        batches = Batches(job, pool, blueprint.classes, training, seed)
        step = _Step(model, optimizer, job)
        run_step = Replayed(step, device) if static else step
        history: list[Epoch] = []
        best, best_loss = None, math.inf

        for epoch in range(first, last):
            stream = (seed, "batches", job.batches_seed, epoch)
            with nullcontext() if static else global_generator(*stream, "layers", device=device):
                for index, batch in enumerate(batches.epoch(generator(*stream, device=device))):
                    optimizer.lr.fill_(rate(epoch + (index + 0.5) / len(batches)))
                    run_step(*batch)
                    watcher.step(1 / len(batches))
            record = step.summary(epoch + 1, len(batches), batches.validation_loss(model))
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


class _Step:
    """One update, with running totals that stay on the device until the epoch ends."""

    def __init__(self, model: Classifier, optimizer: Optimizer, job: Job) -> None:
        self._model, self._optimizer, self._job = model, optimizer, job
        self._totals = optimizer.lr.new_zeros(2)

    def __call__(self, *tensors: Tensor) -> None:
        batch = Batch(*tensors)
        bf16 = self._optimizer.training.precision == "bf16"
        with torch.autocast(batch.images.device.type, torch.bfloat16, bf16, cache_enabled=False):
            logits = self._model(batch.images).float()
            loss = nn.functional.cross_entropy(logits, batch.targets)
            for term in self._job.losses:
                loss = loss + term(self._model, batch, logits)
        loss.backward()
        self._optimizer.step()
        hits = logits.argmax(1) == batch.targets.argmax(1)
        self._totals += torch.stack([loss.detach(), hits.mean(dtype=torch.float32)])

    def summary(self, epoch: int, steps: int, validation_loss: float | None) -> Epoch:
        loss, accuracy = (self._totals / steps).tolist()
        self._totals.zero_()
        if not math.isfinite(loss + (validation_loss or 0)):
            loss = validation_loss = None
        name = self._job.name
        return Epoch(
            job=name, epoch=epoch, loss=loss, accuracy=accuracy, validation_loss=validation_loss
        )


def _snapshot(model: Classifier, optimizer: Optimizer, epoch: int) -> Trained:
    state = tuple(slot.to(CPU, copy=True) for slot in optimizer.state())
    return Trained(weights=model.weights(), optimizer=state, epoch=epoch)

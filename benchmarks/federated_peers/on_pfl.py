"""The job on pfl-research: python on_pfl.py DATA CLIENTS ROUNDS SEED."""

import sys
import time
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import job
import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

file, (clients, rounds, seed) = sys.argv[1], map(int, sys.argv[2:])
times = []


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        times.append(time.perf_counter())
        return False, Metrics()


torch.manual_seed(seed)
np.random.seed(seed)
shares = {client: job.share(file, client, clients, seed) for client in range(clients)}
data = FederatedDataset.from_slices(shares, get_user_sampler("minimize_reuse", list(shares)))
network = job.Network()
local_optimizer = partial(torch.optim.SGD, momentum=job.MOMENTUM)
model = PyTorchModel(network, local_optimizer, torch.optim.SGD(network.parameters(), lr=1))
times.append(time.perf_counter())
with redirect_stdout(sys.stderr):
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds + 1, clients, None),
        SimulatedBackend(data, data, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=job.LEARNING_RATE,
            local_batch_size=job.BATCH_SIZE,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
    )
job.report(job.accuracy(network, file), times)

"""A stock Flower client. It has a module of its own so that Ray's workers keep its data."""

import job
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    config, node = message.content["config"], context.node_config
    client, clients = node["partition-id"], node["num-partitions"]
    images, labels = job.share(config["file"], client, clients, config["seed"])
    torch.manual_seed((config["seed"] * 1000 + config["server-round"]) * clients + client)
    network = job.Network()
    network.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(network.parameters(), job.LEARNING_RATE, job.MOMENTUM)
    for rows in torch.randperm(len(labels)).split(job.BATCH_SIZE):
        optimizer.zero_grad()
        network.loss(images[rows], labels[rows]).backward()
        optimizer.step()
    arrays, metrics = ArrayRecord(network.state_dict()), MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

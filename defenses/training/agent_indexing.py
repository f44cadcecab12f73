from ...learning.training import Job
from .base import Defense, Pool, Prerequisite, Train
from .defended import Defended


class AgentIndexing(Defense):
    """Answer each agent with a model that never saw its data (Datta & Shadbolt, 2022).

    It needs every caller's true identity. Unknown callers get the average of all the models.
    """

    kind = "agent-indexing"

    @property
    def needs(self) -> set[Prerequisite]:
        return {"other agents"}

    def fit(self, pool: Pool, train: Train) -> Defended:
        routes = {agent: f"without-{agent}" for agent in pool.agents()}
        jobs = [Job(name=name, rows=pool.rows_without(agent)) for agent, name in routes.items()]
        members = {job.name: done.weights for job, done in zip(jobs, train(jobs), strict=True)}
        return Defended(
            blueprint=pool.blueprint, members=members, served=tuple(members), routes=routes
        )

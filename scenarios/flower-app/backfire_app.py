"""The two apps that `flwr run` loads. The federation needs one node for each agent."""

from backfire import reports
from backfire.simulator import run
from backfire.simulator.flower.client import client_app

# isort: split
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

__all__ = ["client_app", "server_app"]

server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    scenario, out, device = (str(context.run_config[key]) for key in ("scenario", "out", "device"))
    result = run(scenario, out=out or None, device=device, engine=grid)
    print(f"Report: {reports.write(result)}")

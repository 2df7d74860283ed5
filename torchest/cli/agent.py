"""`torchest agent`."""

import logging

import click

from torchest.cli.output import show_log
from torchest.cluster.launch.environment import read_environment
from torchest.cluster.transport.addresses import Address
from torchest.core.errors import ConfigError
from torchest.training.remote.job_server import JobServer

logger = logging.getLogger(__name__)


@click.command()
@click.option("--address", metavar="HOST:PORT", help="Where to listen. [default: from TF_CONFIG]")
def agent(address: str | None) -> None:
    """Wait for jobs from a client that has DistributeConfig(remote_cluster=...).

    Run it on every task of a standing cluster. It runs the code that it is sent, so it takes jobs
    only from clients that know the secret in TORCHEST_TOKEN. Keep the cluster's network private.

    \b
    Example:
      TORCHEST_TOKEN=... torchest agent --address 127.0.0.1:2222
    `torchest server` is another name for this command.
    """
    show_log(everything=True)
    task = read_environment().task
    if address is None and (task.problem or not task.cluster):
        raise ConfigError("Say where to listen: pass --address HOST:PORT, or set TF_CONFIG.")
    own = Address.parse(address, "--address") if address else task.address_of(task.type, task.index)
    standing = JobServer(own)
    logger.info("Waiting for jobs at %s.", standing.address)
    standing.serve_forever()

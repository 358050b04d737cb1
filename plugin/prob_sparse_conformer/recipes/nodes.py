"""Start ESPnet's trainer on one device or many, on one machine or several.

Every node runs the recipe. Node 0 runs all the stages, and tells the others through a small
key-value store which training to join. They share the experiment directory.

Each training starts under torchrun. Its rendezvous cannot replace the store, because it joins
processes that already know their command, and only node 0 knows which trainings remain.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

from torch.distributed import DistError, TCPStore

from prob_sparse_conformer.common.checks import require
from prob_sparse_conformer.recipes.workspace import RecipeError, Workspace

TRAINER = "prob_sparse_conformer.recipes.trainer"
CONNECT_TIMEOUT = timedelta(minutes=30)
IDLE_TIMEOUT = timedelta(days=14)  # node 0 may have a corpus to download
STOP_MESSAGE = ""
CPU_TRAINING_ENVIRONMENT = {
    # Otherwise glibc unmaps each large activation, and page faults take a fifth of a step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    # Batches seldom repeat a shape, and kernels kept from old steps fragment the heap.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "32",
}


@dataclass
class Cluster:
    """The nodes of a run, as one of them sees them. Most runs have only node 0."""

    workspace: Workspace
    ngpu: int  # on each node
    num_nodes: int
    node_rank: int
    master: str  # node 0's HOST:PORT. torchrun takes the next port
    _store: Any = None  # a TCPStore, while the nodes are connected
    _message_count: int = 0

    def __post_init__(self) -> None:
        is_rank = 0 <= self.node_rank < self.num_nodes
        require("--node-rank", self.node_rank, is_rank, f"from 0 to {self.num_nodes - 1}")
        self._host, _, port = self.master.rpartition(":")
        self._port = int(port) if port.isdecimal() else 0
        is_address = self.num_nodes == 1 or (bool(self._host) and 0 < self._port < 65535)
        require("--master", self.master, is_address, "the HOST:PORT of node 0")

    @contextmanager
    def lead_nodes(self) -> Iterator[None]:
        """Keep the other nodes waiting. On an error the store closes, which stops them too."""
        if self.num_nodes == 1:
            yield
            return
        with self._connect_store():
            yield
            self._broadcast(STOP_MESSAGE)
            self._store.wait([f"finished/{rank}" for rank in range(1, self.num_nodes)])

    def follow_leader(self) -> None:
        """On any node but the first, join each training that node 0 broadcasts."""
        root = self.workspace.root
        with self._connect_store():
            for index in count():
                self._store.wait([f"message/{index}"], IDLE_TIMEOUT)
                if (message := self._store.get(f"message/{index}").decode()) == STOP_MESSAGE:
                    break
                directory = (root / message).resolve()
                if not directory.is_relative_to(root) or not (directory / "train.yaml").exists():
                    raise RecipeError(f"{root} has no {message}; all nodes must share one --exp")
                self.run_trainer(directory)
            self._store.set(f"finished/{self.node_rank}", "")

    def run_trainer(self, directory: Path) -> None:
        """Run this node's part of the training whose `train.yaml` is in `directory`."""
        self._broadcast(relative := self.workspace.make_relative(directory))
        command: list[object] = [TRAINER, "--config", f"{relative}/train.yaml"]
        command += ["--ngpu", 1] if self.ngpu else ["--dist_backend", "gloo"]
        if self.num_nodes > 1 or self.ngpu > 1:
            command = [*self._get_torchrun_command(), "--module", *command]
        log = directory / (f"train.node{self.node_rank}.log" if self.node_rank else "train.log")
        print(f"    log: {log}")
        self.workspace.run_job(command, log, **({} if self.ngpu else CPU_TRAINING_ENVIRONMENT))

    def _get_torchrun_command(self) -> list[object]:
        command: list[object] = ["torch.distributed.run", "--nproc-per-node", max(1, self.ngpu)]
        if self.num_nodes == 1:
            return [*command, "--standalone"]
        command += ["--nnodes", self.num_nodes, "--node-rank", self.node_rank]
        return [*command, "--master-addr", self._host, "--master-port", self._port + 1]

    def _broadcast(self, message: str) -> None:
        if self._store is not None and self.node_rank == 0:
            self._store.set(f"message/{self._message_count}", message)
            self._message_count += 1

    @contextmanager
    def _connect_store(self) -> Iterator[None]:
        print(f"connecting to the other nodes at {self.master}")
        try:
            address, is_server = (self._host, self._port), self.node_rank == 0
            self._store = TCPStore(*address, self.num_nodes, is_server, CONNECT_TIMEOUT)
            yield
        except DistError as error:
            reason = str(error).partition("\n")[0]
            raise RecipeError(f"another node has stopped or cannot be reached: {reason}") from error
        finally:
            self._store = None

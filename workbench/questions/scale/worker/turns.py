"""A cluster that trains under whichever scheme each request names.

The chief takes the requests and is the parameter server; the other tasks are the workers.
"""

import dataclasses
import functools
import statistics
import time
from typing import Any, NoReturn

import tensorflow as tf

from workbench.capture.state import own_variables
from workbench.config.replication import Replication
from workbench.config.schemes import WITH_SERVER, Scheme
from workbench.protocol.job import Job
from workbench.protocol.messages import Turn
from workbench.questions.scale.calls import ClusterReady, StartCluster, TurnRequest, TurnResult
from workbench.questions.scale.record import Costs
from workbench.questions.scale.worker.replica import Replica
from workbench.questions.scale.worker.server import Server, work_for_server
from workbench.worker.setup import Setup
from workbench.worker.strategies import isolation
from workbench.worker.strategies.cluster import start_local
from workbench.worker.strategies.exchanges import Exchange
from workbench.worker.strategies.link import SharedMedium
from workbench.worker.strategies.synchronous import Synchronous
from workbench.worker.validation import Validation, validation_of

_PINGS = 20


@StartCluster.handler
def start_cluster(job: Job[ClusterReady | TurnResult, TurnRequest], call: StartCluster) -> NoReturn:
    medium = SharedMedium()
    cluster = start_local(job, Replication("multi_worker", call.workers), call.workers + 1)
    setup = Setup(job.workload, job.config, 0, cluster)
    validation = validation_of(job.workload, setup.arguments)
    task = _Task(
        setup.apply(),
        medium,
        call.held,
        call.exact,
        validation and Validation(validation | {"steps": None}, {}, 0),
    )
    answer: ClusterReady | TurnResult = ClusterReady(task.costs(), setup.readback)
    while True:
        request = job.pause(answer)
        agreed = task.link.agree(request and dataclasses.asdict(request))
        answer = task.take_turn(TurnRequest(**agreed | {"scheme": Scheme(**agreed["scheme"])}))


class _Task:
    def __init__(
        self, setup: Setup, medium: SharedMedium, held: int, exact: bool, validation: Any
    ) -> None:
        assert isinstance(setup.strategy, Synchronous)
        self.strategy, self.link, self.model = setup.strategy, setup.strategy.link, setup.model
        self.medium = self.link.medium = medium
        self.validation, self.is_private = validation, not setup.workload.open_cluster
        self.replica = Replica(setup, self.link, held)
        self.exchange = functools.cache(functools.partial(self._trace_exchange, exact=exact))
        self.round = 0

    def _trace_exchange(self, scheme: Scheme, exact: bool) -> Any:
        exchange = Exchange(self.link, scheme, self.link.everyone[1:], exact)
        return tf.function(
            lambda gradients, examples: exchange(gradients) / examples, autograph=False
        )

    def costs(self) -> Costs:
        size = self.replica.split.size
        length = max(size, 250_000)
        small, large = self._ping(tf.zeros(1)), self._ping(tf.zeros(length))
        return Costs(
            batch_size=self.replica.rows[0],
            gradient_seconds=0,
            update_seconds=0,
            gradient_bytes=4 * size,
            latency=small,
            loopback_speed=4 * length / max(large - small, large / 10),
        )

    def _ping(self, packet: Any) -> float:
        """The seconds of one packet between the server and the first worker."""
        times = []
        for _ in range(_PINGS if self.link.rank < 2 else 0):
            started = time.perf_counter()
            self.link.broadcast("ping", 1, [0], self.link.broadcast("ping", 0, [1], packet))
            times.append((time.perf_counter() - started) / 2)
        return statistics.median(times or [1.0])

    def take_turn(self, request: TurnRequest) -> TurnResult:
        link, replica, served = self.link, self.replica, request.scheme.name in WITH_SERVER
        if request.from_start:
            replica.start_over()
            self.round = 0
        if link.rank == 0:
            self.medium.set(request.link_mbps, request.multicast)
        replica.reset_clocks()
        link.sent.assign([0, 0])
        self._sum([0.0])  # all start together
        wire, started, staleness = self._wire_bytes(), time.perf_counter(), None
        rounds = range(self.round, self.round + request.rounds)
        examples = sum(replica.examples(range(request.scheme.workers), number) for number in rounds)
        if served and link.rank == 0:
            server = Server(replica, link, request, self.round)
            seconds, examples, staleness = server.run()
            before_dismissal = self._wire_bytes()
            server.dismiss()
            wire = wire and wire + (self._wire_bytes() or 0) - (before_dismissal or 0)
        elif served:
            work_for_server(replica, link, request)
        elif link.rank:
            for number in rounds:
                all_examples = tf.constant(
                    replica.examples(range(request.scheme.workers), number), tf.float32
                )
                replica.update(
                    self.exchange(request.scheme)(replica.gradients(request, number), all_examples)
                )
        elapsed = time.perf_counter() - started
        self.round += request.rounds

        # Each time comes from one task, and the others add 0 to it. The bytes are summed over all
        # tasks.
        times = [elapsed, replica.compute_seconds] if link.rank == 1 else [0.0, 0.0]
        times.append(replica.update_seconds if link.rank == (0 if served else 1) else 0.0)
        first_seconds, compute, update, *sent = self._sum([*times, *link.sent.numpy()])
        multicast, unicast = (total / request.rounds for total in sent)
        carried = None if wire is None else ((self._wire_bytes() or 0) - wire) / request.rounds
        # Each worker has the weights of its own last step, and the next scheme needs them equal.
        if served:
            self.strategy.share(replica.split.trained)
        logs, weights = self._results(request, served)
        turn = Turn(examples, seconds if served and link.rank == 0 else first_seconds)
        return TurnResult(
            turn,
            request.rounds,
            compute,
            update,
            multicast,
            unicast,
            carried,
            staleness,
            logs,
            weights,
        )

    def _sum(self, values: list[float]) -> list[float]:
        return list(
            map(
                float,
                self.link.all_reduce("totals", self.link.everyone, tf.constant(values, tf.float64)),
            )
        )

    def _wire_bytes(self) -> int | None:
        return isolation.loopback_bytes() if self.is_private else None

    def _results(self, request: TurnRequest, served: bool) -> tuple[Any, Any]:
        """The validation logs and the weights, where requested.

        The server holds the trained weights if there is one, or else the workers do. The moving
        averages are always the workers'.
        """
        if not (request.evaluate or request.weights):
            return None, None
        self.strategy.share(
            self.replica.split.statistics if served else own_variables(self.model), sender=1
        )
        if self.link.rank:
            return None, None
        logs = (
            self.validation.logs(self.model, 0, None)
            if request.evaluate and self.validation
            else None
        )
        return logs, self.model.get_weights() if request.weights else None
